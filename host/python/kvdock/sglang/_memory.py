"""Lets the node copy straight to and from SGLang's host pools."""

import contextlib
import math
import mmap
import time
import weakref
from typing import Any

import torch

from .. import Error, SharedBuffer
from .._native import Registration
from ._log import logger

_POLL_SECONDS = 0.01
_SHARED = weakref.WeakSet[SharedBuffer]()


def allocate(dims: tuple[int, ...], dtype: Any) -> tuple[Any, None, SharedBuffer]:
    """SGLang's `alloc_shm`. A node refuses the memfd of that one, since it could shrink."""
    count = math.prod(dims)
    buffer = SharedBuffer(-(-count * dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE)
    _SHARED.add(buffer)
    logger.info("kvdock shares %d MiB of the host pool with the node", len(buffer) >> 20)
    return torch.frombuffer(buffer, dtype=dtype, count=count).reshape(dims), None, buffer


def register(host: Any) -> list[Registration]:
    """For RDMA, which takes any memory. What is left out here costs only a second copy."""
    listed = getattr(host, "get_hybrid_pool_buffer", lambda: [getattr(host, "kv_buffer", None)])
    registrations = []
    for tensor in listed():
        if isinstance(tensor, torch.Tensor) and tensor.is_cpu:
            whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
            # It may be shared, or be another tensor's too.
            with contextlib.suppress(Error):
                registrations.append(Registration(whole.numpy()))
    return registrations


def is_settled() -> bool:
    """Whether no node can still touch a pool for a call that has ended."""
    return all(buffer.reclaim() for buffer in _SHARED)


def wait_until_settled() -> None:
    """SGLang gives a failed load's pages to other requests, where a late copy would spoil them."""
    if not is_settled():
        logger.warning(
            "a kvdock node froze while it copied into the host pool; loads wait until it runs "
            "again or exits, so kill it if it stays frozen"
        )
        while not is_settled():
            time.sleep(_POLL_SECONDS)
