"""Describes the KV that one worker holds, from its real tensors and kernels."""

import math
from dataclasses import dataclass
from typing import Any

from .. import Share, content_id
from ._insides.worker import Layers
from ._messages import Part
from ._pages import Pages

# Smaller pieces cost the node more index and more operations than sharing them is worth.
_LEAST_PIECE_BYTES = 320 << 10


@dataclass(frozen=True)
class Holding:
    """A worker's part of one cache group."""

    part: Part
    pages: Pages
    # As in `Layers`, with a row for each block.
    last_plain: Any | None
    replica: tuple[int, int]
    # The engine has so many ranks that it cuts blocks finer than engines of other sizes do.
    is_cut_finer: bool = False

    @classmethod
    def of(
        cls,
        group: int,
        tokens_per_block: int,
        lookahead: int,
        layers: Layers,
        store_tp_size: int | None,
    ) -> "Holding":
        (pieces, usual), last = _pieces(layers, store_tp_size), layers.last_plain
        pages = Pages(layers.tensors, layers.blocks, pieces.length)
        # `kvdock explain` reads the lookahead and the tokens from here, to name a prompt's blocks.
        naming = f"vllm+{lookahead}" if lookahead else "vllm"
        part = Part(
            group=group,
            tokens_per_block=tokens_per_block,
            block_bytes=pages.block_bytes,
            dtype=str(layers.tensors[0].dtype),
            layout=f"{naming} {tokens_per_block} {content_id([pages.layout, layers.packing])}",
            # In stages and pieces; the layout names the layers and counts the heads.
            layers=layers.stage,
            heads=pieces,
        )
        rows = None if last is None else last.unflatten(0, (layers.blocks, -1))
        is_cut_finer = layers.heads.is_portable and pieces.total != usual
        return cls(part, pages, rows, layers.heads.replica, is_cut_finer)


def _pieces(layers: Layers, store_tp_size: int | None) -> tuple[Share, int]:
    """The rank's pieces of a block, and how many an engine of one rank cuts it into."""
    first, held, runs = layers.heads.share
    shards = runs // held
    size = sum(tensor.nbytes for tensor in layers.tensors) // layers.blocks * shards
    default = next((n for n in (8, 4) if size // n >= _LEAST_PIECE_BYTES), 2)
    usual = math.gcd(runs, store_tp_size or default)
    total = math.lcm(usual, shards)
    return Share(first * total // runs, total // shards, total), usual
