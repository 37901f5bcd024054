"""The backend for a release of SGLang that is not known: it stores nothing, and always misses."""

from typing import Any

from sglang.srt.mem_cache import hicache_storage

from ._log import logger
from ._release import KNOWN, installed


class OffStorage(hicache_storage.HiCacheStorage):
    def __init__(self, *_: Any, **__: Any) -> None:
        logger.warning(
            "kvdock is off: it could miss a weight update in SGLang %s; use SGLang %s, or a newer "
            "kvdock",
            installed(),
            KNOWN,
        )

    def _no(self, *_: Any, **__: Any) -> bool:
        return False

    def _no_for_each(self, keys: list[str], *_: Any, **__: Any) -> list[bool]:
        return [False] * len(keys)

    def _no_for_each_pool(self, transfers: list[Any], *_: Any, **__: Any) -> dict[str, list[bool]]:
        return {each.name: self._no_for_each(each.keys or []) for each in transfers}

    def _nothing(self, *_: Any, **__: Any) -> None:
        return None

    exists = set = batch_set = _no
    batch_get_v1 = batch_set_v1 = _no_for_each
    batch_get_v2 = batch_set_v2 = _no_for_each_pool
    get = batch_get = clear = _nothing

    def batch_exists(self, *_: Any, **__: Any) -> int:
        return 0

    def batch_exists_v2(self, *_: Any, **__: Any) -> Any:
        return hicache_storage.PoolTransferResult.empty()
