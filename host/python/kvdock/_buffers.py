"""Reaches the memory of objects that `memoryview` does not take. Nothing is copied."""

import sys
from typing import Any

_GAPS = "has gaps or is not in C order; make it contiguous, or give a list of its contiguous pieces"


def as_bytes(value: Any) -> Any:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(value, torch.Tensor):
        if value.device.type != "cpu":
            raise ValueError(f"a tensor is on {value.device}; copy it through pinned host memory")
        if not value.is_contiguous():
            raise ValueError(f"a tensor {_GAPS}")
        flat = value.detach().as_strided((value.numel(),), (1,))
        return flat.view(torch.uint8).numpy()
    if numpy and isinstance(value, numpy.ndarray):
        # Such as bfloat16 and float8, which the buffer protocol has no format for.
        if not value.flags.c_contiguous:
            raise ValueError(f"an array {_GAPS}")
        return value.reshape(-1).view(numpy.uint8)
    kind = type(value).__name__
    raise TypeError(f"a block is a buffer, an array, a tensor or a list of those, not {kind}")
