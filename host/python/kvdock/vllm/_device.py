"""The device that holds the engine's KV, as far as moving blocks needs it."""

import contextlib
import ctypes
import os
import weakref
from typing import Any

import torch

from .. import SharedBuffer
from .._gpu import dma_buf
from .._gpu.checksums import Checksums
from ._settings import logger


class Device:
    """Make it on the engine's thread."""

    def __init__(self, device: Any, gpu_direct: bool = True) -> None:
        self._device, self._backend = device, torch.get_device_module(device)
        self.is_host: bool = device.type == "cpu"
        # Without these the CPU checksums every byte.
        self.checksums = None if self.is_host else self._working_checksums()
        # Whether a node may write to the device's memory. Only the device could verify that.
        self.is_direct = (
            gpu_direct
            and self.checksums is not None
            and device.type == "cuda"
            and os.path.exists("/dev/infiniband")
        )
        self._has_landed = False

    def _working_checksums(self) -> Checksums | None:
        try:
            return Checksums(self._device)
        except Exception as error:
            logger.warning(
                "kvdock verifies blocks on the CPU, which is slower, because its Triton kernel "
                "does not work here; check that Triton is installed and supports this GPU: %r",
                error,
            )
            return None

    def enter_thread(self) -> None:
        self._backend.set_device(self._device)
        # A team of OpenMP threads here would compete with the engine's. `torch.set_num_threads`
        # would change the engine's too, and torch resets a thread's count when it first asks.
        torch.get_num_threads()
        if limit := getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", None):
            limit(1)

    def new_stream(self) -> Any:
        """Its short kernels go ahead of the engine's long ones."""
        return self._backend.Stream(priority=-1)

    def on(self, stream: Any) -> Any:
        return self._backend.stream(stream)

    def mark(self) -> Any:
        """An event that follows all the work on the current stream."""
        # By default a thread spins while it waits for one.
        event = self._backend.Event(**({"blocking": True} if self._device.type == "cuda" else {}))
        event.record()
        return event

    def copy(self, target: Any, source: Any) -> None:
        """Queues a copy between pinned memory and the device."""
        target.copy_(source, non_blocking=True)

    def empty(self, size: int) -> Any:
        """Bytes on the device that can be exported, if `size` is aligned too."""
        memory = torch.empty(size + dma_buf.ALIGNMENT, dtype=torch.uint8, device=self._device)
        return memory[-memory.data_ptr() % dma_buf.ALIGNMENT :][:size]

    def pin(self, memory: Any, owner: object) -> bool:
        """Lets the device reach shared memory by DMA for as long as `owner` lives."""
        if self._device.type != "cuda":
            return self.is_host
        runtime: Any = torch.cuda.cudart()
        status = runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)
        if status != runtime.cudaError.success:
            # The next kernel on this thread would report the failure as its own.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device="cuda")
            return False
        unpin = weakref.finalize(owner, lambda: runtime.cudaHostUnregister(memory.data_ptr()))
        unpin.atexit = False
        return True

    def pinned(self, size: int) -> Any:
        """Host memory that a node cannot reach by itself."""
        is_pinned = self._device.type != "cpu"
        return torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)

    def export(self, memory: Any) -> int:
        return dma_buf.export(memory.data_ptr(), memory.nbytes)

    def offer(self, memory: Any, beside: SharedBuffer) -> None:
        """Lets a node write to `memory` in place of the buffer, where the link can."""
        if self.is_direct:
            try:
                descriptor = self.export(memory)
                try:
                    beside._set_twin(descriptor, memory.data_ptr())
                finally:
                    os.close(descriptor)
            except (AttributeError, OSError) as error:
                self.stop_direct(str(error))

    def note_landing(self, is_intact: bool) -> None:
        """A node has written to the device's memory."""
        if is_intact and not self._has_landed:
            self._has_landed = True
            logger.info("kvdock loads straight into GPU memory")
        elif not self._has_landed:
            self.stop_direct("what the adapter wrote there failed its checksum")

    def stop_direct(self, cause: str) -> None:
        if self.is_direct:
            self.is_direct = False
            logger.info("kvdock loads through host memory, and not straight to the GPU: %s", cause)
