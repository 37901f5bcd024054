"""An L2 adapter for LMCache's `native_plugin` type. docs/engines.md has the recipe."""

import itertools
from collections.abc import Sequence

from . import Client, CompletionQueue, Transfer


class KvdockAdapter:
    """LMCache's keys do not say which revision, dtype or adapter made a block: `namespace` must.

    LMCache logs these arguments, which is why the token is named by its file.
    """

    def __init__(
        self,
        namespace: str = "",
        server: str | None = None,
        token_file: str | None = None,
        timeout: float = 5.0,
    ) -> None:
        if not isinstance(namespace, str) or not namespace.strip():
            raise ValueError(
                "kvdock needs a 'namespace' in adapter_params: a name that you change whenever "
                "the weights, their dtype or the engine's version change"
            )
        self._cache = Client(server, token_file, timeout=timeout).namespace(f"lmcache\0{namespace}")
        self._queue = CompletionQueue[tuple[int, bool]]()
        self._ids = itertools.count(1)

    def event_fd(self) -> int:
        return self._queue.fileno()

    def submit_batch_exists(self, keys: Sequence[str]) -> int:
        return self._submit(self._cache.start_lookup(keys))

    def submit_batch_get(self, keys: Sequence[str], buffers: Sequence[memoryview]) -> int:
        return self._submit(self._cache.start_load(keys, buffers))

    def submit_batch_set(self, keys: Sequence[str], buffers: Sequence[memoryview]) -> int:
        return self._submit(self._cache.start_store(keys, buffers), needs_all=True)

    def submit_batch_delete(self, keys: Sequence[str]) -> int:
        return self._submit(self._cache.start_invalidate(keys))

    def drain_completions(self) -> list[tuple[int, bool, str, list[bool]]]:
        return [
            (number, all(report.ok) or not needs_all, report.error or "", report.ok)
            for (number, needs_all), report in self._queue.drain()
        ]

    def close(self) -> None:
        # LMCache's views do not keep their memory alive.
        self._queue.cancel_all()

    def _submit(self, transfer: Transfer, needs_all: bool = False) -> int:
        number = next(self._ids)
        self._queue.add(transfer, (number, needs_all))
        return number
