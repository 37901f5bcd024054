"""Notices when a worker's weights are replaced. vLLM does not tell a connector."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch

from ._support import UnsupportedError

_SAMPLES_PER_TENSOR = 2048


def find_model_runner() -> Any:
    """The runner that is calling the connector, which is given no reference to it."""
    frame = inspect.currentframe()
    while frame:
        if hasattr(owner := frame.f_locals.get("self"), "get_model"):
            return owner
        frame = frame.f_back
    raise UnsupportedError("for a model runner whose weights it cannot watch; use vLLM's own")


class WeightWatch:
    """Every update that vLLM makes calls one of two methods. A sample catches other writes."""

    def __init__(self, runner: Any) -> None:
        model = runner.get_model()
        kinds: dict[str, list[tuple[Any, str]]] = {}
        for path, module in model.named_modules():
            for name, _ in module.named_parameters(recurse=False):
                kinds.setdefault(re.sub(r"\d+", "", f"{path}.{name}"), []).append((module, name))
        # Each kind of tensor in its first and last layer keeps the check to a few kernels.
        self._watched = [same[end] for same in kinds.values() for end in (0, -1)[: len(same)]]
        self._notice_calls(model, "load_weights")
        # The runner calls this whenever its base weights have been replaced.
        self._notice_calls(runner, "reset_lora_state")
        self.accept()

    def _notice_calls(self, owner: Any, name: str) -> None:
        method = getattr(owner, name)

        @functools.wraps(method)
        def call_and_notice(*arguments: Any, **keywords: Any) -> Any:
            self.has_changed = True
            return method(*arguments, **keywords)

        setattr(owner, name, call_and_notice)

    def accept(self) -> None:
        """Takes the present weights as the right ones."""
        self._accepted = self._sample()
        self.has_changed = False

    def start_check(self) -> Callable[[], bool]:
        """Samples now. The result tells whether all is well, once the device has got this far."""
        accepted, sample = self._accepted, self._sample()

        def is_unchanged() -> bool:
            if not torch.equal(accepted, sample):
                self.has_changed = True
            return not self.has_changed

        return is_unchanged

    def _sample(self) -> Any:
        samples = []
        for module, name in self._watched:
            tensor = getattr(module, name, None)
            # Kernels keep some weights transposed, and others out of sight altogether.
            if isinstance(tensor, torch.Tensor) and type(tensor.data) is torch.Tensor:
                dense = tensor.data.permute(sorted(range(tensor.dim()), key=tensor.stride)[::-1])
                if dense.numel() and dense.is_contiguous():
                    flat = dense.view(-1).view(torch.uint8)
                    # An odd step meets every byte of an element in turn.
                    samples.append(flat[:: flat.numel() // _SAMPLES_PER_TENSOR | 1])
        return torch.cat([sample.to(samples[0].device, non_blocking=True) for sample in samples])
