"""vLLM's cache groups and its pool of blocks."""

from collections.abc import Callable, Iterable
from typing import Any

from .._layout import Group, Layout
from .._support import cannot_cache
from . import release
from .hooks import wrap
from .request import Request

_FULL, _RECURRENT = "FullAttentionManager", "MambaManager"
# A subclass may hold more than its base, so only these very classes will do.
_STORED_MANAGERS = (_FULL, _RECURRENT, "SlidingWindowManager", "ChunkedLocalAttentionManager")
# At a boundary a ring has nothing that a later token reads, and a window may be replayed. vLLM's
# own cache leaves them out too.
_REBUILT_MANAGERS = ("CircularBufferManager", "SlidingWindowManager")
_STORED_SPECS = (
    *("AttentionSpec", "MLAAttentionSpec", "MambaSpec", "NVFP4AttentionSpec"),
    *("SelfAddressedMLASpec", "SdsaCoreSpec", "SdsaIndexerSpec"),
    # Until 0.35 the spec also said how blocks are managed.
    *("FullAttentionSpec", "SlidingWindowSpec", "SlidingWindowMLASpec"),
    "ChunkedLocalAttentionSpec",
)
# In these each token has a slot of its own, which no later token changes.
_SLOTTED_SPECS = (
    *("AttentionSpec", "MLAAttentionSpec", "FullAttentionSpec"),
    *("SlidingWindowSpec", "ChunkedLocalAttentionSpec"),
)


def specs_of(group: Any) -> dict[str, Any]:
    """Each layer's spec."""
    if release.is_at_least("0.35"):
        return dict(group.kv_cache_specs)
    spec = group.kv_cache_spec
    is_mixed = type(spec).__name__ == "UniformTypeKVCacheSpecs"
    return {name: spec.kv_cache_specs[name] if is_mixed else spec for name in group.layer_names}


def layout_of(config: Any, kv_cache_config: Any, manager: Any) -> Layout:
    stored = []
    pairs = zip(
        kv_cache_config.kv_cache_groups, manager.coordinator.single_type_managers, strict=True
    )
    for number, (group, own) in enumerate(pairs):
        kind, is_stored = type(own).__name__, number in kv_cache_config.prefix_cacheable_group_ids
        if group.host_resident or not group.enable_kv_transfer:
            raise cannot_cache("state that vLLM keeps to itself", "turn HiSparse off")
        if kind not in (_STORED_MANAGERS if is_stored else _REBUILT_MANAGERS):
            raise cannot_cache(f"state that vLLM keeps with a {kind}")
        if is_stored:
            for spec in specs_of(group).values():
                if type(spec).__name__ not in _STORED_SPECS:
                    raise cannot_cache(f"state of the kind {type(spec).__name__}")
            if kind == _RECURRENT and not _has_checkpoints(config):
                raise cannot_cache(
                    "recurrent state without checkpoints", "pass --enable-prefix-caching"
                )
            skipped = own.get_num_skipped_tokens
            stored.append(Group(number, own.block_size, skipped, kind == _RECURRENT))
    if not stored:
        raise cannot_cache("a model with no causal KV")
    alignment = manager.coordinator.scheduler_block_size
    groups = kv_cache_config.kv_cache_groups
    has_partial_blocks = len(stored) == len(groups) and all(
        type(spec).__name__ in _SLOTTED_SPECS and spec.tokens_per_state == 1
        for group in groups
        for spec in specs_of(group).values()
    )
    return Layout(stored, alignment, config.num_prefill_lookahead_tokens, has_partial_blocks)


def _has_checkpoints(config: Any) -> bool:
    cache = config.cache_config
    is_aligned = release.is_at_least("0.35") or cache.mamba_cache_mode == "align"
    return bool(cache.enable_prefix_caching and is_aligned)


class Pool:
    """The engine's blocks, and its own prefix cache of them."""

    def __init__(self, manager: Any) -> None:
        from vllm.v1.core.kv_cache_utils import get_block_hash

        self._manager, self._pool, self._hash_of = manager, manager.block_pool, get_block_hash
        managers = manager.coordinator.single_type_managers
        self._groups = range(len(managers))
        self._tokens_per_hash: int = self._pool.hash_block_size
        # It stands in a table for a block that has slid out of its window.
        self.null_block: int = self._pool.null_block.block_id
        self.is_caching: bool = manager.enable_caching
        # vLLM can keep the part of a failed load that did arrive. It would also try under a
        # sliding window, where the blocks before that point were never loaded.
        self.can_keep_a_prefix = [type(own).__name__ for own in managers] == [_FULL]

    def tables(self, request: Request) -> tuple[list[int], ...]:
        """For each group, the request's block ids."""
        return tuple(self._manager.get_block_ids(request.id))

    def hold(self, block_ids: Iterable[int]) -> None:
        self._pool.touch([self._pool.blocks[block_id] for block_id in block_ids])

    def release(self, block_ids: list[int]) -> None:
        # The pool reuses first what it is given first, and a tail is worth least.
        self._pool.free_blocks([self._pool.blocks[block_id] for block_id in reversed(block_ids)])

    def has_one_holder(self, block_id: int) -> bool:
        return bool(self._pool.blocks[block_id].ref_cnt == 1)

    def prefix_hash(self, request: Request, tokens: int) -> bytes | None:
        """vLLM's hash of the shortest prefix that is longer than `tokens`, if it has one."""
        index = tokens // self._tokens_per_hash
        return next(iter(request.block_hashes[index : index + 1]), None)

    def caches(self, block_id: int, request: Request, tokens: int) -> bool:
        """Whether vLLM's own cache has this block as the request's, up to `tokens`."""
        label = self._pool.blocks[block_id].block_hash
        return label is not None and self._hash_of(label) == self.prefix_hash(request, tokens - 1)

    def forget(self, request: Request, start: int, end: int) -> bool:
        """Takes a stretch of the request out of vLLM's own cache, and tells whether it had any."""
        size, had_any = self._tokens_per_hash, False
        for block_hash in request.block_hashes[start // size : end // size]:
            for group in self._groups:
                while blocks := self._pool.get_cached_block(block_hash, [group]):
                    self._pool.evict_blocks({blocks[0].block_id})
                    had_any = True
        return had_any

    def on_reset(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        """`after` is called only if vLLM's own cache was in fact cleared."""
        wrap(
            self._manager,
            "reset_prefix_cache",
            before,
            lambda is_clear: after() if is_clear else None,
        )
