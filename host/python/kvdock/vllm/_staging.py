"""The memory that one transfer's blocks pass through between the engine's tensors and the node."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .. import BlockId, Error, Namespace, Report, SharedBuffer, Transfer
from .._gpu.dma_buf import ALIGNMENT
from ._device import Device
from ._pages import Pages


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
        host, near = self._pieces(pages, len(ids))
        pages.gather(block_ids, near.view(len(block_ids), -1))
        if near is not host:
            self._device.copy(host, near)
        buffers = host.numpy()[:, : pages.piece_bytes]
        if (crcs := self._crcs(pages, near)) is not None:
            return cache._start_store_with_crcs(ids, buffers, crcs)
        self._device.mark().synchronize()
        return cache.start_store(ids, buffers)

    def start_load(self, cache: Namespace, ids: list[BlockId], pages: Pages) -> Transfer:
        buffers = self._pieces(pages, len(ids))[0].numpy()[:, : pages.piece_bytes]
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
        (host, near), landed = self._pieces(pages, arrived[-1] + 1), report._on_device
        if any(landed):
            # In a fleet, some nodes may be on another link.
            for at in (at for at in arrived if not landed[at]):
                self._device.copy(near[at], host[at])
        elif near is not host:
            self._device.copy(near, host)
        if (crcs := self._crcs(pages, near)) is not None:
            report = cache._verify(report, crcs)
            self._judge_direct([ok for ok, has in zip(report.ok, landed, strict=True) if has])
        # Only verified bytes reach the engine's tensors.
        if count := report.prefix // pages.pieces:
            pages.scatter(block_ids[:count], near[: count * pages.pieces].view(count, -1))
        return report

    def _judge_direct(self, are_intact: list[bool]) -> None:
        if are_intact:
            self._device.note_landing(all(are_intact))
        elif self._host.shared and (fault := self._host.shared._twin_fault):
            self._device.stop_direct(fault)

    def _crcs(self, pages: Pages, pieces: Any) -> list[int] | None:
        """Waits for the stream, unless the device cannot checksum."""
        if not (checksums := self._device.checksums):
            return None
        folded = checksums.fold(pieces[:, : pages.piece_bytes])
        self._device.mark().synchronize()
        return checksums.finish(folded, pages.piece_bytes)

    def _pieces(self, pages: Pages, count: int) -> tuple[Any, Any]:
        """A row for each piece, with its padding: on the host, and on the device."""
        size = count * (pages.row_bytes // pages.pieces)
        host = self._host.memory[:size].view(count, -1)
        return host, host if self._on_device is None else self._on_device[:size].view(count, -1)


class _HostMemory:
    """Shared with the node, unless the device cannot pin such memory."""

    def __init__(self, size: int, device: Device) -> None:
        with contextlib.suppress(Error):
            self.shared: SharedBuffer | None = SharedBuffer(size)
            self.memory = torch.frombuffer(self.shared, dtype=torch.uint8)
            if device.pin(self.memory, self):
                return
        self.shared, self.memory = None, device.pinned(size)
