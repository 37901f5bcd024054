"""Has each page's key carry its request's cache salt, so that an erase can find the page.

SGLang hashes the salt into its keys and gives a backend nothing else. A key gets its salt where
SGLang makes it for a prefetch, and where SGLang queues it for a backup.
"""

import functools
import importlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

# SGLang makes a salt of its own, with such a start, for a request that has media.
_ENGINE_SALT = "sglang-mm"
_MOST_ENGINE_SALTS = 65_536


class PageKey(str):
    __slots__ = ("cache_salt",)
    # `None` if it is not known, and the page must therefore not be stored.
    cache_salt: str | None


def cache_salt_of(key: str) -> str | None:
    return key.cache_salt if isinstance(key, PageKey) else ""


class _Salts:
    def __init__(self) -> None:
        self.by_engine_salt: OrderedDict[str, str] = OrderedDict()
        self.of_backup: str | None = None

    def of_user(self, engine_salt: str | None) -> str | None:
        if engine_salt and engine_salt.startswith(_ENGINE_SALT):
            return self.by_engine_salt.get(engine_salt)
        return engine_salt or ""

    def bind(self, bind: Callable[..., None], req: Any, **options: Any) -> None:
        bind(req, **options)
        if (req.cache_salt or "").startswith(_ENGINE_SALT):
            self.by_engine_salt[req.cache_salt] = req._user_cache_salt or ""
            self.by_engine_salt.move_to_end(req.cache_salt)
            if len(self.by_engine_salt) > _MOST_ENGINE_SALTS:
                self.by_engine_salt.popitem(last=False)

    def hash(self, hash: Callable[..., list[str]], key: Any, *rest: Any, **more: Any) -> list[str]:
        return _salted(hash(key, *rest, **more), self.of_user(key.cache_salt))

    def back_up_node(self, back_up: Callable[..., None], tree: Any, node_id: Any) -> None:
        _, engine_salt = tree.tree_core.prefetch_anchor_info(node_id)
        self._during(engine_salt, lambda: back_up(tree, node_id))

    def back_up_buffer(self, back_up: Callable[..., None], pipeline: Any, ack_id: int) -> None:
        key = pipeline.ongoing_write_through[ack_id].intent.snapshot.key
        self._during(key.cache_salt, lambda: back_up(pipeline, ack_id))

    def queue(
        self,
        write: Callable[..., int],
        controller: Any,
        slots: Any,
        tokens: Any,
        keys: list[str] | None = None,
        *rest: Any,
        **more: Any,
    ) -> int:
        for transfer in more.get("extra_pools") or ():
            transfer.keys = transfer.keys and _salted(transfer.keys, self.of_backup)
        keys = keys and _salted(keys, self.of_backup)
        return write(controller, slots, tokens, keys, *rest, **more)

    def _during(self, engine_salt: str | None, back_up: Callable[[], None]) -> None:
        self.of_backup = self.of_user(engine_salt)
        try:
            back_up()
        finally:
            self.of_backup = None


def _salted(keys: Iterable[str], cache_salt: str | None) -> list[str]:
    if cache_salt == "":
        return list(keys)
    salted = [PageKey(key) for key in keys]
    for key in salted:
        key.cache_salt = cache_salt
    return list(salted)


@functools.cache
def follow_cache_salts() -> None:
    salts, controller = _Salts(), "mem_cache.hybrid_cache.hybrid_cache_controller"
    _wrap("managers.req", "Req.bind_multimodal_cache_namespace", salts.bind)
    _wrap(controller, "get_storage_hash_str", salts.hash)
    _wrap(controller, "HybridCacheController.write_storage", salts.queue)
    tree, pipeline = "mem_cache.unified_radix_cache", "mem_cache.buffer_mode.pipeline"
    _wrap(tree, "UnifiedRadixCache.write_backup_storage", salts.back_up_node)
    _wrap(pipeline, "BufferModePipeline.finish_backup_ack", salts.back_up_buffer)


def _wrap(module: str, path: str, wrapper: Callable[..., Any]) -> None:
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(f"sglang.srt.{module}"))
    inner = getattr(owner, name)
    setattr(owner, name, lambda *args, **more: wrapper(inner, *args, **more))
