"""The scheduler's half: follows each request, and plans loads and saves. It never waits long."""

import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .. import Transfer
from . import _worker
from ._adapters import AdapterCatalog
from ._attempts import Attempt, Attempts
from ._hints import HintReader
from ._insides import config as configs
from ._insides.cache import Pool, layout_of
from ._insides.engine import Engine
from ._insides.request import Request, Schedule, id_of, read_output
from ._layout import Layout
from ._loads import Loads
from ._lookup import Finder, Search
from ._messages import Part, Scope, Step, StepResult, Timing
from ._metrics import Tally
from ._retention import Retention
from ._saves import Saves
from ._scope import scope_of
from ._settings import Connection, Settings, logger
from ._support import Reason, UnsupportedError, cannot_cache
from ._trace import Trace
from ._weights import Weights

# A reply waits at most so long for the node to take the notice of its last blocks.
_NOTICE_SECONDS = 0.001


class Scheduler:
    """Making one raises if the engine cannot be cached for. After that an error turns it off."""

    # The engine reaches the node itself, which handoffs and most hints need.
    _HAS_A_NODE = True

    def __init__(
        self,
        config: Any,
        kv_cache_config: Any,
        manager: Any,
        engine: Engine,
        settings: Settings,
        tally: Tally,
    ) -> None:
        configs.check(config)
        layout, pool = layout_of(config, kv_cache_config, manager), Pool(manager)
        self._model = configs.model_of(config)
        scope = scope_of(self._model, settings)
        self._engine, self._settings, self._tally = engine, settings, tally
        self._is_consumer, self._is_producer = configs.roles_of(config)
        workers = _worker.meet(engine, settings, layout, pool.can_keep_a_prefix)
        if {part.group for own in workers for part in own} != {one.number for one in layout.groups}:
            raise cannot_cache("a cache group that no worker has tensors for")
        self._finder = self._connect(layout, workers, AdapterCatalog(self._model.lora_settings))
        self._layout = self._finder.layout
        self._weights, self._attempts = Weights(engine, scope), Attempts(pool)
        self._loads = Loads(self._finder, pool, settings, tally)
        self._saves = Saves(pool, self._layout, len(workers), settings)
        has_handoffs = self._HAS_A_NODE and engine.claim_handoffs()
        self._hints = HintReader(tally, has_a_node=self._HAS_A_NODE, has_handoffs=has_handoffs)
        self._retention = Retention(tally)
        self._trace = Trace(settings.trace_file) if settings.trace_file else None
        self._error: UnsupportedError | None = None
        pool.on_reset(self._let_go_of_blocks, self._weights.note_reset)
        logger.info(
            "kvdock caches %d part(s) for weights %s and config %s",
            *(len(self._finder.parts), scope.weights, scope.model_config),
        )

    def _connect(
        self, layout: Layout, workers: list[list[Part]], adapters: AdapterCatalog
    ) -> Finder:
        # Ranks that hold the same bytes describe them alike, and so share one part.
        parts = list(dict.fromkeys(part for own in workers for part in own))
        connection = Connection(self._settings, self._settings.lookup_timeout, self._model.name)
        return Finder(layout, parts, connection, adapters, ThreadPoolExecutor(2, "kvdock-lookup"))

    def _start_search(self, scope: Scope, attempt: Attempt) -> Search:
        may_load = self._may_load(attempt)
        return Search(self._finder, scope, attempt.request, may_load, attempt.hints.handoff)

    def _end_search(self, search: Search) -> None:
        search.lookup.cancel()

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        """Jobs that have been made go on to their end, but there are no more."""
        try:
            yield
        except Exception as error:
            if self._settings.require_cache:
                raise
            if not self._error:
                self._error = UnsupportedError.of(error)
                logger.exception("kvdock is off: %s", self._error)
            self._saves.drop_all()

    def add(self, request: Any) -> None:
        with self._guard():
            attempt = self._attempt(request)
            if not self._weights.is_in_doubt:
                self._search(attempt)

    def _attempt(self, request: Any) -> Attempt:
        attempt = self._attempts.get(id_of(request))
        if attempt and attempt.is_preempted:
            self._close(attempt)
        if attempt := self._attempts.get(id_of(request)):
            return attempt
        view = Request(request)
        return self._attempts.open(view, self._hints.read(view))

    def _search(self, attempt: Attempt) -> Search | None:
        """Starts one unless the request is under way. It ends with the weights that it is for."""
        scope, request = None if self._error else self._weights.scope, attempt.request
        if attempt.search and attempt.search.base_scope != scope:
            self._end_search(attempt.search)
            attempt.search = None
            self._saves.drop(attempt)
        are_media_named = self._model.are_media_hashed and not self._weights.are_media_stale
        is_plain = not (request.is_session or request.is_shifted)
        is_nameable = is_plain and (are_media_named or not request.media)
        if scope and is_nameable and not attempt.search and not attempt.is_admitted:
            attempt.search = self._start_search(scope, attempt)
            if not attempt.preemptions:
                self._retention.begin(attempt)
                if self._trace:
                    self._trace.record(request, scope)
        return attempt.search

    def _may_load(self, attempt: Attempt) -> bool:
        return self._is_consumer and attempt.request.may_load and not attempt.hints.skip_load

    def loadable_tokens(self, request: Any, local_tokens: int) -> int | None:
        with self._guard():
            attempt = self._attempt(request)
            attempt.local_tokens = local_tokens
            self._check_weights()
            search = self._search(attempt)
            if search and not attempt.is_admitted and self._may_load(attempt):
                return self._loads.loadable_tokens(attempt, search)
        return 0

    def _check_weights(self) -> None:
        if not self._error:
            self._weights.check()

    def admit(self, request: Any, tokens: int) -> None:
        """The request has its blocks, and `tokens` of them are to be loaded."""
        # If a load cannot start, its request would wait for ever. That is worse than an error.
        with contextlib.nullcontext() if tokens else self._guard():
            attempt = self._attempt(request)
            if attempt.start is None:
                self._attempts.note_blocks(attempt)
            if attempt.search and not attempt.is_admitted:
                self._loads.start(attempt, attempt.search, tokens)
            attempt.is_admitted = True
            self._weights.note_use()

    def plan_step(self, output: Any) -> Step:
        tokens = 0
        with self._guard():
            schedule = Schedule.of(output)
            tokens = sum(schedule.tokens.values())
            self._follow(schedule)
        self._retention.collect()
        timing = Timing(tokens, time.monotonic())
        loads, saves = self._loads.take_unstarted(), self._saves.take_unstarted()
        return Step(timing, loads, saves, self._saves.take_blocks_to_clear())

    def _follow(self, schedule: Schedule) -> None:
        for request_id in schedule.preempted:
            if (attempt := self._attempts.get(request_id)) and attempt.is_preempted:
                self._close(attempt)
        if schedule.tokens:
            self._check_weights()
        for request_id in schedule.tokens.keys() | schedule.checkpoints.keys():
            if not (attempt := self._attempts.get(request_id)):
                continue
            search, is_first = self._search(attempt), attempt.start is None
            if request_id in schedule.tokens:
                self._attempts.note_step(attempt, schedule.tokens[request_id])
                if search and is_first:
                    self._count_misses(attempt, search)
            may_save = self._is_producer and attempt.hints.is_worth_saving
            if search and may_save and attempt.start is not None:
                self._saves.hold_step(attempt, search, schedule.checkpoints.get(request_id, []))

    def _count_misses(self, attempt: Attempt, search: Search) -> None:
        request = attempt.request
        if self._may_load(attempt) and not search.is_refused:
            missed = self._layout.longest_hit(request.length) - request.scheduled
            self._tally.add(missed_tokens=max(missed, 0))

    def finish(self, request: Any, tables: tuple[list[int], ...]) -> dict[str, Any] | None:
        """Gives the reply's `kv_transfer_params`."""
        with self._guard():
            if not (attempt := self._attempts.get(id_of(request))):
                return None
            if attempt.request.has_stopped and not attempt.is_preempted:
                self._saves.hold_last_states(attempt, tables)
                self._attempts.stop(attempt)
                return self._hand_off(attempt) if attempt.hints.hands_off else None
            attempt.is_finished = True
            self._close(attempt)
        return None

    def _hand_off(self, attempt: Attempt) -> dict[str, Any] | None:
        search, tokens = self._search(attempt), self._saves.handed_tokens(attempt)
        if not (search and search.scope and tokens):
            self._tally.count("handoffs", "unsent")
            return None
        self._tally.count("handoffs", "sent")
        self._retention.keep_handoff(attempt, tokens)
        return search.handoff_of(tokens).reply(self._engine.has_one_connector)

    def end_step(self, output: Any) -> None:
        """vLLM has read a step's output, and has not yet passed its tokens on."""
        with self._guard():
            result, failed_blocks = read_output(output)
            self._record(result or StepResult())
            notice = None
            for attempt in self._attempts.review(failed_blocks):
                if attempt.is_finished or attempt.is_preempted:
                    notice = self._close(attempt) or notice
                elif self._search(attempt):
                    self._saves.send(attempt, is_last=False)
            if notice:
                with contextlib.suppress(TimeoutError):
                    notice.wait(_NOTICE_SECONDS)
            if self._engine.is_in_process and not self._attempts:
                self._hand_back()

    def _record(self, result: StepResult) -> None:
        self._saves.record(result.saved)
        self._loads.costs.record_step(result.timing)
        for size, seconds in result.loads:
            self._loads.costs.record_load(size, seconds)
        if result.has_new_weights:
            self._weights.note_write()

    def _close(self, attempt: Attempt) -> Transfer | None:
        notice = None
        if attempt.is_admitted and self._search(attempt):
            notice = self._saves.send(attempt, is_last=True)
        if attempt.is_finished:
            self._retention.end(attempt)
        if attempt.search:
            self._end_search(attempt.search)
        self._saves.drop(attempt)
        self._attempts.close(attempt)
        return notice

    def _hand_back(self) -> None:
        """An engine in its caller's process runs no step until the caller has more for it."""
        if jobs := self._saves.take_unstarted():
            _worker.save(self._engine, self._settings, jobs, waits=False)
        self._weights.doubt()

    def _let_go_of_blocks(self) -> None:
        """vLLM refuses to clear its cache while any block is held."""
        with self._guard():
            for attempt in self._attempts:
                if attempt.is_preempted:
                    self._close(attempt)
            if self._saves.are_pending():
                _worker.save(self._engine, self._settings, self._saves.take_unstarted(), waits=True)
                self._saves.record_all()

    def has_pending_work(self) -> bool:
        return self._saves.are_pending() or self._retention.is_pending()

    def will_free_blocks(self) -> bool:
        return self._saves.will_free_blocks()

    def why_off(self) -> Reason | None:
        if self._error:
            return self._error.reason
        return None if self._weights.scope else "changed_weights"

    def shutdown(self) -> None:
        self._retention.shutdown()
        if self._trace:
            self._trace.shutdown()
        self._finder.threads.shutdown(wait=False, cancel_futures=True)
