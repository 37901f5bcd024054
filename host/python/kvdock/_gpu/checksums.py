"""CRC-32s of rows of bytes that lie on an accelerator."""

import functools
import random
import zlib
from typing import Any

import torch

# The words that a row is folded into by a first pass, which only a long row gets, and by the last.
_WIDE, _NARROW = 8192, 64
LONG_ROW_BYTES = 128 << 10


class Checksums:
    """The device folds each row into 256 bytes with the same remainder, and the CPU sums those.

    Making one raises unless the kernel compiles, runs, and gives the CPU's answers.
    """

    def __init__(self, device: Any) -> None:
        from . import fold

        self._kernel, self._lanes = fold.fold, fold.LANES
        self._tables = {width: _table(width).to(device) for width in (_WIDE, _NARROW)}
        for count, length in ((5, 1001), (2, LONG_ROW_BYTES + 3)):
            self._try(device, count, length)

    def fold(self, rows: Any) -> Any:
        """Queues the work on the current stream. Each row is contiguous, and less than 2 GiB."""
        for width in (_WIDE, _NARROW) if rows.shape[1] > LONG_ROW_BYTES else (_NARROW,):
            (count, length), table = rows.shape, self._tables[width]
            folded = torch.empty(count, width, dtype=torch.int32, device=rows.device)
            launch = self._kernel[(-(-count * width // self._lanes),)]
            launch(rows, folded, table, count, rows.stride(0), length, width, self._lanes)
            rows = folded.view(torch.uint8)
        return rows.to("cpu", non_blocking=True)

    @staticmethod
    def finish(folded: Any, length: int) -> list[int]:
        """What `zlib.crc32` gives for each row of `length` bytes, once the stream has folded it."""
        # Beside the remainder, a CRC has a term that depends only on the length.
        rows, width = folded.numpy().tobytes(), folded.shape[1]
        term = _crc_of_zeros(length) ^ _crc_of_zeros(width)
        return [zlib.crc32(rows[at : at + width]) ^ term for at in range(0, len(rows), width)]

    def _try(self, device: Any, count: int, length: int) -> None:
        known = bytearray(random.Random(length).randbytes(count * length))
        rows = torch.frombuffer(known, dtype=torch.uint8).view(count, length)
        folded, done = self.fold(rows.to(device)), torch.get_device_module(device).Event()
        done.record()
        done.synchronize()
        if self.finish(folded, length) != [zlib.crc32(row) for row in rows.numpy()]:
            raise ArithmeticError("the kernel gave a wrong checksum for known bytes")


@functools.lru_cache(64)
def _crc_of_zeros(length: int) -> int:
    return zlib.crc32(bytes(length))


def _table(width: int) -> Any:
    """The remainder of each value of each byte of a word that `width` - 1 zero words follow."""
    rest, term = bytes(4 * width - 4), _crc_of_zeros(4 * width)
    words = (
        (value << shift).to_bytes(4, "little") for shift in (0, 8, 16, 24) for value in range(256)
    )
    remainders = [zlib.crc32(rest, zlib.crc32(word)) ^ term for word in words]
    return torch.tensor(remainders, dtype=torch.int64, device="cpu").to(torch.int32)
