"""A worker's threads that move blocks between the engine and the node."""

import dataclasses
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from .. import BlockId, Namespace, Report, Transfer
from ._chain import Chain, by_block, in_calls
from ._messages import Job, Run
from ._metrics import Tally
from ._pages import Pages
from ._parts import Holding
from ._settings import Connection, logger
from ._staging import Staging

_RETRY_SECONDS = 0.02


@dataclass
class Moved:
    """The engine's ids of the blocks that a job has moved, their bytes, and the time taken."""

    block_ids: set[int]
    size: int = 0
    seconds: float = 0


@dataclass
class _Batch:
    cache: Namespace
    holding: Holding
    # One for each piece of each block.
    ids: list[BlockId]
    block_ids: list[int]

    @property
    def pages(self) -> Pages:
        return self.holding.pages


class _Mover:
    """Runs jobs one after another, each with several transfers under way."""

    def __init__(self, groups: dict[int, Holding], connection: Connection, tally: Tally) -> None:
        self._groups, self._connection, self._tally = groups, connection, tally
        self._has_overrun = False
        self._staging = Staging([holding.pages for holding in groups.values()])
        self._thread = ThreadPoolExecutor(1, "kvdock-mover", self._staging.enter_thread)

    def submit(self, job: Job, is_allowed: Callable[[], bool]) -> Future[Moved]:
        """The job starts once the device has done all that the engine has queued so far."""
        return self._thread.submit(
            self._run, job, is_allowed, self._staging.mark(), time.monotonic()
        )

    def shutdown(self) -> None:
        self._thread.shutdown()

    def _run(self, job: Job, is_allowed: Callable[[], bool], mark: Any, queued: float) -> Moved:
        moved, under_way = Moved(set()), deque[tuple[_Batch, int, Transfer]]()
        try:
            is_stale = time.monotonic() - queued > job.seconds
            self._staging.reclaim()
            mark.synchronize()
            started = time.monotonic()
            with torch.inference_mode(), self._staging.side_stream():
                if not (is_stale and self._drops_stale_jobs()) and is_allowed():
                    self._move(job, started + job.seconds, moved, under_way)
                    moved.seconds = time.monotonic() - started
                    self._has_overrun = moved.seconds >= job.seconds
        except Exception:
            logger.exception("kvdock failed to move blocks, which are computed instead")
        finally:
            for _, _, transfer in under_way:
                transfer.cancel()
        return moved

    def _move(
        self,
        job: Job,
        deadline: float,
        moved: Moved,
        under_way: deque[tuple[_Batch, int, Transfer]],
    ) -> None:
        for number, batch in enumerate(self._batches(job)):
            if len(under_way) == Staging.SLOTS and not self._end(under_way, deadline, moved):
                return
            if time.monotonic() > deadline:
                break
            slot = number % Staging.SLOTS
            under_way.append((batch, slot, self._start(batch, slot)))
        while under_way and self._end(under_way, deadline, moved):
            pass

    def _end(
        self, under_way: deque[tuple[_Batch, int, Transfer]], deadline: float, moved: Moved
    ) -> bool:
        """Ends the oldest transfer, and tells whether to go on."""
        batch, slot, transfer = under_way.popleft()
        report = self._await(transfer, deadline)
        self._connection.warn(report.error)
        if report:
            self._connection.tell_link()
        block_ids = self._accept(batch, slot, report)
        moved.block_ids.update(block_ids)
        moved.size += len(block_ids) * batch.pages.block_bytes
        return len(block_ids) == len(batch.block_ids)

    def _batches(self, job: Job) -> Iterator[_Batch]:
        for run in job.runs:
            if holding := self._groups.get(run.group):
                heads = holding.part.heads
                if not (cache := self._connection.namespace(holding.part.identity(job.scope))):
                    return
                chain = Chain(cache.with_cache_salt(job.cache_salt), heads.total).extended(
                    run.names
                )
                positions = self._select(holding, chain, list(run.blocks))
                capacity = self._staging.capacity(holding.pages)
                for first in range(0, len(positions), capacity):
                    some = positions[first : first + capacity]
                    ids, block_ids = chain.held(some, heads), [run.blocks[at] for at in some]
                    yield _Batch(cache, holding, ids, block_ids)

    def _own_runs(self, job: Job) -> list[tuple[Holding, Run]]:
        return [(self._groups[run.group], run) for run in job.runs if run.group in self._groups]

    def _drops_stale_jobs(self) -> bool:
        return True

    def _select(self, holding: Holding, chain: Chain, positions: list[int]) -> list[int]:
        return positions

    def _await(self, transfer: Transfer, deadline: float) -> Report:
        return transfer.wait()

    def _start(self, batch: _Batch, slot: int) -> Transfer:
        raise NotImplementedError

    def _accept(self, batch: _Batch, slot: int, report: Report) -> list[int]:
        raise NotImplementedError


class Loader(_Mover):
    def _drops_stale_jobs(self) -> bool:
        # In a burst, computing would have to queue too. Only a slow node makes waiting a loss.
        return self._has_overrun

    def _batches(self, job: Job) -> Iterator[_Batch]:
        # The node counts saved tokens, so only one group and one of its replicas may show them.
        longest = max(
            self._own_runs(job),
            key=lambda own: len(own[1].blocks) * own[0].part.tokens_per_block,
            default=(None, None),
        )[0]
        for batch in super()._batches(job):
            if batch.holding is not longest or batch.holding.replica[0]:
                batch.cache = batch.cache._as_replica()
            yield batch

    def _start(self, batch: _Batch, slot: int) -> Transfer:
        buffers = self._staging.buffers(batch.pages, slot, len(batch.block_ids))
        return batch.cache.start_load(batch.ids, buffers)

    def _await(self, transfer: Transfer, deadline: float) -> Report:
        try:
            return transfer.wait(None if deadline == math.inf else deadline - time.monotonic())
        except TimeoutError:
            self._connection.warn("a load took longer than computing its blocks would")
            return transfer.cancel()

    def _accept(self, batch: _Batch, slot: int, report: Report) -> list[int]:
        # Only verified bytes reach the engine's tensors.
        block_ids = batch.block_ids[: report.prefix // batch.pages.pieces]
        if block_ids:
            self._staging.copy_in(batch.pages, block_ids, slot)
        return block_ids


class Saver(_Mover):
    # The last try left a block that the node may yet take.
    _is_owing = False
    # The last handoff's save was given up.
    _is_failing = False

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
        layer, most = holding.last_plain, self._staging.capacity(holding.pages)
        return layer is not None and any(
            layer[block_ids[first : first + most]].isnan().any()
            for first in range(0, len(block_ids), most)
        )

    def _select(self, holding: Holding, chain: Chain, positions: list[int]) -> list[int]:
        # Ranks with the same bytes take turns.
        turn, replicas = holding.replica
        own = [at for at in positions if at % replicas == turn]
        heads, outcomes = holding.part.heads, []
        for ids in in_calls(chain.held(own, heads)):
            report = chain.cache.lookup(ids)
            self._connection.warn(report.error)
            outcomes += report.outcomes
        self._is_owing |= not set(outcomes) <= {"ok", "absent"}
        found = dict(zip(own, by_block(outcomes, heads), strict=True))
        self._tally.add(unsaved_blocks=sum("failed" in each for each in found.values()))
        return [at for at, each in found.items() if "absent" in each and "failed" not in each]

    def _start(self, batch: _Batch, slot: int) -> Transfer:
        self._staging.copy_out(batch.pages, batch.block_ids, slot)
        buffers = self._staging.buffers(batch.pages, slot, len(batch.block_ids))
        return batch.cache.start_store(batch.ids, buffers)

    def _accept(self, batch: _Batch, slot: int, report: Report) -> list[int]:
        self._is_owing |= not report
        # A block that another engine is storing is as good as stored.
        outcomes = by_block(report.outcomes, batch.holding.part.heads)
        pairs = zip(batch.block_ids, outcomes, strict=True)
        stored = [block_id for block_id, each in pairs if each <= {"ok", "exists", "busy"}]
        self._tally.add(saved_blocks=len(stored), unsaved_blocks=len(outcomes) - len(stored))
        return stored
