"""The memory that one transfer's blocks pass through between the engine's tensors and the node."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .. import BlockId, Error, Namespace, Report, SharedBuffer, Transfer
from .._gpu.dma_buf import ALIGNMENT
from ._device import Device
from ._pages import Pages


class _Views(NamedTuple):
    """A slot's memory, cut for so many pieces of one group."""

    pages: Pages
    # A row for each piece, with its padding: on the host, and on the device.
    host: Any
    near: Any
    # The same without the padding.
    buffers: list[memoryview]
    pieces: Any
    # The whole blocks of `near`, as `pages` has cut them.
    blocks: list[Any]


class Slot:
    """Host memory, as much on the device, and a stream. One thread uses it at a time.

    Blocks cross the bus in one piece, and are checksummed on the device's side of it if they can
    be. On a CPU both memories are one.
    """

    def __init__(self, device: Device, size: int, takes_loads: bool) -> None:
        self._device, self._stream = device, device.new_stream()
        self._size, self._takes_loads = -(-size // ALIGNMENT) * ALIGNMENT, takes_loads
        self._on_device = None if device.is_host else device.empty(self._size)
        self._renew()

    def _renew(self) -> None:
        self._host = _HostMemory(self._size, self._device)
        self._last_views: _Views | None = None
        if self._takes_loads and self._host.shared and self._on_device is not None:
            self._device.offer(self._on_device, self._host.shared)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """The other methods run in here. However it ends, the device has done all that they ask."""
        # A node may still write to memory that cannot be reclaimed.
        if self._host.shared and not self._host.shared.reclaim():
            self._renew()
        with torch.inference_mode(), self._device.on(self._stream):
            try:
                yield
            finally:
                self._device.mark().synchronize()

    def start_store(
        self, cache: Namespace, ids: list[BlockId], pages: Pages, block_ids: list[int]
    ) -> Transfer:
        views = self._views(pages, len(ids))
        pages.gather(block_ids, views.blocks)
        if views.near is not views.host:
            self._device.copy(views.host, views.near)
        if (crcs := self._crcs(views)) is not None:
            return cache._start_store_with_crcs(ids, views.buffers, crcs)
        self._device.mark().synchronize()
        return cache.start_store(ids, views.buffers)

    def start_load(self, cache: Namespace, ids: list[BlockId], pages: Pages) -> Transfer:
        buffers = self._views(pages, len(ids)).buffers
        if self._device.checksums:
            return cache._start_load_unverified(ids, buffers, self._device.is_direct)
        return cache.start_load(ids, buffers)

    def end_load(
        self, cache: Namespace, report: Report, pages: Pages, block_ids: list[int]
    ) -> Report:
        """Gives the verified report, and puts the blocks of its prefix in the engine's tensors."""
        arrived = [at for at, how in enumerate(report.outcomes) if how in ("ok", "unverified")]
        if not arrived:
            return report
        views, landed = self._views(pages, arrived[-1] + 1), report._on_device
        host, near = views.host, views.near
        if any(landed):
            # In a fleet, some nodes may be on another link.
            for at in (at for at in arrived if not landed[at]):
                self._device.copy(near[at], host[at])
        elif near is not host:
            self._device.copy(near, host)
        if (crcs := self._crcs(views)) is not None:
            report = cache._verify(report, crcs)
            self._judge_direct([ok for ok, has in zip(report.ok, landed, strict=True) if has])
        # Only verified bytes reach the engine's tensors.
        if count := report.prefix // pages.pieces:
            pages.scatter(block_ids[:count], self._views(pages, count * pages.pieces).blocks)
        return report

    def _judge_direct(self, are_intact: list[bool]) -> None:
        if are_intact:
            self._device.note_landing(all(are_intact))
        elif self._host.shared and (fault := self._host.shared._twin_fault):
            self._device.stop_direct(fault)

    def _crcs(self, views: _Views) -> list[int] | None:
        """Waits for the stream, unless the device cannot checksum."""
        if not (checksums := self._device.checksums):
            return None
        folded = checksums.fold(views.pieces)
        self._device.mark().synchronize()
        return checksums.finish(folded, views.pages.piece_bytes)

    def _views(self, pages: Pages, count: int) -> _Views:
        """Making them holds the GIL for long, and most batches are like the last."""
        last = self._last_views
        if last and last.pages is pages and len(last.buffers) == count:
            return last
        size, length = count * (pages.row_bytes // pages.pieces), pages.piece_bytes
        host = self._host.memory[:size].view(count, -1)
        near = host if self._on_device is None else self._on_device[:size].view(count, -1)
        buffers = [memoryview(row) for row in host.numpy()[:, :length]]
        whole = count // pages.pieces
        blocks = pages.cut(near[: whole * pages.pieces].view(whole, pages.row_bytes))
        self._last_views = _Views(pages, host, near, buffers, near[:, :length], blocks)
        return self._last_views


class _HostMemory:
    """Shared with the node, unless the device cannot pin such memory."""

    def __init__(self, size: int, device: Device) -> None:
        with contextlib.suppress(Error):
            self.shared: SharedBuffer | None = SharedBuffer(size)
            self.memory = torch.frombuffer(self.shared, dtype=torch.uint8)
            if device.pin(self.memory, self):
                return
        self.shared, self.memory = None, device.pinned(size)
