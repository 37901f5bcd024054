"""A worker's threads that move chunks between the engine and the LMCache server."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from ...vllm._messages import Job
from ...vllm._metrics import Tally
from ...vllm._mover import Loader, Moved, Saver
from ...vllm._parts import Holding
from ...vllm._settings import logger
from ._insides import Copies, Prompt
from ._search import SessionScope


class _ChunkMover:
    """Runs jobs one after another. LMCache moves all of a job, or counts as moving none."""

    def __init__(self, holding: Holding, copies: Copies, tally: Tally) -> None:
        self._holding, self._copies, self._tally = holding, copies, tally
        self._thread = ThreadPoolExecutor(1, "kvdock-mover", self._enter_thread)

    def _enter_thread(self) -> None:
        if (device := self._holding.pages.device).type != "cpu":
            torch.accelerator.set_device_index(device)

    def submit(self, job: Job, is_allowed: Callable[[], bool]) -> Future[Moved]:
        deadline = time.monotonic() + job.seconds
        return self._thread.submit(self._run, job, is_allowed, self._copies.mark(), deadline)

    def shutdown(self) -> None:
        self._thread.shutdown()

    def _run(self, job: Job, is_allowed: Callable[[], bool], mark: Any, deadline: float) -> Moved:
        try:
            [run], started = job.runs, time.monotonic()
            # With no client of the node, the scheduler gives every name.
            assert isinstance(job.scope, SessionScope) and run.start == 0
            first = min(run.blocks)
            block_ids = [run.blocks[at] for at in range(first, len(run.names))]
            prompt = job.scope.prompt(job.cache_salt, run.names, self._copies.tokens_per_block)
            with torch.inference_mode():
                if is_allowed() and self._copy(prompt, first, block_ids, mark, deadline):
                    size = len(block_ids) * self._holding.part.block_bytes
                    return Moved(set(block_ids), size, time.monotonic() - started)
        except Exception:
            logger.exception("LMCache failed to move blocks, which are computed instead")
        return Moved(set())

    def _copy(
        self, prompt: Prompt, first: int, block_ids: list[int], mark: Any, deadline: float
    ) -> bool:
        raise NotImplementedError


class ChunkLoader(_ChunkMover, Loader):
    def _copy(
        self, prompt: Prompt, first: int, block_ids: list[int], mark: Any, deadline: float
    ) -> bool:
        return self._copies.load(prompt, first, block_ids, mark)


class ChunkSaver(_ChunkMover, Saver):
    def _copy(
        self, prompt: Prompt, first: int, block_ids: list[int], mark: Any, deadline: float
    ) -> bool:
        is_saved = (
            time.monotonic() < deadline
            and self._are_numbers(block_ids)
            and self._copies.store(prompt, first, block_ids, mark)
        )
        self._tally.add(**{"saved_blocks" if is_saved else "unsaved_blocks": len(block_ids)})
        return is_saved

    def _are_numbers(self, block_ids: list[int]) -> bool:
        """vLLM looks for NaNs only if it is asked to."""
        layer, step = self._holding.last_plain, self._copies.blocks_per_chunk
        chunks = (block_ids[first : first + step] for first in range(0, len(block_ids), step))
        if layer is not None and any(layer[chunk].isnan().any() for chunk in chunks):
            logger.warning("the model computed NaNs, which are not saved")
            return False
        return True
