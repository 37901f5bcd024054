"""Exports CUDA memory as a dma-buf, which an RDMA adapter can register."""

import ctypes

# The largest page of any host. An exported range starts and ends on one.
ALIGNMENT = 64 << 10
_CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1


def export(address: int, size: int) -> int:
    """A new descriptor, or an `OSError`. The memory's CUDA context must be this thread's."""
    call = ctypes.CDLL("libcuda.so.1")["cuMemGetHandleForAddressRange"]
    wide, descriptor = ctypes.c_ulonglong, ctypes.c_int(-1)
    call.argtypes = [ctypes.c_void_p, wide, ctypes.c_size_t, ctypes.c_int, wide]
    kind = _CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
    if code := call(ctypes.byref(descriptor), address, size, kind, 0):
        raise OSError(f"CUDA exports no dma-buf (error {code}); it needs the open kernel modules")
    return descriptor.value
