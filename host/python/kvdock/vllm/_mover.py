"""A worker's threads that move blocks between the engine and the node."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .. import BlockId, Namespace, Report
from ._chain import Chain, by_block, in_calls, lead_in
from ._device import Device
from ._messages import Job, Run
from ._metrics import Tally
from ._pages import Pages
from ._parts import Holding
from ._settings import Connection, logger
from ._staging import Slot
from ._turns import Claim, Turns

_RETRY_SECONDS = 0.02
# A device returns 256 bytes for each piece, and the CPU does some work for it.
_MOST_PIECES_IN_A_BATCH = 4096
# A long load makes its ids so many blocks at a time, and so starts before it has them all.
_BLOCKS_NAMED_AT_ONCE = 512


@dataclass
class Moved:
    """The engine's ids of the blocks that a job has moved, their bytes, and the time taken."""

    block_ids: set[int]
    size: int = 0
    seconds: float = 0


@dataclass(eq=False)
class _Stretch:
    """The part of a run that a worker holds."""

    run: Run
    holding: Holding
    chain: Chain

    def ids(self, positions: Sequence[int]) -> list[BlockId]:
        if positions and self.chain.end <= (last := max(positions)):
            end = max(last + 1, self.chain.end + _BLOCKS_NAMED_AT_ONCE)
            names = self.run.names[self.chain.end - self.run.start : end - self.run.start]
            self.chain = self.chain.extended(names)
        return self.chain.held(positions, self.holding.part.heads)


@dataclass
class _Batch:
    cache: Namespace
    stretch: _Stretch
    # That of its first block.
    position: int
    # One for each piece of each block.
    ids: list[BlockId]
    block_ids: list[int]

    @property
    def pages(self) -> Pages:
        return self.stretch.holding.pages


@dataclass
class _Progress:
    """A job that is running. Its transfers tell it of trouble from their own threads."""

    job: Job
    claim: Claim
    transfers: list[tuple[_Batch, Future[list[int]]]] = field(default_factory=list)
    has_failed: bool = False
    has_timed_out: bool = False

    @property
    def seconds_left(self) -> float:
        return self.job.seconds - self.claim.seconds

    def finish(self) -> Moved:
        """Waits for every transfer. What follows a missing block is of no use."""
        moved, is_whole = Moved(set()), True
        for batch, transfer in self.transfers:
            block_ids = transfer.result()
            if is_whole:
                moved.block_ids.update(block_ids)
                moved.size += len(block_ids) * batch.pages.block_bytes
            is_whole &= len(block_ids) == len(batch.block_ids)
        moved.seconds = max(self.claim.seconds, self.job.seconds if self.has_timed_out else 0)
        return moved

    def reorder(self) -> None:
        """Batches and jobs take different connections, so the node could evict the head first."""
        moved = (batch for batch, transfer in self.transfers if transfer.result())
        for stretch, (first, *rest) in itertools.groupby(moved, lambda batch: batch.stretch):
            before = stretch.ids(lead_in(first.position, stretch.holding.part.heads))
            if before or rest:
                own = [one for batch in (first, *rest) for one in batch.ids]
                for ids in in_calls(before + own):
                    first.cache._start_reorder(ids)


class _Shape(NamedTuple):
    """How much a mover does at once."""

    jobs: int
    slots: int
    slots_for_a_job: int
    slot_bytes: int


class _Mover:
    """Each running job has a thread, which cuts it into batches, and so has each slot.

    A slot's thread takes one batch all the way, and waits only for the node and for its own stream.
    """

    def __init__(
        self, groups: dict[int, Holding], device: Device, connection: Connection, tally: Tally
    ) -> None:
        self._groups, self._connection, self._tally = groups, connection, tally
        self._device, self._stream = device, device.new_stream()
        self._has_overrun = False
        shape = self._shape()
        self._slot_bytes = max(shape.slot_bytes, *(one.pages.row_bytes for one in groups.values()))
        takes_loads = isinstance(self, Loader)
        slots = [Slot(device, self._slot_bytes, takes_loads) for _ in range(shape.slots)]
        self._turns = Turns(slots, shape.slots_for_a_job)
        self._jobs = ThreadPoolExecutor(shape.jobs, "kvdock-job", device.enter_thread)
        self._transfers = ThreadPoolExecutor(shape.slots, "kvdock-mover", device.enter_thread)

    def submit(self, job: Job, is_allowed: Callable[[], bool]) -> Future[Moved]:
        """The job starts once the device has done all that the engine has queued so far."""
        return self._jobs.submit(self._run, job, is_allowed, self._device.mark(), time.monotonic())

    def shutdown(self) -> None:
        self._jobs.shutdown()
        self._transfers.shutdown()

    def _run(self, job: Job, is_allowed: Callable[[], bool], mark: Any, queued: float) -> Moved:
        size = sum(len(run.blocks) * own.pages.block_bytes for own, run in self._own_runs(job))
        progress = _Progress(job, Claim.of(size))
        try:
            is_dropped = self._is_dropped(job, queued)
            mark.synchronize()
            with torch.inference_mode(), self._device.on(self._stream):
                if not is_dropped and is_allowed():
                    self._start_transfers(progress)
        except Exception:
            logger.exception("kvdock failed to move blocks, which are computed instead")
        moved = progress.finish()
        try:
            progress.reorder()
        except Exception:
            logger.exception("kvdock failed to give the order of some blocks")
        if progress.transfers:
            self._has_overrun = moved.seconds >= job.seconds
        return moved

    def _start_transfers(self, progress: _Progress) -> None:
        for batch in self._batches(progress.job):
            asked = time.monotonic()
            slot = self._turns.take(progress.claim)
            is_dropped = not progress.transfers and self._is_dropped(progress.job, asked)
            if is_dropped or progress.has_failed or progress.seconds_left <= 0:
                self._turns.give_back(slot)
                return
            transfer = self._transfers.submit(self._transfer, batch, slot, progress)
            progress.transfers.append((batch, transfer))

    def _transfer(self, batch: _Batch, slot: Slot, progress: _Progress) -> list[int]:
        """The engine's ids of the blocks that have moved."""
        block_ids: list[int] = []
        try:
            with slot.in_use():
                report = self._move(batch, slot, progress)
            self._connection.warn(report.error)
            if report:
                self._connection.tell_link()
            block_ids = self._moved_blocks(batch, report)
        except Exception:
            logger.exception("kvdock failed to move blocks, which are computed instead")
        if len(block_ids) < len(batch.block_ids):
            progress.has_failed = True
        self._turns.give_back(slot)
        return block_ids

    def _capacity(self, pages: Pages) -> int:
        """The blocks in a batch."""
        most = max(_MOST_PIECES_IN_A_BATCH // pages.pieces, 1)
        return min(self._slot_bytes // pages.row_bytes, most)

    def _batches(self, job: Job) -> Iterator[_Batch]:
        for run in job.runs:
            if holding := self._groups.get(run.group):
                identity = holding.part.identity(job.scope)
                if not (cache := self._connection.namespace(identity)):
                    return
                salted, pieces = cache.with_cache_salt(job.cache_salt), holding.part.heads.total
                parent = run.parents[identity] if run.start else None
                stretch = _Stretch(run, holding, Chain(salted, pieces, run.start, parent))
                positions, capacity = self._select(stretch), self._capacity(holding.pages)
                for first in range(0, len(positions), capacity):
                    some = positions[first : first + capacity]
                    block_ids = [run.blocks[at] for at in some]
                    yield _Batch(cache, stretch, some[0], stretch.ids(some), block_ids)

    def _own_runs(self, job: Job) -> list[tuple[Holding, Run]]:
        return [(self._groups[run.group], run) for run in job.runs if run.group in self._groups]

    def _is_dropped(self, job: Job, waiting_since: float) -> bool:
        return time.monotonic() - waiting_since > job.seconds

    def _select(self, stretch: _Stretch) -> list[int]:
        return list(stretch.run.blocks)

    def _shape(self) -> _Shape:
        raise NotImplementedError

    def _move(self, batch: _Batch, slot: Slot, progress: _Progress) -> Report:
        raise NotImplementedError

    def _moved_blocks(self, batch: _Batch, report: Report) -> list[int]:
        raise NotImplementedError


class Loader(_Mover):
    def _shape(self) -> _Shape:
        # One slot is left for a job that comes later. A GPU's bus takes 0.6 ms for 32 MiB, and
        # smaller batches would leave it waiting for Python.
        return _Shape(64, 5, 4, 16 << 20) if self._device.is_host else _Shape(64, 8, 7, 32 << 20)

    def _is_dropped(self, job: Job, waiting_since: float) -> bool:
        # In a burst, computing would have to queue too. Only a slow node makes waiting a loss.
        return self._has_overrun and super()._is_dropped(job, waiting_since)

    def _batches(self, job: Job) -> Iterator[_Batch]:
        # The node counts saved tokens, so only one group and one of its replicas may show them.
        longest = max(
            self._own_runs(job),
            key=lambda own: len(own[1].blocks) * own[0].part.tokens_per_block,
            default=(None, None),
        )[0]
        for batch in super()._batches(job):
            if (holding := batch.stretch.holding) is not longest or holding.replica[0]:
                batch.cache = batch.cache._as_replica()
            yield batch

    def _move(self, batch: _Batch, slot: Slot, progress: _Progress) -> Report:
        transfer = slot.start_load(batch.cache, batch.ids, batch.pages)
        try:
            report = transfer.wait(progress.seconds_left)
        except TimeoutError:
            self._connection.warn("a load took longer than computing its blocks would")
            report, progress.has_timed_out = transfer.cancel(), True
        return slot.end_load(batch.cache, report, batch.pages, batch.block_ids)

    def _moved_blocks(self, batch: _Batch, report: Report) -> list[int]:
        return batch.block_ids[: report.prefix // batch.pages.pieces]


class Saver(_Mover):
    # The last try left a block that the node may yet take.
    _is_owing = False
    # The last handoff's save was given up.
    _is_failing = False

    def _shape(self) -> _Shape:
        # A job's blocks follow those of the job before it, and are of no use without them.
        return _Shape(1, 4, 4, 16 << 20)

    def _run(self, job: Job, is_allowed: Callable[[], bool], mark: Any, queued: float) -> Moved:
        if not job.is_handoff:
            return super()._run(job, is_allowed, mark, queued)
        started = time.monotonic()
        # Saves hold the engine's blocks, so a node that takes none must not make them pile up.
        if self._is_failing and started - queued > job.seconds:
            self._tally.add(unsaved_blocks=sum(len(run.blocks) for _, run in self._own_runs(job)))
            return Moved(set())
        endless = dataclasses.replace(job, seconds=math.inf)
        while True:
            self._is_owing = False
            moved = super()._run(endless, is_allowed, mark, queued)
            if not self._is_owing or self._is_failing or time.monotonic() - started > job.seconds:
                self._is_failing = self._is_owing
                return moved
            time.sleep(_RETRY_SECONDS)

    def _batches(self, job: Job) -> Iterator[_Batch]:
        # vLLM looks for NaNs only if it is asked to.
        own = self._own_runs(job)
        if any(self._has_nans(holding, list(run.blocks.values())) for holding, run in own):
            self._connection.warn("the model computed NaNs, which are not saved")
            self._tally.add(unsaved_blocks=sum(len(run.blocks) for _, run in own))
            return iter(())
        return super()._batches(job)

    def _has_nans(self, holding: Holding, block_ids: list[int]) -> bool:
        layer, most = holding.last_plain, self._capacity(holding.pages)
        return layer is not None and any(
            layer[block_ids[first : first + most]].isnan().any()
            for first in range(0, len(block_ids), most)
        )

    def _select(self, stretch: _Stretch) -> list[int]:
        # Ranks with the same bytes take turns.
        turn, replicas = stretch.holding.replica
        own = [at for at in stretch.run.blocks if at % replicas == turn]
        heads, outcomes = stretch.holding.part.heads, []
        for ids in in_calls(stretch.ids(own)):
            report = stretch.chain.cache.lookup(ids)
            self._connection.warn(report.error)
            outcomes += report.outcomes
        if not set(outcomes) <= {"ok", "absent"}:
            self._is_owing = True
        found = dict(zip(own, by_block(outcomes, heads), strict=True))
        self._tally.add(unsaved_blocks=sum("failed" in each for each in found.values()))
        return [at for at, each in found.items() if "absent" in each and "failed" not in each]

    def _move(self, batch: _Batch, slot: Slot, progress: _Progress) -> Report:
        return slot.start_store(batch.cache, batch.ids, batch.pages, batch.block_ids).wait()

    def _moved_blocks(self, batch: _Batch, report: Report) -> list[int]:
        if not report:
            self._is_owing = True
        # A block that another engine is storing is as good as stored.
        outcomes = by_block(report.outcomes, batch.stretch.holding.part.heads)
        pairs = zip(batch.block_ids, outcomes, strict=True)
        stored = [block_id for block_id, each in pairs if each <= {"ok", "exists", "busy"}]
        self._tally.add(saved_blocks=len(stored), unsaved_blocks=len(outcomes) - len(stored))
        return stored
