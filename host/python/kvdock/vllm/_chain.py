"""The ids that the node knows a request's blocks by."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from .. import BlockId, Namespace, Share

_MOST_IDS_IN_A_CALL = 65_536
# Enough that every shard has one.
_IDS_OF_A_LEAD_IN = 256


@dataclass(frozen=True)
class Chain:
    """Each block's pieces follow one another, and all but the first have an empty name.

    In one chain a block's pieces lie on the same node and are evicted together. With a chain for
    each piece, any node that died would cut nearly every prompt short.
    """

    cache: Namespace
    pieces: int
    # It leaves out so many blocks, and this is the last id of those.
    start: int = 0
    parent: BlockId | None = None
    ids: list[BlockId] = field(default_factory=list)

    @property
    def end(self) -> int:
        """The position of the first block that it lacks."""
        return self.start + len(self.ids) // self.pieces

    def up_to(self, end: int) -> "Chain":
        return replace(self, ids=self.ids[: (end - self.start) * self.pieces])

    def extended(self, names: list[bytes]) -> "Chain":
        spread = [b""] * (len(names) * self.pieces)
        spread[:: self.pieces] = names
        return replace(self, ids=self.ids + self.cache.named_chain(spread, self.before(self.end)))

    def before(self, position: int) -> BlockId | None:
        """The last id of the block before this one."""
        count = (position - self.start) * self.pieces
        return self.ids[count - 1] if count else self.parent

    def held(self, positions: Iterable[int], heads: Share) -> list[BlockId]:
        """One rank's pieces of these blocks."""
        starts = [(at - self.start) * self.pieces + heads.first for at in positions]
        return [one for start in starts for one in self.ids[start : start + heads.length]]

    def notice(self, count: int) -> BlockId:
        """A key that follows so many blocks, and is no block's."""
        return self.cache.named_chain([b"notice"], self.before(count))[0]


def lead_in(position: int, heads: Share) -> range:
    """The blocks just before this one, by which each shard joins it to the prompt's order."""
    return range(max(position - _IDS_OF_A_LEAD_IN // heads.length, 0), position)


def in_calls(ids: list[BlockId]) -> Iterator[list[BlockId]]:
    return (ids[at : at + _MOST_IDS_IN_A_CALL] for at in range(0, len(ids), _MOST_IDS_IN_A_CALL))


def by_block(outcomes: list[str], heads: Share) -> list[set[str]]:
    """The outcomes of each block, from those of `Chain.held`."""
    return [set(outcomes[at : at + heads.length]) for at in range(0, len(outcomes), heads.length)]
