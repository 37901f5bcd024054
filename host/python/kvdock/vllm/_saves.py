"""Keeps the engine from reusing a block while a worker may still be reading it for a save."""

import itertools
from collections import Counter
from typing import Any

from vllm.v1.core.kv_cache_utils import get_block_hash

from ._messages import Job


class Saves:
    """A save references its blocks as a request does, so it outlives a preemption or an abort."""

    def __init__(self) -> None:
        self.block_pool: Any = None
        self.workers = 0
        self._numbers = itertools.count()
        self._unsent: list[Job] = []
        self._blocks: dict[str, list[Any]] = {}
        self._reports: Counter[str] = Counter()

    def new_name(self) -> str:
        return str(next(self._numbers))

    def add(self, job: Job) -> None:
        ids = (block_id for run in job.runs for block_id in run.blocks.values())
        self._blocks[job.name] = [self.block_pool.blocks[block_id] for block_id in ids]
        self.block_pool.touch(self._blocks[job.name])
        self._unsent.append(job)

    def take_unsent(self) -> list[Job]:
        jobs, self._unsent = self._unsent, []
        return jobs

    def record(self, reports: Counter[str]) -> None:
        self._reports.update(reports)
        for name in reports:
            if self._reports[name] == self.workers:
                del self._reports[name]
                # The pool reuses first what it is given first, and a tail is worth least.
                self.block_pool.free_blocks(reversed(self._blocks.pop(name)))

    def still_holds(self, block_id: int, request: Any, tokens: int) -> bool:
        """Whether vLLM's own cache has this block as the request's, up to `tokens`."""
        label = self.block_pool.blocks[block_id].block_hash
        hashes = request.block_hashes[: tokens // self.block_pool.hash_block_size]
        return label is not None and get_block_hash(label) in hashes[-1:]

    def forget_unwritten(self, request: Any, computed_tokens: int) -> None:
        """vLLM caches a block as it schedules it, and can then preempt its request in that step.

        A later local hit on such a block would be saved, and spread to every engine.
        """
        unwritten = set(request.block_hashes[computed_tokens // self.block_pool.hash_block_size :])
        cached = (block for block in self.block_pool.blocks if block.block_hash is not None)
        ids = {block.block_id for block in cached if get_block_hash(block.block_hash) in unwritten}
        self.block_pool.evict_blocks(ids)

    def are_pending(self) -> bool:
        return bool(self._blocks)

    def will_free_blocks(self) -> bool:
        return any(block.ref_cnt == 1 for blocks in self._blocks.values() for block in blocks)
