"""A worker's half. Its blocks go to and from the LMCache server."""

import weakref
from typing import Any

from ...vllm._adapters import LoadedAdapters
from ...vllm._insides.engine import Engine
from ...vllm._insides.worker import Runner, layers_of
from ...vllm._messages import Part
from ...vllm._parts import Holding
from ...vllm._settings import Settings
from ...vllm._support import cannot_cache
from ...vllm._watch import watch_of
from ...vllm._worker import Worker
from ._insides import INSTEAD, Copies, Target
from ._mover import ChunkLoader, ChunkSaver

_WORKERS = weakref.WeakValueDictionary[Settings, "ChunkWorker"]()


def connect(engine: Engine, settings: Settings, target: Target) -> None:
    """From the scheduler, once it knows every worker's part: registers each with the server."""
    engine.on_workers(_connect, settings, target)


def _connect(_: Any, settings: Settings, target: Target) -> None:
    _WORKERS[settings].connect(target)


class ChunkWorker(Worker):
    _copies: Copies | None = None

    def start(
        self, worker: Any, block_sizes: dict[int, int], lookahead: int, can_keep_a_prefix: bool
    ) -> list[Part]:
        self._can_keep_a_prefix = can_keep_a_prefix
        self._watch, self._adapters = watch_of(worker), LoadedAdapters(Runner(worker))
        [(group, size)] = block_sizes.items()
        layers = layers_of(self._config, self._kv_cache_config, self._tensors, [group])[group]
        # LMCache reads one layer's shape for all, and takes its first axis for the block's id.
        shapes = {(one.shape, one.stride(), one.dtype) for one in layers.tensors}
        if len(shapes) > 1 or len(layers.tensors[0]) != layers.blocks:
            raise cannot_cache(
                "layers of several shapes, or split blocks, through LMCache", INSTEAD
            )
        self._layers, self._holding = layers, Holding.of(group, size, lookahead, layers)
        self._groups = {group: self._holding}
        _WORKERS[self._settings] = self
        return [self._holding.part]

    def connect(self, target: Target) -> None:
        layers, (turn, replicas) = self._layers, self._layers.replica
        rank = (layers.stage.first * layers.heads.total + layers.heads.first) * replicas + turn
        self._copies = Copies(target, rank, self._config, layers.tensors)
        self._loader = ChunkLoader(self._holding, self._copies, self._tally)
        self._saver = ChunkSaver(self._holding, self._copies, self._tally)
        self._movers = [self._loader, self._saver]

    def shutdown(self) -> None:
        super().shutdown()
        if copies := self._copies:
            self._copies = None
            copies.close()
