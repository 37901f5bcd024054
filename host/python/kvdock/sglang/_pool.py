"""Moves the pages of one of SGLang's host pools to and from a node."""

import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import l3_page_span

from .. import Namespace, Report
from . import _memory

# A recurrent state can be larger than the largest block, so a page may be several.
_BLOCK_BYTES = 16 << 20

_Span = tuple[int, int]


class Pool:
    """`may_skip_copy` moves pages in place if the pool can say where they are."""

    def __init__(self, host: Any, *, may_skip_copy: bool) -> None:
        self._host, self._slots_per_page = host, l3_page_span(host)
        spans = self._first_page_in_place() if may_skip_copy else None
        self._is_in_place = spans is not None
        self._registrations = _memory.register(host) if self._is_in_place else []
        sizes = [size for _, size in spans or _flat(host.get_dummy_flat_data_page())]
        self._blocks_per_page = max(1, -(-sum(sizes) // _BLOCK_BYTES))
        # A page in place and its flat copy may have their bytes in different orders.
        self.shape = [type(host).__name__, host.layout, host.storage_format_tag, str(host.dtype)]
        self.shape += [self._slots_per_page, self._is_in_place, sizes]

    def lookup(self, cache: Namespace, keys: list[str]) -> list[bool]:
        return self._by_page(cache.lookup(self._block_keys(keys)))

    def load(self, cache: Namespace, keys: list[str], slots: Any) -> list[bool]:
        pages = self._pages(slots, len(keys))
        if self._is_in_place:
            return self._load(cache, keys, [self._spans(page) for page in pages])
        copies = [self._host.get_dummy_flat_data_page() for _ in pages]
        hits = self.load_flat(cache, keys, copies)
        for page, copy, is_hit in zip(pages, copies, hits, strict=True):
            if is_hit:
                self._host.set_from_flat_data_page(int(page[0]), copy)
        return hits

    def store(self, cache: Namespace, keys: list[str], slots: Any) -> list[bool]:
        pages = self._pages(slots, len(keys))
        if self._is_in_place:
            return self._store(cache, keys, [self._spans(page) for page in pages])
        return self.store_flat(cache, keys, [self._host.get_data_page(int(p[0])) for p in pages])

    def load_flat(self, cache: Namespace, keys: list[str], copies: list[Any]) -> list[bool]:
        return self._load(cache, keys, [_flat(copy) for copy in copies])

    def store_flat(self, cache: Namespace, keys: list[str], copies: list[Any]) -> list[bool]:
        copies = [copy.contiguous() for copy in copies]
        return self._store(cache, keys, [_flat(copy) for copy in copies])

    def _load(self, cache: Namespace, keys: list[str], pages: list[list[_Span]]) -> list[bool]:
        blocks = [block for page in pages for block in _blocks(page)]
        if not _memory.is_settled():
            return [False] * len(keys)
        report = cache.load(self._block_keys(keys), blocks)
        if not report:
            _memory.wait_until_settled()
        return self._by_page(report)

    def _store(self, cache: Namespace, keys: list[str], pages: list[list[_Span]]) -> list[bool]:
        blocks = [block for page in pages for block in _blocks(page)]
        if not _memory.is_settled():
            return [False] * len(keys)
        # A block that another server is storing is as good as stored.
        return self._by_page(cache.store(self._block_keys(keys), blocks), also="busy")

    def _block_keys(self, keys: list[str]) -> list[str]:
        return [f"{key}/{block}" for key in keys for block in range(self._blocks_per_page)]

    def _by_page(self, report: Report, also: str | None = None) -> list[bool]:
        done = [ok or how == also for ok, how in zip(report.ok, report.outcomes, strict=True)]
        each = self._blocks_per_page
        return [all(done[first : first + each]) for first in range(0, len(done), each)]

    def _pages(self, slots: Any, count: int) -> list[Any]:
        if len(slots) != count * self._slots_per_page:
            raise ValueError(f"{len(slots)} slots are not {count} pages of {self._slots_per_page}")
        return list(slots.reshape(count, self._slots_per_page))

    def _first_page_in_place(self) -> list[_Span] | None:
        try:
            return self._spans(torch.arange(self._slots_per_page))
        except (NotImplementedError, ValueError):
            return None

    def _spans(self, page: Any) -> list[_Span]:
        addresses, sizes = self._host.get_page_buffer_meta(page) or ([], [])
        return list(zip(_leaves(addresses), _leaves(sizes), strict=True))


def _leaves(values: list[Any]) -> Iterator[int]:
    """A pool with scales gives a list for each piece."""
    for value in values:
        yield from value if isinstance(value, list) else [value]


def _flat(tensor: Any) -> list[_Span]:
    return [(tensor.data_ptr(), tensor.nbytes)]


def _blocks(page: list[_Span]) -> list[list[Any]]:
    """A page as blocks, each a list of pieces of memory that the caller keeps alive."""
    blocks: list[list[Any]] = []
    room = 0
    for address, size in page:
        while size:
            if not room:
                blocks.append([])
                room = _BLOCK_BYTES
            taken = min(size, room)
            blocks[-1].append(_bytes_type(taken).from_address(address))
            address, size, room = address + taken, size - taken, room - taken
    # Where all state is in other pools, the main pool's page is empty and marks the prefix.
    return blocks or [[bytearray(1)]]


@functools.cache
def _bytes_type(size: int) -> type[ctypes.Array[ctypes.c_ubyte]]:
    return ctypes.c_ubyte * size
