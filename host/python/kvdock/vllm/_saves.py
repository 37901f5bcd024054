"""Holds blocks from the step that fills them until every worker has saved them."""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from .. import Transfer
from ._attempts import Attempt
from ._insides.cache import Pool
from ._insides.request import Checkpoint
from ._layout import Group, Layout
from ._lookup import Search
from ._messages import Job
from ._settings import Settings

# Generated tokens are saved this many at a time, and the rest when the request ends.
_DECODE_SAVE_TOKENS = 256


class _Block(NamedTuple):
    group: Group
    position: int
    id: int

    @property
    def end(self) -> int:
        return (self.position + 1) * self.group.tokens_per_block


@dataclass
class _Held:
    """An attempt's blocks that have not been sent."""

    # The boundaries up to which its blocks have been held, and sent.
    held_to: int
    sent_to: int
    blocks: list[_Block] = field(default_factory=list)
    # Recurrent states that a request ended with. vLLM decides whether it keeps them as it frees.
    last_states: list[_Block] = field(default_factory=list)
    # The tokens that a handoff can name so far, and its blocks beyond the last boundary.
    handed: int = 0
    tail: list[_Block] = field(default_factory=list)

    @property
    def ids(self) -> list[int]:
        return [block.id for block in self.blocks + self.last_states + self.tail]


class Saves:
    """A block is held as a request holds it, so it outlives a preemption, an abort or a window."""

    def __init__(self, pool: Pool, layout: Layout, workers: int, settings: Settings) -> None:
        self._pool, self._layout, self._workers, self._settings = pool, layout, workers, settings
        self._recurrent = {group.number: group for group in layout.groups if group.is_recurrent}
        self._held: dict[Attempt, _Held] = {}
        self._numbers = itertools.count()
        self._unstarted: list[Job] = []
        self._sent: dict[str, list[int]] = {}
        self._reports: Counter[str] = Counter()
        self._to_clear: list[tuple[int, int]] = []

    def hold_step(self, attempt: Attempt, search: Search, checkpoints: list[Checkpoint]) -> None:
        """Holds what the request's scheduled steps complete."""
        if attempt.is_spoiled or search.is_refused:
            # Held for nothing, the blocks that have left a window could fill the pool.
            self.drop(attempt)
            return
        most = self._layout.longest_handoff(attempt.request.prompt_length)
        if not (held := self._held.get(attempt)):
            cached = search.found.longest_hit(0, attempt.start or 0) if search.found else 0
            # What the lookup found may have been evicted since, so a handoff offers it all again.
            first = 0 if attempt.hints.hands_off else cached
            held = self._held[attempt] = _Held(
                first, cached, handed=cached if cached <= most else 0
            )
        blocks, end = [], self._layout.boundary(attempt.scheduled)
        if end > held.held_to:
            tables = self._pool.tables(attempt.request)
            for group in (group for group in self._layout.groups if not group.is_recurrent):
                positions = self._layout.useful(group, held.held_to, end)
                blocks += [_Block(group, at, tables[group.number][at]) for at in positions]
            held.held_to = end
        # A recurrent state is overwritten as tokens pass, so vLLM says which ones it keeps.
        for number, block_id, tokens in checkpoints:
            is_kept = self._pool.caches(block_id, attempt.request, tokens)
            if is_kept and tokens == self._layout.boundary(tokens):
                group = self._recurrent[number]
                blocks.append(_Block(group, tokens // group.tokens_per_block - 1, block_id))
                held.handed = max(held.handed, tokens if tokens <= most else 0)
        held.blocks += self._hold(blocks)
        if attempt.hints.hands_off and not self._recurrent:
            self._hold_tail(attempt, held, most)

    def _hold_tail(self, attempt: Attempt, held: _Held, tokens: int) -> None:
        """The unused slots of a partial block would take another request's KV to the node.

        Kernels order a page's slots as they like, so the whole page is cleared before it is used.
        """
        boundary, start, end = self._layout.boundary(tokens), attempt.start, attempt.scheduled
        held.handed = max(held.handed, min(boundary, self._layout.boundary(end)))
        # Someone else has filled the start of the page if the first step began within it.
        if start is None or start > boundary or held.handed >= tokens:
            return
        tables, groups = self._pool.tables(attempt.request), self._layout.groups
        for group in groups:
            last, rest = divmod(tokens, group.tokens_per_block)
            if rest and attempt.request.scheduled <= tokens - rest < end:
                self._to_clear.append((group.number, tables[group.number][last]))
        if end >= tokens:
            positions = ((group, at) for group in groups for at in self._layout.tail(group, tokens))
            held.tail = self._hold([_Block(g, at, tables[g.number][at]) for g, at in positions])
            held.handed = tokens

    def handed_tokens(self, attempt: Attempt) -> int:
        """How much of its prompt a request that has stopped leaves for a decode engine."""
        held = self._held.get(attempt)
        return held.handed if held and not attempt.is_spoiled else 0

    def hold_last_states(self, attempt: Attempt, tables: tuple[list[int], ...]) -> None:
        if (held := self._held.get(attempt)) and (end := held.held_to):
            for number, group in self._recurrent.items():
                last = range(
                    max(end // group.tokens_per_block - 2, 0), end // group.tokens_per_block
                )
                blocks = [_Block(group, at, block) for at, block in enumerate(tables[number])]
                held.last_states += self._hold([one for one in blocks if one.position in last])

    def _hold(self, blocks: list[_Block]) -> list[_Block]:
        real = [block for block in blocks if block.id != self._pool.null_block]
        self._pool.hold(block.id for block in real)
        return real

    def send(self, attempt: Attempt, is_last: bool) -> Transfer | None:
        """Makes a job of the held blocks that vLLM has accepted, and gives its announcement."""
        held, search, request = self._held.get(attempt), attempt.search, attempt.request
        if not held or not search or not search.scope or attempt.is_spoiled:
            return None
        if held.tail and attempt.accepted >= request.prompt_length:
            tail, held.tail = held.tail, []
            self._add_job(attempt, search, tail, held.handed)
        # A draft of several modules writes its last positions again in later steps.
        final = attempt.accepted - max(self._layout.lookahead - 1, 0)
        end = min(self._layout.boundary(final), self._layout.longest_hit(request.length))
        is_urgent = is_last or request.has_stop_strings or held.sent_to < request.prompt_length
        if not is_urgent and end - held.sent_to < _DECODE_SAVE_TOKENS:
            return None
        kept = [one for one in held.last_states if self._pool.caches(one.id, request, one.end)]
        held.last_states = [one for one in held.last_states if one not in kept]
        held.blocks += kept
        blocks = [block for block in held.blocks if block.end <= end]
        if not blocks:
            return None
        held.blocks = [block for block in held.blocks if block.end > end]
        self._add_job(attempt, search, blocks, end)
        start, held.sent_to = held.sent_to, max(held.sent_to, end)
        if not self._recurrent:
            return search.announce(start, end)
        # Only a checkpoint makes a hit, so nothing else is worth waiting for.
        last = max((block.end for block in blocks if block.group.is_recurrent), default=0)
        return search.announce(last, last) if last and last == self._layout.boundary(last) else None

    def _add_job(self, attempt: Attempt, search: Search, blocks: list[_Block], tokens: int) -> None:
        assert search.scope
        runs = []
        for group in self._layout.groups:
            if own := {block.position: block.id for block in blocks if block.group is group}:
                runs.append(search.run_of(group, own, tokens))
        name, is_handoff = str(next(self._numbers)), attempt.hints.hands_off
        seconds = self._settings.handoff_timeout if is_handoff else self._settings.timeout
        self._sent[name] = [block.id for block in blocks]
        salt = attempt.request.cache_salt
        self._unstarted.append(
            Job(name, search.scope, search.adapter, salt, runs, seconds, is_handoff)
        )

    def drop(self, attempt: Attempt) -> None:
        if held := self._held.pop(attempt, None):
            self._pool.release(held.ids)

    def drop_all(self) -> None:
        for attempt in list(self._held):
            self.drop(attempt)

    def take_unstarted(self) -> list[Job]:
        jobs, self._unstarted = self._unstarted, []
        return jobs

    def take_blocks_to_clear(self) -> list[tuple[int, int]]:
        blocks, self._to_clear = self._to_clear, []
        return blocks

    def record(self, reports: Counter[str]) -> None:
        for name in reports.keys() & self._sent.keys():
            self._reports[name] += reports[name]
            if self._reports[name] == self._workers:
                del self._reports[name]
                self._pool.release(self._sent.pop(name))

    def record_all(self) -> None:
        """Every worker has ended every job, though steps may still bring word of some."""
        self.record(Counter({name: self._workers - self._reports[name] for name in self._sent}))

    def are_pending(self) -> bool:
        return bool(self._sent)

    def will_free_blocks(self) -> bool:
        preempted = (held.ids for attempt, held in self._held.items() if attempt.is_preempted)
        ids = itertools.chain(*self._sent.values(), *preempted)
        return any(map(self._pool.has_one_holder, ids))
