"""The ids that the node knows a request's blocks by."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from .. import BlockId, Namespace, Share

_MOST_IDS_IN_A_CALL = 65_536


@dataclass(frozen=True)
class Chain:
    """Each block's pieces follow one another, and all but the first have an empty name.

    In one chain a block's pieces lie on the same node and are evicted together. With a chain for
    each piece, any node that died would cut nearly every prompt short.
    """

    cache: Namespace
    pieces: int
    ids: list[BlockId] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.ids) // self.pieces

    def first(self, count: int) -> "Chain":
        return Chain(self.cache, self.pieces, self.ids[: count * self.pieces])

    def extended(self, names: list[bytes]) -> "Chain":
        """By the blocks that it lacks. `names` starts at the prompt's first block."""
        new = names[len(self) :]
        spread = [b""] * (len(new) * self.pieces)
        spread[:: self.pieces] = new
        more = self.cache.named_chain(spread, *self.ids[-1:])
        return Chain(self.cache, self.pieces, self.ids + more)

    def held(self, positions: Iterable[int], heads: Share) -> list[BlockId]:
        """One rank's pieces of these blocks."""
        starts = (at * self.pieces + heads.first for at in positions)
        return [one for start in starts for one in self.ids[start : start + heads.length]]

    def notice(self, count: int) -> BlockId:
        """A key that follows so many blocks, and is no block's."""
        return self.cache.named_chain([b"notice"], self.ids[count * self.pieces - 1])[0]


def in_calls(ids: list[BlockId]) -> Iterator[list[BlockId]]:
    return (ids[at : at + _MOST_IDS_IN_A_CALL] for at in range(0, len(ids), _MOST_IDS_IN_A_CALL))


def by_block(outcomes: list[str], heads: Share) -> list[set[str]]:
    """The outcomes of each block, from those of `Chain.held`."""
    return [set(outcomes[at : at + heads.length]) for at in range(0, len(outcomes), heads.length)]
