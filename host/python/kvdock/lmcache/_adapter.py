"""An L2 adapter for LMCache's `native_plugin` type."""

import itertools
import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import BlockId, Client, CompletionQueue, Transfer
from ._keys import cache_salt_of, fault_of

logger = logging.getLogger("kvdock.lmcache")

_WARN_EVERY_SECONDS = 60


class _Call(NamedTuple):
    number: int
    # For each of LMCache's keys, whether the node was asked about it.
    is_sent: list[bool]
    needs_all: bool


class KvdockAdapter:
    """Keeps the chunks that `KvdockLMCacheConnector` has named. Any other key is a miss.

    LMCache logs these arguments, which is why the token is named by its file.
    """

    def __init__(
        self,
        namespace: str = "",
        server: str | None = None,
        token_file: str | None = None,
        timeout: float = 5.0,
    ) -> None:
        if not isinstance(namespace, str):
            raise ValueError("kvdock's 'namespace' in adapter_params must be a string, or left out")
        self._cache = Client(server, token_file, timeout=timeout).namespace(f"lmcache\0{namespace}")
        self._queue = CompletionQueue[_Call]()
        self._ids = itertools.count(1)
        self._quiet_until = 0.0

    def event_fd(self) -> int:
        return self._queue.fileno()

    def submit_batch_exists(self, keys: Sequence[str]) -> int:
        return self._submit(self._cache.start_lookup, keys)

    def submit_batch_get(self, keys: Sequence[str], buffers: Sequence[memoryview]) -> int:
        return self._submit(self._cache.start_load, keys, buffers)

    def submit_batch_set(self, keys: Sequence[str], buffers: Sequence[memoryview]) -> int:
        return self._submit(self._cache.start_store, keys, buffers, needs_all=True)

    def submit_batch_delete(self, keys: Sequence[str]) -> int:
        return self._submit(self._cache.start_invalidate, keys)

    def drain_completions(self) -> list[tuple[int, bool, str, list[bool]]]:
        completions = []
        for call, report in self._queue.drain():
            answers = iter(report.ok)
            flags = [is_sent and next(answers) for is_sent in call.is_sent]
            is_done = all(flags) or not call.needs_all
            completions.append((call.number, is_done, report.error or "", flags))
        return completions

    def close(self) -> None:
        # LMCache's views do not keep their memory alive.
        self._queue.cancel_all()

    def _submit(
        self,
        start: Callable[..., Transfer],
        keys: Sequence[str],
        *buffers: Sequence[memoryview],
        needs_all: bool = False,
    ) -> int:
        call = _Call(next(self._ids), [self._accepts(key) for key in keys], needs_all)
        ids = [self._id(key) for key in itertools.compress(keys, call.is_sent)]
        sent = (list(itertools.compress(each, call.is_sent)) for each in buffers)
        self._queue.add(start(ids, *sent), call)
        return call.number

    def _id(self, key: str) -> BlockId:
        return self._cache.with_cache_salt(cache_salt_of(key)).named_chain([key])[0]

    def _accepts(self, key: str) -> bool:
        fault = fault_of(key)
        if fault and time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _WARN_EVERY_SECONDS
            logger.error("kvdock refuses chunks from LMCache: %s", fault)
        return not fault
