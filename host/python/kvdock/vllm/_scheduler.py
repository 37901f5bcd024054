"""The scheduler's half: decides what is loaded and saved. It never waits for the node."""

import dataclasses
import math
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from ._costs import Costs
from ._lookup import Finder, Found, Group, alignment
from ._messages import Handshake, Job, Run, Step, StepResult, Timing
from ._metrics import Tally
from ._names import BlockNames
from ._saves import Saves
from ._scope import private_weights, scope_of
from ._settings import Connection, Settings, logger
from ._support import is_recurrent

# A lookup that is all but done is worth this much of each step, since missing it costs a step.
_GRACE_SECONDS = 0.001
# Generated tokens are saved this many at a time, and the rest when the request ends.
_DECODE_SAVE_TOKENS = 256


@dataclass
class _Attempt:
    """A request's use of the cache, from when it last had no blocks."""

    request: Any
    # The epoch and the request's preemptions. When either changes, the attempt is over.
    era: tuple[int, int]
    names: BlockNames
    lookup: Future[Found | None]
    give_up_at: float = math.inf
    local_tokens: int = 0
    is_too_slow: bool = False
    # There is one load. vLLM asks again after a failure, and would do so for ever.
    is_admitted: bool = False
    computed_tokens: int = 0
    saved_tokens: int | None = None

    @property
    def found(self) -> Found | None:
        return self.lookup.result() if self.lookup.done() else None


class Scheduler:
    def __init__(self, config: Any, kv_cache_config: Any, settings: Settings) -> None:
        self.tally, self.saves = Tally(), Saves()
        self._settings, self._kv_cache_config = settings, kv_cache_config
        self._loads_at_all = config.kv_transfer_config.is_kv_consumer
        self._saves_at_all = config.kv_transfer_config.is_kv_producer
        self._preempts_by_priority = config.scheduler_config.policy == "priority"
        media = config.model_config.multimodal_config
        # With both of these caches off, vLLM numbers media instead of hashing them.
        self._are_media_hashed = bool(
            config.cache_config.enable_prefix_caching or (media and media.mm_processor_cache_gb)
        )
        self._scope = scope_of(config, settings)
        self._epoch, self._is_spoiled = 0, False
        self._connection = Connection(settings, settings.lookup_timeout)
        self._finder, self._costs = Finder(self._connection), Costs()
        self._pool = ThreadPoolExecutor(2, "kvdock-lookup")
        self._groups: list[Group] = []
        self._attempts: dict[str, _Attempt] = {}
        self._loads: list[Job] = []
        self._grace = _GRACE_SECONDS

    def bind(self, manager: Any) -> None:
        self.saves.block_pool = manager.block_pool
        pairs = zip(
            self._kv_cache_config.kv_cache_groups,
            manager.coordinator.single_type_managers,
            strict=True,
        )
        self._groups = [
            Group(group.kv_cache_spec.block_size, own.get_num_skipped_tokens, is_recurrent(group))
            for group, own in pairs
        ]

    def meet_workers(self, workers: list[Handshake]) -> None:
        self.saves.workers = len(workers)
        # Ranks that hold the same bytes describe them alike, and so share one part.
        parts = self._finder.parts = list(dict.fromkeys(p for w in workers for p in w.parts))
        for part in parts:
            # A setting that makes an invalid identity should stop the start, and not each request.
            self._connection.namespace(part.identity(self._scope))
        logger.info("kvdock caches %d part(s) for weights %s", len(parts), self._scope.weights)

    def track(self, request: Any) -> _Attempt | None:
        """The request's attempt, whose lookup starts now if it is new."""
        # A streaming session rewrites its tokens.
        is_nameable = not request.resumable and (self._are_media_hashed or not request.mm_features)
        if self._is_spoiled or not is_nameable or not self._finder.parts:
            return None
        attempt = self._attempts.get(request.request_id)
        era = (self._epoch, request.num_preemptions)
        if not attempt or attempt.era != era:
            names = BlockNames(request)
            arguments = (self._scope, request.lora_request, names, request.num_tokens, self._groups)
            attempt = _Attempt(request, era, names, self._pool.submit(self._find, *arguments))
            self._attempts[request.request_id] = attempt
        return attempt

    def _find(self, *arguments: Any) -> Found | None:
        try:
            return self._finder.find(*arguments)
        except Exception as error:
            self._connection.warn(f"a lookup failed: {error!r}")
            return None

    def loadable_tokens(self, request: Any, local_tokens: int) -> int | None:
        """`None` while the lookup is under way."""
        attempt = self.track(request)
        # One token is always left, since vLLM needs its logits.
        limit = request.num_tokens - 1
        if not attempt or attempt.is_admitted or request.skip_reading_prefix_cache:
            return 0
        attempt.local_tokens = local_tokens
        if not self._loads_at_all or local_tokens + alignment(self._groups) > limit:
            return 0
        if not self._has_answer(attempt):
            return None if time.monotonic() < attempt.give_up_at else 0
        found = attempt.found
        end = found.longest_hit(self._groups, local_tokens, limit) if found else local_tokens
        size = max(
            len(self._groups[part.group].needed(local_tokens, end)) * part.block_bytes
            for part in self._finder.parts
        )
        is_slower = self._costs.is_load_slower(size, end - local_tokens)
        attempt.is_too_slow = is_slower and self._settings.skip_slow_loads
        return 0 if attempt.is_too_slow else end - local_tokens

    def _has_answer(self, attempt: _Attempt) -> bool:
        if attempt.give_up_at == math.inf:
            started = time.monotonic()
            attempt.give_up_at = started + self._settings.lookup_timeout
            if self._grace > 0:
                wait([attempt.lookup], self._grace)
                self._grace -= time.monotonic() - started
        return attempt.lookup.done()

    def admit(self, request: Any, blocks: Any, tokens: int) -> None:
        """The request has its blocks, and `tokens` of them are to be loaded."""
        attempt = self.track(request)
        if not attempt or attempt.is_admitted:
            return
        attempt.is_admitted = True
        start, end = attempt.local_tokens, attempt.local_tokens + tokens
        step = alignment(self._groups)
        missed = max(0, (request.num_tokens - 1) // step * step - end)
        self.tally.add(hit_tokens=tokens, missed_tokens=missed, skipped_loads=attempt.is_too_slow)
        if tokens and (found := attempt.found):
            runs = [
                self._run(attempt, number, ((at, table[at]) for at in group.needed(start, end)))
                for number, (group, table) in enumerate(
                    zip(self._groups, blocks.get_block_ids(), strict=True)
                )
            ]
            seconds = self._costs.budget(tokens) if self._settings.skip_slow_loads else math.inf
            self._loads.append(Job(request.request_id, found.scope, found.adapter, runs, seconds))

    def plan_step(self, output: Any) -> Step:
        state = output.kv_connector_block_state
        for request_id in output.preempted_req_ids or ():
            if self._preempts_by_priority and (attempt := self._attempts.get(request_id)):
                self.saves.forget_unwritten(attempt.request, attempt.computed_tokens)
        for request_id, tokens in output.num_scheduled_tokens.items():
            if attempt := self._current(request_id):
                request = attempt.request
                if attempt.saved_tokens is None and (found := attempt.found):
                    had = request.num_computed_tokens
                    attempt.saved_tokens = found.longest_hit(self._groups, 0, had)
                attempt.computed_tokens = request.num_computed_tokens + tokens
                is_decoding = request.num_computed_tokens >= request.num_prompt_tokens
                if stretch := self._take_unsaved(attempt, _DECODE_SAVE_TOKENS * is_decoding):
                    self._save_stretch(attempt, stretch, state.get_block_ids(request_id))
        for request_id, offers in state.boundary_state_offloads.items():
            if attempt := self._current(request_id):
                self._save_states(attempt, offers)
        loads, self._loads, self._grace = self._loads, [], _GRACE_SECONDS
        timing = Timing(output.total_num_scheduled_tokens, time.monotonic())
        return Step(self._epoch, timing, loads, self.saves.take_unsent())

    def finish(self, request: Any, tables: tuple[list[int], ...]) -> None:
        if attempt := self._current(request.request_id):
            attempt.computed_tokens = min(attempt.computed_tokens, request.num_computed_tokens)
            if stretch := self._take_unsaved(attempt, 0):
                self._save_stretch(attempt, stretch, tables)
        if attempt := self._attempts.pop(request.request_id, None):
            attempt.lookup.cancel()

    def _current(self, request_id: str) -> _Attempt | None:
        attempt = self._attempts.get(request_id)
        is_current = attempt and attempt.era == (self._epoch, attempt.request.num_preemptions)
        return attempt if is_current and self._saves_at_all and not self._is_spoiled else None

    def _take_unsaved(self, attempt: _Attempt, least: int) -> range | None:
        if attempt.saved_tokens is None:
            return None
        request, step = attempt.request, alignment(self._groups)
        # Beyond these the engine computes guesses, and tokens that the scheduler has not seen.
        settled = max(request.num_prompt_tokens, request.num_tokens - 1)
        stretch = range(attempt.saved_tokens, min(attempt.computed_tokens, settled) // step * step)
        if not stretch or len(stretch) < least:
            return None
        attempt.saved_tokens = stretch.stop
        return stretch

    def _save_stretch(
        self, attempt: _Attempt, tokens: range, tables: tuple[list[int], ...]
    ) -> None:
        runs = []
        for number, (group, table) in enumerate(zip(self._groups, tables, strict=True)):
            if not group.is_recurrent:
                first, last = (end // group.tokens_per_block for end in (tokens.start, tokens.stop))
                runs.append(self._run(attempt, number, enumerate(table[first:last], first)))
        self._save(attempt, runs)

    def _save_states(self, attempt: _Attempt, offers: list[tuple[int, int, int]]) -> None:
        """A recurrent state is overwritten as tokens pass, so vLLM says which ones it keeps."""
        runs = []
        for number, block_id, tokens in offers:
            blocks, rest = divmod(tokens, self._groups[number].tokens_per_block)
            if not rest and self.saves.still_holds(block_id, attempt.request, tokens):
                runs.append(self._run(attempt, number, [(blocks - 1, block_id)]))
        self._save(attempt, runs)

    def _save(self, attempt: _Attempt, runs: list[Run]) -> None:
        runs = [run for run in runs if run.blocks]
        if runs and (found := attempt.found):
            name, seconds = self.saves.new_name(), self._settings.timeout
            self.saves.add(Job(name, found.scope, found.adapter, runs, seconds))

    def _run(self, attempt: _Attempt, group: int, blocks: Iterable[tuple[int, int]]) -> Run:
        # A block that has slid out of its window has been swapped for the null block.
        null = self.saves.block_pool.null_block.block_id
        real = {position: block_id for position, block_id in blocks if block_id != null}
        count, size = max(real, default=-1) + 1, self._groups[group].tokens_per_block
        return Run(group, attempt.names.first(count, size), real)

    def end_step(self, result: StepResult | None) -> None:
        result = result or StepResult()
        self._costs.record_step(result.timing)
        for size, seconds in result.loads:
            self._costs.record_load(size, seconds)
        self.saves.record(result.saved)
        if self._epoch in result.spoiled_epochs and not self._is_spoiled:
            self._is_spoiled = True
            logger.warning(
                "the weights have changed, so kvdock is off until "
                "reset_prefix_cache(reset_connector=True)"
            )

    def start_private_epoch(self) -> bool:
        """Leaves every stored block behind. The weights from here on cannot be named."""
        pool = self.saves.block_pool
        if pool.get_num_free_blocks() != pool.num_gpu_blocks - 1:
            # The engine's own cache was not cleared either, and its old KV would be saved anew.
            return False
        self._scope = dataclasses.replace(self._scope, weights=private_weights())
        self._epoch, self._is_spoiled = self._epoch + 1, False
        return True

    def shutdown(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
