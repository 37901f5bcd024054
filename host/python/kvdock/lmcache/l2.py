"""The adapter as LMCache's `plugin` type, which is told where the server's memory is."""

import ctypes
from typing import Any

from lmcache.v1.distributed.api import MemoryResidency, MemorySegment, MemoryTags
from lmcache.v1.distributed.l2_adapters.native_connector_l2_adapter import NativeConnectorL2Adapter

from .. import Error
from .._native import Registration
from ._adapter import KvdockAdapter, logger

__all__ = ["KvdockL2Adapter"]


class KvdockL2Adapter(NativeConnectorL2Adapter):
    """`KvdockAdapter`, with no second copy on RDMA. `params` are the arguments of that."""

    def __init__(self, params: dict[str, Any], l1_memory_desc: Any = None) -> None:
        tags = MemoryTags(MemorySegment.STORAGE, MemoryResidency.REMOTE)
        super().__init__(KvdockAdapter(**params), tags)
        self._registration = l1_memory_desc and _register(l1_memory_desc)

    def close(self) -> None:
        super().close()
        # LMCache frees its memory next.
        self._registration = None


def _register(memory: Any) -> Registration | None:
    # An adapter locks what it registers, so the part that a lazy pool has yet to grow into is left.
    size = memory.stable_registration_size or memory.size
    try:
        return Registration((ctypes.c_ubyte * size).from_address(memory.ptr))
    except Error as error:
        logger.warning("kvdock did not register LMCache's memory: %s", error)
        return None
