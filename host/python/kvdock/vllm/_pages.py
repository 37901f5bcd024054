"""Copies blocks between the engine's tensors and host memory, on any device."""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch

# From this size on, a copy for each block beats one indexed copy, which goes element by element.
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
            (shape[0], self.count, *shape[1:]), (strides[0], self.spacing, *strides[1:])
        )
        sizes = (view.shape[-1], view.storage_offset(), *view.stride()[:-1])
        # Kernels copy wide elements much faster than bytes.
        return view.view(torch.int64) if all(size % 8 == 0 for size in sizes) else view


class Pages:
    """One cache group's tensors. A block is its page of each layer, in the order of memory."""

    def __init__(self, layers: list[Any], blocks: int) -> None:
        stacks: list[_Stack] = []
        # What decides the bytes of a block; how many blocks there are does not.
        self.layout: list[Any] = []
        for tensor in layers:
            # A kernel may cut each of the scheduler's blocks into several of its own.
            layer = tensor.view(torch.uint8).unflatten(0, (blocks, -1))
            inner = range(1, layer.dim() - 1)
            order = sorted(inner, key=lambda dim: (layer.shape[dim] > 1, -layer.stride(dim)))
            layer = layer.permute(0, *order, layer.dim() - 1)
            self.layout.append([str(tensor.dtype), order, list(layer.shape[1:])])
            if stacks and stacks[-1].takes(layer):
                stack = stacks[-1]
                stack.spacing = (
                    layer.storage_offset() - stack.first.storage_offset()
                ) // stack.count
                stack.count += 1
            else:
                stacks.append(_Stack(layer))
        self._views = [stack.view() for stack in stacks]
        self.device = layers[0].device
        self.block_bytes: int = sum(view[0].nbytes for view in self._views)
        # Each row of a staging buffer starts on a boundary that wide elements can use.
        self.row_bytes = -(-self.block_bytes // 8) * 8
        self._views.sort(key=lambda view: -view.itemsize)

    def gather(self, block_ids: list[int], rows: Any) -> None:
        index = torch.tensor(block_ids, device=self.device)
        for view, columns in self._columns(rows):
            torch.index_select(view, 0, index, out=columns)

    def scatter(self, block_ids: list[int], rows: Any) -> None:
        index = torch.tensor(block_ids, device=self.device)
        for view, columns in self._columns(rows):
            if columns[0].nbytes < _PLAIN_COPY_BYTES:
                view.index_copy_(0, index, columns)
            else:
                for block_id, block in zip(block_ids, columns, strict=True):
                    view[block_id].copy_(block)

    def _columns(self, rows: Any) -> list[tuple[Any, Any]]:
        sizes = [view[0].nbytes for view in self._views]
        cuts = rows[:, : self.block_bytes].split(sizes, dim=1)
        return [
            (view, cut.view(view.dtype).unflatten(1, view.shape[1:]))
            for view, cut in zip(self._views, cuts, strict=True)
        ]


class Staging:
    """Host buffers for one thread's transfers, and the side stream that fills and empties them."""

    # As many transfers as a client has lanes can be under way.
    SLOTS = 4
    _SLOT_BYTES = 16 << 20

    def __init__(self, groups: list[Pages]) -> None:
        self._device = groups[0].device
        self._backend = torch.get_device_module(self._device)
        self._stream = self._backend.Stream()
        self._size = max(self._SLOT_BYTES, *(pages.row_bytes for pages in groups))
        is_host = self._device.type == "cpu"
        self._slots = torch.zeros(
            self.SLOTS, self._size, dtype=torch.uint8, device="cpu", pin_memory=not is_host
        )
        # Blocks cross the bus in one piece, from or to this.
        self._bounce = None if is_host else self._slots[0].to(self._device)

    def mark(self) -> Any:
        """On the engine's thread: an event that follows all the work that it has queued."""
        event = self._backend.Event()
        event.record()
        return event

    def enter_thread(self) -> None:
        self._backend.set_device(self._device)
        # A team of OpenMP threads here would compete with the engine's. `torch.set_num_threads`
        # would change the engine's too, and torch resets a thread's count when it first asks.
        torch.get_num_threads()
        if limit := getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", None):
            limit(1)

    def capacity(self, pages: Pages) -> int:
        return self._size // pages.row_bytes

    def buffers(self, pages: Pages, slot: int, count: int) -> Any:
        return _rows(self._slots[slot], pages, count).numpy()[:, : pages.block_bytes]

    def copy_out(self, pages: Pages, block_ids: list[int], slot: int) -> None:
        host, near = self._rows(pages, slot, len(block_ids))
        with self._backend.stream(self._stream):
            pages.gather(block_ids, near)
            # A copy that is not marked non-blocking waits for this stream, and no other.
            host.copy_(near)

    def copy_in(self, pages: Pages, block_ids: list[int], slot: int) -> None:
        host, near = self._rows(pages, slot, len(block_ids))
        with self._backend.stream(self._stream):
            near.copy_(host, non_blocking=True)
            pages.scatter(block_ids, near)
            self.mark().synchronize()

    def _rows(self, pages: Pages, slot: int, count: int) -> tuple[Any, Any]:
        """The slot's rows, and those on the device. On a CPU they are one, so no copy happens."""
        host = _rows(self._slots[slot], pages, count)
        return host, host if self._bounce is None else _rows(self._bounce, pages, count)


def _rows(buffer: Any, pages: Pages, count: int) -> Any:
    return buffer[: count * pages.row_bytes].view(count, pages.row_bytes)
