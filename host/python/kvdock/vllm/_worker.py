"""A worker's half: starts the scheduler's jobs, and reports on them."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

import torch

from ._adapters import LoadedAdapters
from ._device import Device
from ._insides.config import model_name
from ._insides.engine import Engine
from ._insides.worker import Layers, Runner, layers_of
from ._layout import Layout
from ._messages import Job, Part, Step, StepResult
from ._metrics import Tally
from ._mover import Loader, Moved, Saver
from ._parts import Holding
from ._settings import Connection, Settings, logger
from ._support import UnsupportedError
from ._watch import watch_of

# With nothing to compute, vLLM polls by running empty steps, which compete with the transfer for
# the GIL. Each waits so long for a job instead, and that is all that a new request can lose.
_IDLE_WAIT_SECONDS = 0.005

Running = list[tuple[Job, Future[Moved]]]

# A `MultiConnector` may have several of ours, each with its own node.
_WORKERS = weakref.WeakValueDictionary[Settings, "Worker"]()


def meet(engine: Engine, settings: Settings, layout: Layout, keeps: bool) -> list[list[Part]]:
    """From the scheduler: starts every worker, and gives the parts of each.

    vLLM's handshake would not do, since before 0.35 a `MultiConnector` carries only one child's.
    """
    sizes = {group.number: group.tokens_per_block for group in layout.groups}
    return engine.on_workers(_meet, settings, sizes, layout.lookahead, keeps)


def _meet(worker: Any, settings: Settings, *arguments: Any) -> list[Part]:
    return _WORKERS[settings].start(worker, *arguments)


def save(engine: Engine, settings: Settings, jobs: list[Job], waits: bool) -> None:
    """From the scheduler: starts jobs without a step, and perhaps waits for every save."""
    engine.on_workers(_save, settings, jobs, waits)


def _save(_: Any, settings: Settings, jobs: list[Job], waits: bool) -> None:
    _WORKERS[settings].save(jobs, waits)


class Worker:
    """It does nothing until the scheduler has started it, which it does not if the cache is off."""

    def __init__(self, config: Any, kv_cache_config: Any, settings: Settings, tally: Tally) -> None:
        self._tally = tally
        self._config, self._kv_cache_config, self._settings = config, kv_cache_config, settings
        self._movers: list[Loader | Saver] = []
        self._step: Step | None = None
        self._loads: Running = []
        self._saves: Running = []
        self._failed_blocks: set[int] = set()
        self._result = StepResult()
        _WORKERS[settings] = self

    def register(self, tensors: dict[str, Any]) -> None:
        self._tensors = tensors

    def start(
        self, worker: Any, block_sizes: dict[int, int], lookahead: int, can_keep_a_prefix: bool
    ) -> list[Part]:
        self._can_keep_a_prefix = can_keep_a_prefix
        runner = Runner(worker)
        self._watch, self._adapters = watch_of(worker), LoadedAdapters(runner)
        layers = layers_of(
            runner, self._config, self._kv_cache_config, self._tensors, list(block_sizes)
        )
        self._groups = {
            group: Holding.of(
                group, block_sizes[group], lookahead, own, self._settings.store_tp_size
            )
            for group, own in layers.items()
        }
        # NaNs do not show in packed pages or in recurrent state.
        if any(own.last_plain is None for own in layers.values()):
            runner.count_nans()
        self._start_movers(layers)
        return [holding.part for holding in self._groups.values()]

    def _start_movers(self, layers: dict[int, Layers]) -> None:
        connection = Connection(self._settings, self._settings.timeout, model_name(self._config))
        device = Device(next(iter(self._groups.values())).pages.device, self._settings.gpu_direct)
        try:
            self._loader = Loader(self._groups, device, connection, self._tally)
            self._saver = Saver(self._groups, device, connection, self._tally)
        except torch.OutOfMemoryError as error:
            text = "it has no GPU memory to stage blocks in; lower --gpu-memory-utilization"
            raise UnsupportedError("error", text) from error
        self._movers = [self._loader, self._saver]
        if finer := [one.part.heads for one in self._groups.values() if one.is_cut_finer]:
            logger.warning(
                "kvdock shares no blocks of this engine with smaller tensor-parallel sizes, unless "
                "you set 'store_tp_size' to %d on every engine",
                max(heads.total for heads in finer),
            )

    def begin_step(self, step: Step) -> None:
        self._step = step
        self._result.timing = step.timing if step.timing.tokens else None
        for group, block_id in step.to_clear:
            if holding := self._groups.get(group):
                with torch.inference_mode():
                    holding.pages.clear(block_id)

    def start_jobs(self) -> None:
        step, self._step = self._step, None
        if step and (step.loads or step.saves):
            is_unchanged = self._check_weights()
            self._loads += self._submit(self._loader, step.loads, is_unchanged)
            self._saves += self._submit(self._saver, step.saves, is_unchanged)

    def save(self, jobs: list[Job], waits: bool) -> None:
        if jobs:
            self._saves += self._submit(self._saver, jobs, self._check_weights())
        if waits:
            wait([future for _, future in self._saves])

    def _check_weights(self) -> Callable[[], bool]:
        """It runs inside a step, and takes memory on the device, which may have none left."""
        try:
            return self._watch.start_check()
        except Exception:
            logger.exception("kvdock could not check the weights, so it moves no blocks this step")
            return lambda: False

    def _submit(
        self, mover: Loader | Saver, jobs: list[Job], are_weights_unchanged: Callable[[], bool]
    ) -> Running:
        def is_allowed(job: Job) -> bool:
            return are_weights_unchanged() and self._adapters.agree_with(job.adapter)

        return [(job, mover.submit(job, functools.partial(is_allowed, job))) for job in jobs]

    def take_loads(self) -> tuple[set[str], set[str]]:
        """The requests whose loads have ended, and those of them that must start from nothing."""
        if not self._result.timing and (running := self._loads or self._saves):
            wait([future for _, future in running], _IDLE_WAIT_SECONDS, FIRST_COMPLETED)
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
            self._tally.add(loaded_bytes=moved.size, failed_loads=bool(missing))
            # A block that was simply gone says nothing about speed.
            if moved.seconds and (not missing or moved.seconds >= job.seconds / 2):
                self._result.loads.append((moved.size, moved.seconds))
                self._tally.add_load_time(moved.seconds)
        return ended, failed

    def take_failed_blocks(self) -> set[int]:
        failed, self._failed_blocks = self._failed_blocks, set()
        return failed

    def take_result(self) -> StepResult | None:
        result, self._result = self._result, StepResult()
        result.saved = Counter(job.name for job, _ in _take_done(self._saves))
        result.has_new_weights = bool(self._movers) and self._watch.has_changed
        return None if result == self._result else result

    def shutdown(self) -> None:
        for mover in self._movers:
            mover.shutdown()


def _take_done(running: Running) -> list[tuple[Job, Moved]]:
    done = [(job, future) for job, future in running if future.done()]
    taken = {future for _, future in done}
    running[:] = [(job, future) for job, future in running if future not in taken]
    return [(job, future.result()) for job, future in done]
