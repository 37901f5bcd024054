"""Finds out, away from the scheduler's thread, which of a request's blocks the node has."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ._adapters import AdapterCatalog
from ._messages import AdapterFiles, Part, Scope
from ._names import BlockNames
from ._settings import Connection

_MAX_BLOCKS = 65_536


@dataclass(frozen=True)
class Group:
    """A cache group, as the scheduler sees it."""

    tokens_per_block: int
    # How many leading tokens the group no longer needs once so many are computed.
    skipped_tokens: Callable[[int], int]
    # Its blocks hold a state at one point, and not a stretch of tokens.
    is_recurrent: bool

    def needed(self, start: int, end: int) -> range:
        """The blocks that take a request from `start` computed tokens to `end`."""
        first = max(start, self.skipped_tokens(end))
        return range(first // self.tokens_per_block, end // self.tokens_per_block)


@dataclass
class Found:
    scope: Scope
    adapter: AdapterFiles | None
    # For each group and block: how many blocks up to that one are cached on every rank.
    streaks: list[list[int]]

    def longest_hit(self, groups: list[Group], start: int, limit: int) -> int:
        """The most tokens, up to `limit`, that loads can bring a request to from `start`."""

        def is_cached(blocks: range, streaks: list[int]) -> bool:
            return not blocks or (
                blocks.stop <= len(streaks) and streaks[blocks[-1]] >= len(blocks)
            )

        step = alignment(groups)
        for end in range(limit // step * step, start, -step):
            needs = (group.needed(start, end) for group in groups)
            if all(map(is_cached, needs, self.streaks)):
                return end
        return start


def alignment(groups: list[Group]) -> int:
    return math.lcm(*(group.tokens_per_block for group in groups))


class Finder:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._adapters = AdapterCatalog()
        self.parts: list[Part] = []

    def find(
        self, scope: Scope, lora: Any, names: BlockNames, tokens: int, groups: list[Group]
    ) -> Found | None:
        """`None` if the request must not use the cache at all."""
        files = None
        if lora:
            if not (adapter := self._adapters.identify(lora)):
                return None
            scope, files = dataclasses.replace(scope, adapter=adapter[0]), adapter[1]
        counts = [min(tokens // group.tokens_per_block, _MAX_BLOCKS) for group in groups]
        lookups = []
        for part in self.parts:
            if not (cache := self._connection.namespace(part.identity(scope))):
                return None
            ids = cache.named_chain(names.first(counts[part.group], part.tokens_per_block))
            lookups.append((part.group, cache.start_lookup(ids)))
        cached = [[True] * count for count in counts]
        for group, lookup in lookups:
            report = lookup.wait()
            self._connection.warn(report.error)
            cached[group] = list(map(bool.__and__, cached[group], report.ok))
        return Found(scope, files, [_streaks(flags) for flags in cached])


def _streaks(flags: list[bool]) -> list[int]:
    return list(itertools.accumulate(flags, lambda streak, flag: streak + 1 if flag else 0))
