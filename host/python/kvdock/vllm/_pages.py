"""Copies blocks between the engine's tensors and host memory, on any device."""

from dataclasses import dataclass
from typing import Any

import torch

# On a CPU, from this size on, a copy for each block beats one indexed copy, which goes element by
# element. On a GPU the indexed copy is one kernel for all of them.
_PLAIN_COPY_BYTES = 1 << 20


@dataclass
class _Stack:
    """Layers of one shape, evenly spaced in one allocation. One kernel copies them all."""

    first: Any
    count: int = 1
    spacing: int = 0

    def takes(self, layer: Any) -> bool:
        first, distance = self.first, layer.storage_offset() - self.first.storage_offset()
        return bool(
            layer.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
            and (layer.shape, layer.stride()) == (first.shape, first.stride())
            and (distance == self.count * self.spacing if self.count > 1 else distance > 0)
        )

    def view(self) -> Any:
        shape, strides = self.first.shape, self.first.stride()
        view = self.first.as_strided(
            (*shape[:2], self.count, *shape[2:]), (*strides[:2], self.spacing, *strides[2:])
        )
        sizes = (view.shape[-1], view.storage_offset(), *view.stride()[:-1])
        # Kernels copy wide elements much faster than bytes.
        return view.view(torch.int64) if all(size % 8 == 0 for size in sizes) else view


class Pages:
    """One cache group's tensors, whose blocks are cut by head into `pieces`.

    A piece is its heads of each layer's page, in the order of memory.
    """

    def __init__(self, layers: list[Any], blocks: int, pieces: int = 1) -> None:
        stacks: list[_Stack] = []
        # What decides the bytes of a piece; how many blocks and pieces there are does not.
        self.layout: list[Any] = []
        for tensor in layers:
            # A kernel may cut each of the scheduler's blocks into several of its own.
            layer = tensor.view(torch.uint8).unflatten(0, (blocks, -1))
            layer = layer.unflatten(2, (pieces, -1)).movedim(2, 1)
            inner = range(2, layer.dim() - 1)
            order = sorted(inner, key=lambda dim: (layer.shape[dim] > 1, -layer.stride(dim)))
            axes = [[dim, layer.shape[dim]] for dim in order if layer.shape[dim] > 1]
            self.layout.append([str(tensor.dtype), axes, layer.shape[-1]])
            layer = layer.permute(0, 1, *order, layer.dim() - 1)
            if stacks and stacks[-1].takes(layer):
                stack = stacks[-1]
                stack.spacing = (
                    layer.storage_offset() - stack.first.storage_offset()
                ) // stack.count
                stack.count += 1
            else:
                stacks.append(_Stack(layer))
        self._views = [stack.view() for stack in stacks]
        self.device, self.pieces = layers[0].device, pieces
        self.block_bytes: int = sum(view[0].nbytes for view in self._views)
        self.piece_bytes = self.block_bytes // pieces
        # Each piece in a staging buffer starts on a boundary that wide elements can use.
        self.row_bytes = -(-self.piece_bytes // 8) * 8 * pieces
        self._views.sort(key=lambda view: -view.itemsize)

    def cut(self, rows: Any) -> list[Any]:
        """A staging buffer with a row for each block, as `gather` and `scatter` take it."""
        sizes = [view[0, 0].nbytes for view in self._views]
        pieces = rows.unflatten(1, (self.pieces, -1))[..., : self.piece_bytes]
        pairs = zip(self._views, pieces.split(sizes, dim=2), strict=True)
        return [own.view(view.dtype).unflatten(2, view.shape[2:]) for view, own in pairs]

    def gather(self, block_ids: list[int], staged: list[Any]) -> None:
        index = self._index(block_ids)
        for view, columns in zip(self._views, staged, strict=True):
            torch.index_select(view, 0, index, out=columns)

    def scatter(self, block_ids: list[int], staged: list[Any]) -> None:
        index = self._index(block_ids)
        for view, columns in zip(self._views, staged, strict=True):
            if not view.is_cpu or columns[0].nbytes < _PLAIN_COPY_BYTES:
                view.index_copy_(0, index, columns)
            else:
                for block_id, block in zip(block_ids, columns, strict=True):
                    view[block_id].copy_(block)

    def clear(self, block_id: int) -> None:
        for view in self._views:
            view[block_id].zero_()

    def _index(self, block_ids: list[int]) -> Any:
        # Made on the device, it would wait for the stream.
        return torch.tensor(block_ids, device="cpu").to(self.device, non_blocking=True)
