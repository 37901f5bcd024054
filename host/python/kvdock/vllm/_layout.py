"""How an engine cuts its state into blocks."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Group:
    """A cache group that kvdock stores."""

    # vLLM's number for it.
    number: int
    tokens_per_block: int
    # How many leading tokens the group no longer needs once so many are computed.
    skipped_tokens: Callable[[int], int]
    # Its blocks hold a state at one point, and not a stretch of tokens.
    is_recurrent: bool

    def needed(self, start: int, end: int) -> range:
        """The blocks that take a request from `start` computed tokens to `end`."""
        first = max(start, self.skipped_tokens(end))
        return range(first // self.tokens_per_block, -(-end // self.tokens_per_block))


@dataclass(frozen=True)
class Layout:
    groups: list[Group]
    # A hit ends on a multiple of this many tokens, which is called a boundary.
    alignment: int
    # A draft's KV at a position depends on this many of the tokens after it.
    lookahead: int
    # The first tokens of a block are of use without the rest, so a handoff can end anywhere.
    has_partial_blocks: bool

    def boundary(self, tokens: int) -> int:
        """The last one within `tokens`."""
        return max(tokens, 0) // self.alignment * self.alignment

    def longest_hit(self, length: int) -> int:
        """One token is always left, since vLLM needs its logits."""
        return self.boundary(length - max(self.lookahead, 1))

    def longest_handoff(self, length: int) -> int:
        tokens = max(length - max(self.lookahead, 1), 0)
        return tokens if self.has_partial_blocks else self.boundary(tokens)

    def tail(self, group: Group, tokens: int) -> range:
        """The blocks that take a request from its last boundary to `tokens`."""
        return group.needed(self.boundary(tokens), tokens)

    def useful(self, group: Group, start: int, end: int) -> list[int]:
        """The blocks between two boundaries that some hit needs. A short window needs few."""
        if not group.skipped_tokens(end):
            return list(group.needed(start, end))
        starts = range(start, end, self.alignment)
        return [block for at in starts for block in group.needed(at, at + self.alignment)]
