"""Describes the KV that one worker holds, from its real tensors and kernels."""

from dataclasses import dataclass
from typing import Any

from .. import content_id
from ._insides.worker import Layers
from ._messages import Part
from ._pages import Pages


@dataclass(frozen=True)
class Holding:
    """A worker's part of one cache group."""

    part: Part
    pages: Pages
    # As in `Layers`, with a row for each block.
    last_plain: Any | None
    replica: tuple[int, int]

    @classmethod
    def of(cls, group: int, tokens_per_block: int, lookahead: int, layers: Layers) -> "Holding":
        pages, last = Pages(layers.tensors, layers.blocks), layers.last_plain
        # `kvdock explain` reads the lookahead from here, to name a prompt's blocks.
        naming = f"vllm+{lookahead}" if lookahead else "vllm"
        part = Part(
            group=group,
            tokens_per_block=tokens_per_block,
            block_bytes=pages.block_bytes,
            dtype=str(layers.tensors[0].dtype),
            layout=f"{naming} {content_id([pages.layout, layers.packing])}",
            # In stages and ranks; the layout names the layers and counts the heads.
            layers=layers.stage,
            heads=layers.heads,
        )
        rows = None if last is None else last.unflatten(0, (layers.blocks, -1))
        return cls(part, pages, rows, layers.replica)
