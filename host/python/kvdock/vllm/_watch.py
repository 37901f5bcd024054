"""Notices when a worker's weights are written to. vLLM does not tell a connector."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .. import content_id
from .._model.fingerprint import checksum, fingerprint, memory_of, sample, tensors_of
from ._insides.worker import Runner

_Place = tuple[int, int]


class WeightWatch:
    """An audit reads every byte, and is rare. Before each transfer, every tensor is sampled."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        # What EPLB's moves have done to each checksum, which the weights' name leaves out.
        self._drift: dict[_Place, Any] = {}
        self._note_load()
        runner.on_load_weights(self._note_load)
        runner.around_expert_moves(self._excuse_move)

    def _note_load(self) -> None:
        # These are views, which would keep replaced weights in memory.
        self._memories: dict[_Place, Any] = {}
        self._samples, self.has_changed = _Samples([]), True

    def audit(self) -> str:
        """The fingerprint of the weights as they are now, which later checks compare with."""
        modules = self._runner.modules()
        self._modules = [module for module in modules if next(tensors_of(module), None) is not None]
        self._addresses = self._read_addresses()
        # Tied weights, and those that a draft borrows, appear more than once.
        self._memories = {
            (memory.data_ptr(), len(memory)): memory
            for module in self._modules
            for tensor in tensors_of(module)
            for memory in memory_of(tensor)
        }
        with torch.inference_mode():
            sums = [checksum(one) ^ self._drift.get(at, 0) for at, one in self._memories.items()]
            hidden = (memory for one in self._runner.hidden_weights() for memory in memory_of(one))
            name = content_id([[int(one) for one in sums], fingerprint(hidden)])
        self._samples, self.has_changed = _Samples(self._memories.values()), False
        return name

    @contextlib.contextmanager
    def _excuse_move(self, experts: Iterable[Any]) -> Iterator[None]:
        """Only what changes in here is excused, so a write just before or after still shows."""
        storages = {_storage(memory) for tensor in experts for memory in memory_of(tensor)}
        moving = {at: one for at, one in self._memories.items() if _storage(one) in storages}
        before = {at: checksum(memory) for at, memory in moving.items()}
        with self._samples.excusing():
            yield
        for at, memory in moving.items():
            self._drift[at] = before[at] ^ checksum(memory) ^ self._drift.get(at, 0)

    def start_check(self) -> Callable[[], bool]:
        """Samples now. The result tells whether all is well, once the device has got this far."""
        if self.has_changed or self._read_addresses() != self._addresses:
            self.has_changed = True
            return lambda: False
        are_equal = self._samples.take()

        @functools.cache
        def is_unchanged() -> bool:
            if not (is_so := are_equal()):
                self.has_changed = True
            return is_so

        return is_unchanged

    def _read_addresses(self) -> list[int]:
        return [tensor.data_ptr() for module in self._modules for tensor in tensors_of(module)]


def _storage(memory: Any) -> int:
    return int(memory.untyped_storage().data_ptr())


class _Samples:
    """Views of a few bytes of every tensor. One call for each device copies them all."""

    def __init__(self, memories: Iterable[Any]) -> None:
        self._views: dict[Any, list[Any]] = {}
        for memory in memories:
            self._views.setdefault(memory.device, []).append(sample(memory))
        self._accepted = self._copy()

    def take(self) -> Callable[[], bool]:
        accepted, taken = self._accepted, self._copy()
        return lambda: all(map(torch.equal, accepted, taken))

    @contextlib.contextmanager
    def excusing(self) -> Iterator[None]:
        before = self._copy()
        yield
        triples = zip(self._accepted, before, self._copy(), strict=True)
        self._accepted = [accepted ^ old ^ new for accepted, old, new in triples]

    def _copy(self) -> list[Any]:
        return [torch.cat(views) for views in self._views.values()]


_WATCH = "_kvdock_weight_watch"


def watch_of(worker: Any) -> WeightWatch:
    """Connectors in one worker share it."""
    if _WATCH not in vars(worker):
        setattr(worker, _WATCH, WeightWatch(Runner(worker)))
    return vars(worker)[_WATCH]  # type: ignore[no-any-return]
