"""Answers HiCache's storage calls, under the name that the server's weights have now."""

import json
from collections.abc import Callable
from typing import Any

from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    PoolHitPolicy,
    PoolName,
    PoolTransferResult,
)

from .. import Client, Namespace
from .._model.source import name_of
from ._engine import weights_of_this_process
from ._pool import Pool
from ._release import installed
from ._salts import cache_salt_of

# Beside MLA's KV, these are equal on all ranks too. Any other kind is kept for each rank.
_REPLICATED_POOLS = (
    *("MLATokenToKVPoolHost", "DSAIndexerPoolHost"),
    *("DeepSeekV4PagedHostPool", "DeepSeekV4StateHostPool"),
)


class KvdockStorage(HiCacheStorage):
    # Has every rank store its own heads of a draft model, even beside MLA.
    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, _: Any = None) -> None:
        config, extra = storage_config, storage_config.extra_config or {}
        namespace = extra.get("namespace")
        if namespace is not None and not (isinstance(namespace, str) and namespace.strip()):
            raise ValueError("kvdock's 'namespace' must be a name, or be left out")
        if config.should_split_heads or config.unified_suffixes or config.unified_pool_plans:
            raise ValueError(
                "kvdock cannot share pages between TP sizes; use the default key scheme"
            )
        if config.dcp_size > 1 or config.kv_sharded_store:
            raise ValueError(
                "kvdock cannot cache pages that are sharded across ranks; turn that off"
            )
        self._config, self._is_v1 = config, bool(extra.get("interface_v1"))
        self._client = Client(
            extra.get("server"), extra.get("token_file"), timeout=extra.get("timeout", 5.0)
        )
        self._weights = weights_of_this_process(config.model_name, has_namespace=bool(namespace))
        stage = [config.pp_rank, config.pp_size, config.attn_cp_rank, config.attn_cp_size]
        self._name = ["sglang", installed(), namespace, stage]
        self._pools: dict[str, tuple[Pool, list[Any]]] = {}
        self._caches: dict[str, tuple[str, Namespace]] = {}

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        pool = Pool(mem_pool_host, may_skip_copy=self._is_v1)
        self._register(PoolName.KV, pool, self._config.is_rank_replicated)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        if host_pool_name != PoolName.KV:
            is_replicated = (
                self._config.is_rank_replicated and type(host_pool).__name__ in _REPLICATED_POOLS
            )
            self._register(host_pool_name, Pool(host_pool, may_skip_copy=True), is_replicated)

    def _register(self, name: str, pool: Pool, is_replicated: bool) -> None:
        heads = None if is_replicated else (self._config.tp_rank, self._config.tp_size)
        self._pools[name] = (pool, [*self._name, str(name), heads, pool.shape])
        self._caches.pop(name, None)

    def _call(
        self, method: Callable[..., list[bool]], name: str, keys: list[str], *pages: Any
    ) -> list[bool]:
        """Reads the weights' name once, so a call that an update overtakes keeps the old one."""
        weights = self._weights.name
        # A call's pages are those of one request.
        cache_salt = cache_salt_of(keys[0]) if keys else None
        if weights is None or cache_salt is None:
            return [False] * len(keys)
        pool, pool_name = self._pools[name]
        cache = self._caches.get(name)
        if cache is None or cache[0] != weights:
            namespace = json.dumps([*pool_name, weights])
            model_name = name_of(str(self._config.model_name))
            cache = (weights, self._client.namespace(namespace, model_name=model_name))
            self._caches[name] = cache
        salted = cache[1].with_cache_salt(cache_salt) if cache_salt else cache[1]
        return method(pool, salted, keys, *pages)

    def clear(self) -> None:
        """A node cannot drop a namespace, so this server leaves it for one of its own."""
        self._weights.make_private()

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return _leading(self._call(Pool.lookup, PoolName.KV, keys))

    def batch_get_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self._call(Pool.load, PoolName.KV, keys, host_indices)

    def batch_set_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self._call(Pool.store, PoolName.KV, keys, host_indices)

    # A model's other pools go through these.

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None
    ) -> Any:
        keys = keys[: self.batch_exists(keys)]
        longest, usable = {PoolName.KV: len(keys)}, set(range(1, len(keys) + 1))
        for transfer in pool_transfers or []:
            lengths = _restorable(transfer, self._call(Pool.lookup, transfer.name, keys))
            longest[transfer.name] = max(lengths, default=0)
            usable &= lengths
        return PoolTransferResult(max(usable, default=0), longest, sorted(usable))

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return self._transfer(Pool.load, transfers)

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return self._transfer(Pool.store, transfers)

    def _transfer(
        self, method: Callable[..., list[bool]], transfers: list[Any]
    ) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {}
        for transfer in transfers:
            done = self._call(method, transfer.name, transfer.keys or [], transfer.host_indices)
            # A pool has one answer, which must not hide the failure of an earlier transfer.
            is_whole = all(results.get(transfer.name, []))
            results[transfer.name] = [ok and is_whole for ok in done]
        return results

    # Without `interface_v1` SGLang copies each page into a tensor of its own, and calls these.

    def batch_get(
        self, keys: list[str], target_locations: Any = None, target_sizes: Any = None
    ) -> list[Any]:
        hits = self._call(Pool.load_flat, PoolName.KV, keys, target_locations)
        return [
            page if is_hit else None for page, is_hit in zip(target_locations, hits, strict=True)
        ]

    def batch_set(
        self,
        keys: list[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: Any = None,
    ) -> bool:
        return all(self._call(Pool.store_flat, PoolName.KV, keys, values))

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        return self.batch_get([key], [target_location])[0]

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None
    ) -> bool:
        return self.batch_set([key], [value])

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1


def _leading(hits: list[bool]) -> int:
    return [*hits, False].index(False)


def _restorable(transfer: Any, hits: list[bool]) -> set[int]:
    """The lengths of prefix, in pages, for which a pool has all that it needs."""
    if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
        return set(range(1, _leading(hits) + 1))
    if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
        window = len(transfer.keys or []) or 1
        return {end for end in range(1, len(hits) + 1) if all(hits[max(0, end - window) : end])}
    raise ValueError(f"kvdock cannot look up the {transfer.name!r} pool by {transfer.hit_policy}")
