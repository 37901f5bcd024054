"""Host memory between the engine's tensors and the node."""

import contextlib
import ctypes
import weakref
from typing import Any

import torch

from .. import Error, SharedBuffer
from ._pages import Pages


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
        self._slots = _Slots(self.SLOTS * self._size, self._device)
        # Blocks cross the bus in one piece, from or to this.
        self._bounce = None if self._device.type == "cpu" else self._slot(0).to(self._device)

    def reclaim(self) -> None:
        """Before each job: leaves memory to a node that may still write to it."""
        if self._slots.shared and not self._slots.shared.reclaim():
            self._slots = _Slots(self.SLOTS * self._size, self._device)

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

    def side_stream(self) -> Any:
        return self._backend.stream(self._stream)

    def capacity(self, pages: Pages) -> int:
        return self._size // pages.row_bytes

    def buffers(self, pages: Pages, slot: int, count: int) -> Any:
        """One for each piece of so many blocks."""
        rows = _rows(self._slot(slot), pages, count)
        return rows.view(count * pages.pieces, -1).numpy()[:, : pages.piece_bytes]

    def copy_out(self, pages: Pages, block_ids: list[int], slot: int) -> None:
        host, near = self._rows(pages, slot, len(block_ids))
        with self.side_stream():
            pages.gather(block_ids, near)
            # A copy that is not marked non-blocking waits for this stream, and no other.
            host.copy_(near)

    def copy_in(self, pages: Pages, block_ids: list[int], slot: int) -> None:
        host, near = self._rows(pages, slot, len(block_ids))
        with self.side_stream():
            near.copy_(host, non_blocking=True)
            pages.scatter(block_ids, near)
            self.mark().synchronize()

    def _slot(self, slot: int) -> Any:
        return self._slots.memory.view(self.SLOTS, -1)[slot]

    def _rows(self, pages: Pages, slot: int, count: int) -> tuple[Any, Any]:
        """The slot's rows, and those on the device. On a CPU they are one, so no copy happens."""
        host = _rows(self._slot(slot), pages, count)
        return host, host if self._bounce is None else _rows(self._bounce, pages, count)


def _rows(buffer: Any, pages: Pages, count: int) -> Any:
    return buffer[: count * pages.row_bytes].view(count, pages.row_bytes)


def _pin(memory: Any, owner: object) -> bool:
    """Lets CUDA reach shared memory by DMA for as long as `owner` lives."""
    runtime: Any = torch.cuda.cudart()
    if runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0) != runtime.cudaError.success:
        # The next kernel on this thread would report the failure as its own.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device="cuda")
        return False
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(memory.data_ptr())).atexit = False
    return True


class _Slots:
    """Shared with the node, unless the device cannot pin such memory."""

    def __init__(self, size: int, device: Any) -> None:
        with contextlib.suppress(Error):
            self.shared: SharedBuffer | None = SharedBuffer(size)
            self.memory = torch.frombuffer(self.shared, dtype=torch.uint8)
            if device.type == "cpu" or (device.type == "cuda" and _pin(self.memory, self)):
                return
        self.shared, is_host = None, device.type == "cpu"
        self.memory = torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=not is_host)
