"""The scheduler's half. Its boundaries are LMCache's chunks, and its lookups go to LMCache."""

import dataclasses
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ... import CacheIdentity, Transfer
from ...vllm import _worker as workers
from ...vllm._adapters import AdapterCatalog
from ...vllm._attempts import Attempt, Attempts
from ...vllm._insides import config as configs
from ...vllm._insides.cache import Pool, layout_of
from ...vllm._insides.engine import Engine
from ...vllm._insides.request import id_of
from ...vllm._loads import Loads
from ...vllm._lookup import Finder, Search
from ...vllm._messages import Part
from ...vllm._metrics import Tally
from ...vllm._saves import Saves
from ...vllm._scheduler import Scheduler
from ...vllm._scope import scope_of
from ...vllm._settings import Connection, Settings, logger
from ...vllm._support import cannot_cache
from ...vllm._weights import Weights
from .._keys import model_name
from ._insides import INSTEAD, RELEASE, Lookups, Target, check_release
from ._search import ChunkSearch
from ._worker import connect

# A lookup has its thread while the server fetches from the node.
_LOOKUP_THREADS = 8


class _NoNode(Connection):
    """The engine has no client of the node, and keeps only the warnings."""

    def __init__(self) -> None:
        self._quiet_until = 0.0

    def namespace(self, identity: CacheIdentity) -> None:
        return None


class ChunkScheduler(Scheduler):
    def __init__(
        self,
        config: Any,
        kv_cache_config: Any,
        manager: Any,
        engine: Engine,
        settings: Settings,
        tally: Tally,
    ) -> None:
        check_release()
        configs.check(config)
        layout, pool = layout_of(config, kv_cache_config, manager), Pool(manager)
        # LMCache takes a chunk whole, and these leave holes in one.
        if not pool.can_keep_a_prefix:
            raise cannot_cache("sliding windows or recurrent state through LMCache", INSTEAD)
        self._model = configs.model_of(config)
        scope = scope_of(self._model, settings)
        parts = [part for own in workers.meet(engine, settings, layout, True) for part in own]
        target = _target(settings, parts)
        self._lookups = Lookups(target)
        try:
            connect(engine, settings, target)
        except Exception:
            self._lookups.close()
            raise
        layout = dataclasses.replace(layout, alignment=self._lookups.tokens_per_chunk)
        self._engine, self._settings, self._layout, self._tally = engine, settings, layout, tally
        self._is_consumer, self._is_producer = configs.roles_of(config)
        threads = ThreadPoolExecutor(_LOOKUP_THREADS, "kvdock-lookup")
        adapters = AdapterCatalog(self._model.lora_settings)
        self._finder = Finder(layout, parts, _NoNode(), adapters, threads)
        self._weights, self._attempts = Weights(engine, scope), Attempts(pool)
        self._loads = Loads(self._finder, pool, settings, tally)
        self._saves = Saves(pool, layout, len(parts), settings.timeout)
        self._error = None
        # A session outlives its request by as long as its last save may take.
        self._ending = deque[tuple[float, str]]()
        pool.on_reset(self._let_go_of_blocks, self._weights.note_reset)
        logger.info(
            "kvdock caches through LMCache, in chunks of %d tokens, for weights %s and config %s",
            *(layout.alignment, scope.weights, scope.model_config),
        )

    def _search(self, attempt: Attempt) -> Search | None:
        scope, request = None if self._error else self._weights.scope, attempt.request
        if attempt.search and attempt.search.base_scope != scope:
            self._end(attempt.search)
            attempt.search = None
            self._saves.drop(attempt)
        are_media_named = self._model.are_media_hashed and not self._weights.are_media_stale
        is_nameable = not request.is_session and (are_media_named or not request.media)
        if scope and is_nameable and not attempt.search and not attempt.is_admitted:
            may_load = self._may_load(request)
            attempt.search = ChunkSearch(self._finder, self._lookups, scope, request, may_load)
        return attempt.search

    def admit(self, request: Any, tokens: int) -> None:
        super().admit(request, tokens)
        with self._guard():
            attempt = self._attempts.get(id_of(request))
            if attempt and isinstance(attempt.search, ChunkSearch):
                attempt.search.keep(attempt.local_tokens, tokens)

    def _close(self, attempt: Attempt) -> Transfer | None:
        notice = super()._close(attempt)
        self._end(attempt.search)
        return notice

    def _end(self, search: Search | None) -> None:
        now = time.monotonic()
        if isinstance(search, ChunkSearch):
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
