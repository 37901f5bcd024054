"""Notices when a worker's weights are written to. vLLM does not tell a connector."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .. import content_id
from .._model.fingerprint import fingerprint, memory_of, sample, tensors_of
from ._insides.worker import Runner


@dataclass
class _Experts:
    """One layer's experts on this worker, which EPLB replaces as it moves them between workers."""

    memories: list[Any]
    placement: Any
    seen: tuple[list[int], str] = ([], "")
    # Their fingerprint when they were last written to, and not merely moved.
    name: str = ""

    def read(self, is_written: bool = False) -> None:
        placement, content = self.placement.tolist(), fingerprint(self.memories)
        if is_written or (placement == self.seen[0] and content != self.seen[1]):
            self.name = content
        self.seen = (placement, content)


class WeightWatch:
    """An audit reads every byte, and is rare. Before each transfer, every tensor is sampled."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._experts = [_Experts([], None) for _ in runner.moving_experts()]
        self._moved: set[int] = set()
        self.has_changed = True
        runner.on_load_weights(self._note_load)

    def _note_load(self) -> None:
        # The samples are views, which would keep replaced weights in memory.
        self.has_changed, self._samples = True, _Samples([], [])

    def audit(self) -> str:
        """The fingerprint of the weights as they are now, which later checks compare with."""
        modules = (module for model in self._runner.models() for module in model.modules())
        self._modules = [module for module in modules if next(tensors_of(module), None) is not None]
        self._addresses = self._read_addresses()
        experts = zip(self._experts, self._runner.moving_experts(), strict=True)
        for layer, (tensors, placement) in experts:
            layer.memories = [memory for tensor in tensors for memory in memory_of(tensor)]
            layer.placement = placement
        moving = {memory.data_ptr() for layer in self._experts for memory in layer.memories}
        # Tied weights, and those that a draft borrows, appear more than once.
        fixed = {
            (memory.data_ptr(), len(memory)): memory
            for module in self._modules
            for tensor in tensors_of(module)
            for memory in memory_of(tensor)
            if memory.data_ptr() not in moving
        }
        hidden = (memory for one in self._runner.hidden_weights() for memory in memory_of(one))
        with torch.inference_mode():
            name = fingerprint(itertools.chain(fixed.values(), hidden))
        for layer in self._experts:
            layer.read(self.has_changed)
        self._samples = _Samples(list(fixed.values()), self._experts)
        self._moved.clear()
        self.has_changed = False
        return content_id([name, *(layer.name for layer in self._experts)])

    def start_check(self) -> Callable[[], bool]:
        """Samples now. The result tells whether all is well, once the device has got this far."""
        if self.has_changed or self._read_addresses() != self._addresses:
            self.has_changed = True
            return lambda: False
        while self._moved:
            number = self._moved.pop()
            self._experts[number].read()
            self._samples.accept(number)
        compare = self._samples.take()

        @functools.cache
        def is_unchanged() -> bool:
            changed, moved = compare()
            self._moved |= moved
            self.has_changed |= changed
            return not changed

        return is_unchanged

    def _read_addresses(self) -> list[int]:
        return [tensor.data_ptr() for module in self._modules for tensor in tensors_of(module)]


class _Samples:
    """Views of a few bytes of every tensor. One call for each device copies them all."""

    def __init__(self, fixed: list[Any], experts: list[_Experts]) -> None:
        # Each with the number of its layer of experts, and whether it is that layer's placement.
        views: list[tuple[Any, int | None, bool]] = [(sample(one), None, False) for one in fixed]
        for number, layer in enumerate(experts):
            views += [(sample(memory), number, False) for memory in layer.memories]
            views += [(memory, number, True) for memory in memory_of(layer.placement)]
        devices = dict.fromkeys(view.device for view, _, _ in views)
        self._views = [[each for each in views if each[0].device == one] for one in devices]
        self._accepted = self._copy()

    def take(self) -> Callable[[], tuple[bool, set[int]]]:
        """The result tells whether any weight has changed, and which layers' experts have moved."""
        return functools.partial(self._compare, self._accepted, self._copy())

    def accept(self, layer: int) -> None:
        pieces = zip(self._views, self._accepted, strict=True)
        self._accepted = [
            torch.cat(
                [
                    view if number == layer else old
                    for (view, number, _), old in zip(views, _cut(views, accepted), strict=True)
                ]
            )
            for views, accepted in pieces
        ]

    def _copy(self) -> list[Any]:
        return [torch.cat([view for view, _, _ in views]) for views in self._views]

    def _compare(self, accepted: list[Any], taken: list[Any]) -> tuple[bool, set[int]]:
        written, moved = set[int | None](), set[int | None]()
        for views, old, new in zip(self._views, accepted, taken, strict=True):
            if not torch.equal(old, new):
                differences = _cut(views, (old != new).cpu())
                for (_, number, is_placement), difference in zip(views, differences, strict=True):
                    if difference.any():
                        (moved if is_placement else written).add(number)
        return bool(written - moved), {number for number in moved if number is not None}


def _cut(views: list[tuple[Any, int | None, bool]], joined: Any) -> Any:
    return joined.split([len(view) for view, _, _ in views])


_WATCH = "_kvdock_weight_watch"


def watch_of(worker: Any) -> WeightWatch:
    """Connectors in one worker share it."""
    if _WATCH not in vars(worker):
        setattr(worker, _WATCH, WeightWatch(Runner(worker)))
    return vars(worker)[_WATCH]  # type: ignore[no-any-return]
