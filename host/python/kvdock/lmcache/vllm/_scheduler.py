"""The scheduler's half. Its boundaries are LMCache's chunks, and its lookups go to LMCache."""

import dataclasses
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ... import CacheIdentity
from ...vllm._adapters import AdapterCatalog
from ...vllm._attempts import Attempt
from ...vllm._insides.request import id_of
from ...vllm._layout import Layout
from ...vllm._lookup import Finder, Search
from ...vllm._messages import Part, Scope
from ...vllm._scheduler import Scheduler
from ...vllm._settings import Connection, RareWarning, Settings, logger
from .._keys import model_name
from ._insides import RELEASE, Lookups, Target
from ._search import ChunkSearch
from ._worker import connect

# A lookup has its thread while the server fetches from the node.
_LOOKUP_THREADS = 8


class _NoNode(Connection):
    """The engine has no client of the node, and keeps only the warnings."""

    def __init__(self) -> None:
        self.warn = RareWarning(self.MISSING)

    def namespace(self, identity: CacheIdentity) -> None:
        return None


class ChunkScheduler(Scheduler):
    _HAS_A_NODE = False

    def _connect(
        self, layout: Layout, workers: list[list[Part]], adapters: AdapterCatalog
    ) -> Finder:
        parts = [part for own in workers for part in own]
        target = _target(self._settings, parts)
        self._lookups = Lookups(target)
        try:
            connect(self._engine, self._settings, target)
        except Exception:
            self._lookups.close()
            raise
        # A session outlives its request by as long as its last save may take.
        self._ending = deque[tuple[float, str]]()
        layout = dataclasses.replace(layout, alignment=self._lookups.tokens_per_chunk)
        logger.info("kvdock caches through LMCache, in chunks of %d tokens", layout.alignment)
        threads = ThreadPoolExecutor(_LOOKUP_THREADS, "kvdock-lookup")
        return Finder(layout, parts, _NoNode(), adapters, threads)

    def _start_search(self, scope: Scope, attempt: Attempt) -> Search:
        may_load = self._may_load(attempt)
        return ChunkSearch(self._finder, self._lookups, scope, attempt.request, may_load)

    def admit(self, request: Any, tokens: int) -> None:
        super().admit(request, tokens)
        with self._guard():
            attempt = self._attempts.get(id_of(request))
            if attempt and isinstance(attempt.search, ChunkSearch):
                attempt.search.keep(attempt.local_tokens, tokens)

    def _end_search(self, search: Search) -> None:
        assert isinstance(search, ChunkSearch)
        super()._end_search(search)
        now = time.monotonic()
        search.keep(0, 0)
        if search.is_known_to_server:
            self._ending.append((now + self._settings.timeout, search.session))
        while self._ending and self._ending[0][0] <= now:
            self._lookups.end(self._ending.popleft()[1])

    def shutdown(self) -> None:
        super().shutdown()
        self._lookups.close()


def _target(settings: Settings, parts: list[Part]) -> Target:
    """`parts` has one for each worker. The server keeps one chunk shape for each model's name."""
    assert settings.server
    return Target(
        address=settings.server,
        timeout=settings.timeout,
        model_name=model_name([RELEASE, [dataclasses.astuple(part) for part in parts]]),
        tokens_per_block=parts[0].tokens_per_block,
        workers=len(parts),
        stages=parts[0].layers.total,
    )
