"""A worker's half. Its blocks go to and from the LMCache server."""

import weakref
from typing import Any

from ...vllm._insides.engine import Engine
from ...vllm._insides.worker import Layers
from ...vllm._settings import Settings
from ...vllm._support import cannot_cache
from ...vllm._worker import Worker
from ._insides import INSTEAD, Copies, Target, check_release
from ._mover import ChunkLoader, ChunkSaver

_WORKERS = weakref.WeakValueDictionary[Settings, "ChunkWorker"]()


def connect(engine: Engine, settings: Settings, target: Target) -> None:
    """From the scheduler, once it knows every worker's part: registers each with the server."""
    engine.on_workers(_connect, settings, target)


def _connect(_: Any, settings: Settings, target: Target) -> None:
    _WORKERS[settings].connect(target)


class ChunkWorker(Worker):
    _copies: Copies | None = None

    def _start_movers(self, layers: dict[int, Layers]) -> None:
        """They wait for `connect`."""
        check_release()
        # LMCache takes a chunk whole, and these leave holes in one.
        if not self._can_keep_a_prefix:
            raise cannot_cache("sliding windows or recurrent state through LMCache", INSTEAD)
        [self._layers], [self._holding] = layers.values(), self._groups.values()
        tensors = self._layers.tensors
        # LMCache reads one layer's shape for all, and takes its first axis for the block's id.
        shapes = {(one.shape, one.stride(), one.dtype) for one in tensors}
        if len(shapes) > 1 or len(tensors[0]) != self._layers.blocks:
            raise cannot_cache(
                "layers of several shapes, or split blocks, through LMCache", INSTEAD
            )
        _WORKERS[self._settings] = self

    def connect(self, target: Target) -> None:
        layers = self._layers
        (first, held, runs), (turn, replicas) = layers.heads.share, layers.heads.replica
        rank = (layers.stage.first * runs + first) // held * replicas + turn
        self._copies = Copies(target, rank, self._config, layers.tensors)
        self._loader = ChunkLoader(self._holding, self._copies, self._tally)
        self._saver = ChunkSaver(self._holding, self._copies, self._tally)
        self._movers = [self._loader, self._saver]

    def shutdown(self) -> None:
        super().shutdown()
        if copies := self._copies:
            self._copies = None
            copies.close()
