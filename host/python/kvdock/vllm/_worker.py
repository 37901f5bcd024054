"""A worker's half: starts the scheduler's jobs, and reports on them."""

import functools
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from ._adapters import LoadedAdapters
from ._messages import Handshake, Job, Step, StepResult
from ._metrics import Tally
from ._mover import Loader, Moved, Saver
from ._parts import parts_of, replica_of
from ._settings import Connection, Settings
from ._support import can_resume_anywhere
from ._weights import WeightWatch, find_model_runner

# With nothing to compute, vLLM polls by running empty steps, which compete with the transfer for
# the GIL. Each waits so long for a job instead, and that is all that a new request can lose.
_IDLE_WAIT_SECONDS = 0.005

Running = list[tuple[Job, Future[Moved]]]


class Worker:
    def __init__(self, config: Any, kv_cache_config: Any, settings: Settings) -> None:
        self.tally = Tally()
        self._config, self._kv_cache_config = config, kv_cache_config
        self._connection = Connection(settings, settings.timeout)
        self._can_keep_a_prefix = can_resume_anywhere(kv_cache_config)
        self._movers: list[Loader | Saver] = []
        self._epoch = 0
        self._unstarted_loads: list[Job] = []
        self._unstarted_saves: list[Job] = []
        self._loads: Running = []
        self._saves: Running = []
        self._failed_blocks: set[int] = set()
        self._result = StepResult()

    def register(self, tensors: dict[str, Any]) -> None:
        runner = find_model_runner()
        self._weights, self._adapters = WeightWatch(runner), LoadedAdapters(runner)
        self._groups = parts_of(self._config, self._kv_cache_config, tensors)
        self._loader = Loader(self._groups, self._connection, self.tally)
        self._saver = Saver(self._groups, self._connection, self.tally)
        self._saver.replica = replica_of(self._kv_cache_config)
        self._movers = [self._loader, self._saver]

    def handshake(self) -> Handshake:
        return Handshake([part for part, _ in self._groups.values()])

    def begin_step(self, step: Step) -> None:
        # An update may follow the reset that announces it, but not the first work after that.
        if step.epoch != self._epoch and (step.timing.tokens or step.loads):
            self._epoch = step.epoch
            self._weights.accept()
        self._unstarted_loads += step.loads
        self._unstarted_saves += step.saves
        self._result.timing = step.timing if step.timing.tokens else None

    def start_loads(self) -> None:
        self._loads += self._start(self._loader, self._unstarted_loads)

    def start_saves(self) -> None:
        self._saves += self._start(self._saver, self._unstarted_saves)

    def _start(self, mover: Loader | Saver, jobs: list[Job]) -> Running:
        if not jobs:
            return []
        is_allowed = functools.partial(self._is_allowed, self._weights.start_check())
        started = [(job, mover.submit(job, functools.partial(is_allowed, job))) for job in jobs]
        jobs.clear()
        return started

    def _is_allowed(self, are_weights_unchanged: Callable[[], bool], job: Job) -> bool:
        return are_weights_unchanged() and self._adapters.agree_with(job.adapter)

    def take_loads(self) -> tuple[set[str], set[str]]:
        """The requests whose loads have ended, and those of them that must start from nothing."""
        if not self._result.timing and (running := self._loads or self._saves):
            wait([running[0][1]], _IDLE_WAIT_SECONDS)
        ended, failed = set(), set()
        for job, moved in _take_done(self._loads):
            ended.add(job.name)
            own = (run for run in job.runs if run.group in self._groups)
            missing = {
                block_id for run in own for block_id in run.blocks.values()
            } - moved.block_ids
            if self._can_keep_a_prefix:
                self._failed_blocks |= missing
            elif missing:
                failed.add(job.name)
            self.tally.add(loaded_bytes=moved.size, failed_loads=bool(missing))
            # A block that was simply gone says nothing about speed.
            if moved.seconds and (not missing or moved.seconds >= job.seconds / 2):
                self._result.loads.append((moved.size, moved.seconds))
                self.tally.add_load_time(moved.seconds)
        return ended, failed

    def take_failed_blocks(self) -> set[int]:
        failed, self._failed_blocks = self._failed_blocks, set()
        return failed

    def take_result(self) -> StepResult | None:
        result, self._result = self._result, StepResult()
        result.saved = Counter(job.name for job, _ in _take_done(self._saves))
        if self._weights.has_changed:
            result.spoiled_epochs = {self._epoch}
        return None if result == self._result else result

    def shutdown(self) -> None:
        for mover in self._movers:
            mover.shutdown()


def _take_done(running: Running) -> list[tuple[Job, Moved]]:
    """A mover ends its jobs in order."""
    done = []
    while running and running[0][1].done():
        job, future = running.pop(0)
        done.append((job, future.result()))
    return done
