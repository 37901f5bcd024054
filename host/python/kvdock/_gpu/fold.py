"""The Triton kernel that shortens rows of bytes without changing their CRC-32 remainders."""

import triton
import triton.language as tl

LANES = 256


# One compiled kernel serves every call, so that none is compiled while the engine serves.
@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["count", "stride", "length", "width"],
    do_not_specialize_on_alignment=["rows", "folded", "table"],
)
def fold(  # type: ignore[no-untyped-def]
    rows, folded, table, count, stride, length, width, LANES: tl.constexpr
):
    """Folds each of `count` rows of `length` bytes into `width` words.

    A lane takes every `width`th word, counted from the row's end, since leading zeros leave a
    remainder alone. `table` gives, for each byte of a word, what stands for it `width` words on.
    """
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    row, steps = lane // width, (length + 4 * width - 1) // (4 * width)
    start, is_row = rows + row.to(tl.int64) * stride, row < count
    at = length - 4 * width * steps + 4 * (lane % width)
    word = tl.full([LANES], 0, tl.int32)
    for _ in range(steps):
        carried = word
        word = tl.full([LANES], 0, tl.int32)
        for byte in tl.static_range(4):
            word ^= tl.load(table + 256 * byte + ((carried >> 8 * byte) & 255))
            fresh = tl.load(start + (at + byte), mask=is_row & (at + byte >= 0), other=0)
            word ^= fresh.to(tl.int32) << 8 * byte
        at += 4 * width
    tl.store(folded + lane, word, mask=is_row)
