"""Tells whether tensors have changed, on the device that holds them."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .. import content_id

_SAMPLES = 128
_ROW_BYTES = 32 << 10


def tensors_of(module: Any) -> Iterator[Any]:
    """A module's own parameters, and its buffers that a checkpoint could set."""
    yield from (tensor for tensor in module._parameters.values() if tensor is not None)
    for name, tensor in module._buffers.items():
        is_state = tensor is not None and name not in module._non_persistent_buffers_set
        if is_state and tensor.is_floating_point():
            yield tensor


def memory_of(tensor: Any) -> Iterator[Any]:
    """The bytes from a tensor's first element to its last. A quantised one may wrap several."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from memory_of(getattr(tensor, name))
    elif tensor.numel() and not tensor.is_meta:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        length = (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize
        empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        start = tensor.storage_offset() * tensor.itemsize
        yield empty.set_(tensor.untyped_storage(), start, (length,))


def sample(memory: Any) -> Any:
    """A view of bytes from all over `memory`. An odd step meets each byte of an element in turn."""
    return memory[:: len(memory) // _SAMPLES | 1]


def fingerprint(memories: Iterable[Any]) -> str:
    """Reads every byte twice. It tells apart what differs by accident, and is no secure hash."""
    sums = [checksum(memory) for memory in memories]
    return content_id([int(one) for one in sums])


def checksum(memory: Any) -> Any:
    """A number that stays on the device, so that making it does not wait for the device."""
    if memory.storage_offset() % 8:
        memory = memory.clone()
    whole = len(memory) // _ROW_BYTES * _ROW_BYTES
    rows = memory[:whole].view(torch.int64).view(-1, _ROW_BYTES // 8)
    rest = torch.nn.functional.pad(memory[whole:], (0, 8 - len(memory) % 8)).view(torch.int64)
    # Words that trade places change the sum of a row or of a column.
    sums = torch.cat([rows.sum(1), rows.sum(0), rest])
    places = torch.arange(1, 2 * len(sums), 2, device=memory.device)
    mixed = (sums ^ (sums >> 32)) * 0x2545F4914F6CDD1D
    return ((mixed ^ (mixed >> 29)) * places).sum()
