"""A HiCache storage backend for SGLang's `dynamic` type. docs/engines.md has the recipe."""

import ctypes
import functools
import importlib.metadata
import json
import secrets
from typing import Any

from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolName

from . import Client

_POOL_SHAPE = (
    "layout",
    "dtype",
    "page_size",
    "size_per_token",
    "layer_num",
    "head_num",
    "head_dim",
    "storage_format_tag",
)


class KvdockStorage(HiCacheStorage):
    """SGLang does not say which revision or adapter made a page: `namespace` must."""

    def __init__(self, storage_config: Any, _: Any = None) -> None:
        config, extra = storage_config, storage_config.extra_config or {}
        namespace = extra.get("namespace")
        if not isinstance(namespace, str) or not namespace.strip():
            raise ValueError(
                "kvdock needs a 'namespace' in the backend's extra config: a name that you change "
                "whenever the weights change"
            )
        if config.should_split_heads or config.unified_suffixes or config.unified_pool_plans:
            raise ValueError(
                "kvdock cannot share pages between TP sizes; use the default key scheme"
            )
        if config.dcp_size > 1 or config.kv_sharded_store:
            raise ValueError(
                "kvdock cannot cache pages that are sharded across ranks; turn that off"
            )
        # Ranks that hold the same bytes, as under MLA, share them.
        heads = None if config.is_rank_replicated else (config.tp_rank, config.tp_size)
        ranks = [heads, config.pp_rank, config.pp_size, config.attn_cp_rank, config.attn_cp_size]
        version = importlib.metadata.version("sglang")
        self._name = ["sglang", version, namespace, config.model_name, ranks]
        self._client = Client(
            extra.get("server"), extra.get("token_file"), timeout=extra.get("timeout", 5.0)
        )

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        shape = [str(getattr(mem_pool_host, field, None)) for field in _POOL_SHAPE]
        name = [*self._name, type(mem_pool_host).__name__, shape]
        self._cache = self._client.namespace(json.dumps(name))

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        if host_pool_name != PoolName.KV:
            raise ValueError(
                f"kvdock cannot cache the state in SGLang's {str(host_pool_name)!r} pool, and the "
                "KV is wrong without it; serve another model, or use another backend"
            )
        super().register_mem_host_pool_v2(host_pool, host_pool_name)

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return self._cache.lookup(keys).prefix

    def batch_get_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self._cache.load(keys, self._pages(host_indices, len(keys))).ok

    def batch_set_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        report = self._cache.store(keys, self._pages(host_indices, len(keys)))
        # A page that another server is storing is as good as stored.
        return [outcome in ("ok", "exists", "busy") for outcome in report.outcomes]

    def _pages(self, host_indices: Any, count: int) -> list[list[Any]]:
        """Each page's pieces of the pool, which outlives the call."""
        addresses, sizes = self.mem_pool_host.get_page_buffer_meta(host_indices)
        spans = zip(addresses, sizes, strict=True)
        pieces = [_bytes_type(size).from_address(address) for address, size in spans]
        each = len(pieces) // max(count, 1)
        return [pieces[page * each : (page + 1) * each] for page in range(count)]

    # Without `interface_v1` SGLang copies each page into a tensor of its own, and calls these.

    def batch_get(
        self, keys: list[str], target_locations: Any = None, target_sizes: Any = None
    ) -> list[Any]:
        hits = self._cache.load(keys, target_locations).ok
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
        return all(self._cache.store(keys, [value.contiguous() for value in values]).ok)

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        return self.batch_get([key], [target_location])[0]

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None
    ) -> bool:
        return self.batch_set([key], [value])

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def clear(self) -> None:
        """A node cannot drop a namespace, so this server leaves it for one of its own."""
        self._name.append(secrets.token_hex(16))
        self.register_mem_pool_host(self.mem_pool_host)


@functools.cache
def _bytes_type(size: int) -> type[ctypes.Array[ctypes.c_ubyte]]:
    return ctypes.c_ubyte * size
