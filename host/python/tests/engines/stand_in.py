"""A stand-in for a GPU, so that a CPU can run all of the GPU's path but its CUDA calls."""

import ctypes
import fcntl
import mmap
import os
import threading
import zlib

import torch

from kvdock._gpu.checksums import Checksums, _crc_of_zeros
from kvdock.vllm._device import Device

# A Python that was built for an old glibc has no names for these.
_CLOEXEC_AND_SEALING, _F_ADD_SEALS, _F_SEAL_SHRINK = 3, 1033, 2


class StandIn(Device):
    """Its memory is apart from the host's, and its results reach the host only at an event.

    `kernel` is "triton", which needs the interpreter, "zlib", which is quicker, or `None`.
    With `is_direct`, a node on shared memory writes to its memory as an adapter would to a GPU's.
    """

    def __init__(self, kernel="zlib", is_direct=False):
        super().__init__(torch.device("cpu"))
        self.is_host, self.is_direct = False, is_direct
        # The bytes that have crossed its bus.
        self.copied = 0
        self._lock, self._queued, self._files = threading.RLock(), {}, {}
        if kernel:
            self.checksums = _ByZlib() if kernel == "zlib" else self._working_checksums()
        if self.checksums:
            fold = self.checksums.fold
            self.checksums.fold = lambda rows: self._fold(fold, rows)

    def _later(self, target, source):
        self._queued.setdefault(threading.get_ident(), []).append((target, source))

    def _fold(self, fold, rows):
        # The interpreter takes one thread at a time.
        with self._lock:
            folded = fold(rows)
        self._later(result := torch.zeros_like(folded), folded)
        return result

    def copy(self, target, source):
        with self._lock:
            self.copied += source.nbytes
        if source.untyped_storage().data_ptr() in self._files:
            self._later(target, source)
        else:
            target.copy_(source)

    def mark(self):
        return self

    def synchronize(self):
        for target, source in self._queued.pop(threading.get_ident(), []):
            target.copy_(source)

    def empty(self, size):
        file = os.fdopen(ctypes.CDLL(None).memfd_create(b"device", _CLOEXEC_AND_SEALING), "r+b")
        os.posix_fallocate(file.fileno(), 0, size)
        fcntl.fcntl(file, _F_ADD_SEALS, _F_SEAL_SHRINK)
        memory = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
        self._files[memory.data_ptr()] = file
        return memory

    def pin(self, memory, owner):
        return True

    def export(self, memory):
        return os.dup(self._files[memory.data_ptr()].fileno())


class _ByZlib(Checksums):
    def __init__(self):
        pass

    def fold(self, rows):
        """The remainder of a row's start goes into the first word of its last 256 bytes."""
        folded = torch.zeros(len(rows), 256, dtype=torch.uint8)
        folded[:, -rows.shape[1] :] = rows[:, -256:]
        for word, start in zip(folded.numpy().view("<u4"), rows.numpy()[:, :-256], strict=True):
            word[0] ^= zlib.crc32(start) ^ _crc_of_zeros(len(start))
        return folded
