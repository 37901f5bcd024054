"""Finds out, away from the scheduler's thread, which of a request's blocks the node has."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from .. import BlockId, CacheIdentity, Namespace, Transfer, content_id
from ._adapters import AdapterCatalog
from ._chain import Chain, in_calls, lead_in
from ._hints import Handoff
from ._insides.request import Request
from ._layout import Group, Layout
from ._messages import AdapterFiles, Part, Run, Scope
from ._names import BlockNames
from ._settings import Connection

_MAX_BLOCKS = 65_536
# A save is announced at its end, and at every so many boundaries. A lookup asks after as many.
_NOTICE_STRIDE = 8
_NOTICE_MILLISECONDS = 2000


@dataclass(frozen=True)
class Finder:
    """What all searches share."""

    layout: Layout
    parts: list[Part]
    connection: Connection
    adapters: AdapterCatalog
    threads: ThreadPoolExecutor

    def parts_of(self, group: Group) -> list[Part]:
        return [part for part in self.parts if part.group == group.number]


class Found:
    def __init__(self, layout: Layout, cached: list[list[bool]]) -> None:
        self._layout = layout
        # For each group and block: how many blocks up to that one are cached on every rank.
        self._streaks = [
            list(itertools.accumulate(flags, lambda streak, flag: streak + 1 if flag else 0))
            for flags in cached
        ]
        # For each group, the boundary beyond which it has nothing.
        self.frontiers = [
            layout.boundary((bytes(flags).rfind(1) + 1) * group.tokens_per_block)
            for group, flags in zip(layout.groups, cached, strict=True)
        ]
        # The boundary that another engine has announced it is saving up to.
        self.announced = 0
        # The hit that there will be once the cold tier has brought back what it has.
        self.restoring = 0
        # The node has a handoff's blocks beyond its last boundary.
        self.has_tail = False
        self.has_failed = False
        self.longest_hit = functools.lru_cache(4)(self._longest_hit)

    def _longest_hit(self, start: int, limit: int) -> int:
        """The most tokens, up to `limit`, that loads can bring a request to from `start`."""

        def is_cached(blocks: range, streaks: list[int]) -> bool:
            return not blocks or streaks[blocks[-1]] >= len(blocks)

        last = self._layout.boundary(min(limit, max(self.frontiers)))
        for end in range(last, start, -self._layout.alignment):
            needs = (group.needed(start, end) for group in self._layout.groups)
            if all(map(is_cached, needs, self._streaks)):
                return end
        return start


class Search:
    """One request's blocks: their names, their adapter, and which of them are cached."""

    def __init__(
        self,
        finder: Finder,
        scope: Scope,
        request: Request,
        may_load: bool,
        handoff: Handoff | None = None,
    ) -> None:
        self._finder, self._request, self.base_scope = finder, request, scope
        self._names = BlockNames(request, finder.layout.lookahead)
        self._chains: dict[CacheIdentity, Chain] = {}
        limit = finder.layout.longest_hit(request.length) if may_load else 0
        most = min(group.tokens_per_block for group in finder.layout.groups) * _MAX_BLOCKS
        self._limit = min(limit, finder.layout.boundary(most))
        self._cached = [[False] * (self._limit // g.tokens_per_block) for g in finder.layout.groups]
        # With the adapter. It stays `None` if the request must not use the cache at all.
        self.scope: Scope | None = None
        self.adapter: AdapterFiles | None = None
        self.found: Found | None = None
        # The hit that the first lookup found.
        self.first_hit = 0
        self.handoff = handoff if may_load else None
        # The handoff is for other tokens, or from an engine whose blocks this one cannot use.
        self.is_mismatched = False
        if not request.lora:
            # A save needs the scope, and must not wait for a thread behind slow lookups.
            self._name_adapter()
        self.start()

    def start(self) -> None:
        """Asks for the blocks that have not been found so far."""
        self.lookup: Future[None] = self._finder.threads.submit(self._run, self._look_up)

    @property
    def is_refused(self) -> bool:
        return self.lookup.done() and not self.scope

    def names(self, group: Group | Part, count: int) -> list[bytes]:
        return self._names.first(count, group.tokens_per_block)

    def _names_up_to(self, group: Group | Part, tokens: int) -> list[bytes]:
        return self._names.up_to(tokens, group.tokens_per_block)

    def run_of(self, group: Group, blocks: dict[int, int], tokens: int) -> Run:
        """For a job on blocks within so many tokens. It grows with those, and not the prompt."""
        assert self.scope
        first, last = min(blocks, default=0), max(blocks, default=-1)
        names = self._names_up_to(group, min(tokens, (last + 1) * group.tokens_per_block))
        parts, parents = self._finder.parts_of(group), {}
        start = min(lead_in(first, part.heads).start for part in parts)
        for part in parts:
            chain = self._chain(part, start) if start else None
            if not (parent := chain and chain.before(start)):
                return Run(group.number, blocks, names)
            parents[part.identity(self.scope)] = parent
        return Run(group.number, blocks, names[start:], start, parents)

    def handoff_of(self, tokens: int) -> Handoff:
        """Two engines make the same one just if they have the same ids for these tokens."""
        assert self.scope
        identities = sorted({repr(part.identity(self.scope)) for part in self._finder.parts})
        names = content_id(b"".join(self._names_up_to(self._finder.parts[0], tokens)))
        return Handoff(tokens, content_id([identities, self._request.cache_salt, names]))

    def has_handoff(self, start: int) -> bool:
        """Whether loads can bring the request from `start` tokens to the end of its handoff."""
        if not self.handoff or self.is_mismatched or not (found := self.found):
            return False
        boundary = self._finder.layout.boundary(self.handoff.tokens)
        is_whole = found.has_tail and found.longest_hit(start, boundary) >= boundary
        return is_whole or start >= self.handoff.tokens

    def ids(self, tokens: int, has_tail: bool) -> list[tuple[Namespace, list[BlockId]]]:
        """All that a hit within so many tokens can need. Naming an adapter may take long."""
        layout, found = self._finder.layout, []
        end = min(layout.boundary(tokens), layout.longest_hit(self._request.length))
        if not (self.scope or self._name_adapter()):
            return []
        for group in layout.groups:
            for part in self._finder.parts_of(group):
                if (chain := self._chain(part, end // part.tokens_per_block)) is None:
                    return []
                ids = chain.held(layout.useful(group, 0, end), part.heads)
                if has_tail:
                    tail = self._with_tail(chain, part, tokens)
                    ids += tail.held(layout.tail(group, tokens), part.heads)
                found.append((chain.cache, ids))
        return found

    def announce(self, start: int, end: int) -> Transfer | None:
        """Tells other engines that the blocks between two boundaries are on their way."""
        step = self._finder.layout.alignment
        stride = _NOTICE_STRIDE * step
        boundaries = [*range(start // stride * stride + stride, end, stride), end]
        if not (notices := self._notices(boundaries)):
            return None
        return notices[0]._start_reserve(notices[1], _NOTICE_MILLISECONDS)

    def refresh(self, tokens: int) -> None:
        """Counts the prefix that vLLM has itself as used, or the node would evict it first."""
        if tokens:
            self._finder.threads.submit(self._run, functools.partial(self._refresh, tokens))

    def _run(self, step: Callable[[], None]) -> None:
        try:
            if self.scope or self._name_adapter():
                step()
        except Exception as error:
            self._finder.connection.warn(f"a lookup failed: {error!r}")

    def _name_adapter(self) -> bool:
        if not self._request.lora:
            self.scope = self.base_scope
        elif identified := self._finder.adapters.identify(self._request.lora):
            adapter, self.adapter = identified
            self.scope = dataclasses.replace(self.base_scope, adapter=adapter)
        return self.scope is not None

    def _look_up(self) -> None:
        layout, lookups, tails = self._finder.layout, [], []
        handed = self._handed_tokens()
        for group, cached in zip(layout.groups, self._cached, strict=True):
            missing = [at for at in layout.useful(group, 0, self._limit) if not cached[at]]
            asked = []
            for part in self._finder.parts_of(group):
                if (chain := self._chain(part, len(cached))) is None:
                    return
                asked.append(_Lookup(chain, part, missing))
                if handed:
                    tail = self._with_tail(chain, part, handed)
                    tails.append(_Lookup(tail, part, layout.tail(group, handed)))
            lookups.append((cached, missing, asked))
        coming, has_failed = [cached.copy() for cached in self._cached], False
        for (cached, missing, asked), expected in zip(lookups, coming, strict=True):
            answer = _answer(asked, self._finder.connection)
            for at, is_cached, is_coming in zip(missing, answer.cached, answer.coming, strict=True):
                cached[at], expected[at] = is_cached, is_coming
            has_failed |= answer.has_failed
        ends = [_answer([tail], self._finder.connection) for tail in tails]
        found = Found(layout, self._cached)
        found.has_tail = all(all(end.cached) for end in ends)
        found.has_failed = has_failed or any(end.has_failed for end in ends)
        hit = found.longest_hit(0, self._limit)
        if coming != self._cached:
            found.restoring = Found(layout, coming).longest_hit(0, self._limit)
        if not self.found:
            self.first_hit = hit
        # The hit so far is good even if the node now falls silent.
        self.found = found
        if not handed:
            found.announced = self._ask_for_notices(hit, max(found.frontiers))

    def _handed_tokens(self) -> int:
        """The caller can say anything, so ids come only from the request's own tokens."""
        if self.handoff and not self.found:
            layout, tokens = self._finder.layout, self.handoff.tokens
            self.is_mismatched = not (
                tokens <= layout.longest_handoff(self._request.prompt_length)
                and (layout.has_partial_blocks or tokens == layout.boundary(tokens))
                and layout.boundary(tokens) <= self._limit
                and self.handoff == self.handoff_of(tokens)
            )
        return self.handoff.tokens if self.handoff and not self.is_mismatched else 0

    def _with_tail(self, chain: Chain, part: Part, tokens: int) -> Chain:
        whole = chain.up_to(tokens // part.tokens_per_block)
        return whole.extended(self._names_up_to(part, tokens)[whole.end :])

    def _refresh(self, tokens: int) -> None:
        layout = self._finder.layout
        for group in layout.groups:
            needed = group.needed(0, layout.boundary(tokens))[:_MAX_BLOCKS]
            for part in self._finder.parts_of(group):
                if needed and (chain := self._chain(part, needed.stop)):
                    for ids in in_calls(chain.held(needed, part.heads)):
                        chain.cache.start_refresh(ids)

    def _ask_for_notices(self, hit: int, frontier: int) -> int:
        step = self._finder.layout.alignment
        near = {at + n * step for at in (hit, frontier) for n in range(_NOTICE_STRIDE + 1)}
        boundaries = sorted(at for at in near if hit < at <= self._limit)
        if not boundaries or not (notices := self._notices(boundaries)):
            return 0
        pairs = zip(boundaries, notices[0].lookup(notices[1]).outcomes, strict=True)
        return max((at for at, outcome in pairs if outcome == "busy"), default=0)

    def _notices(self, boundaries: list[int]) -> tuple[Namespace, list[BlockId]] | None:
        """A notice is a reservation of a key that follows the boundary's last block."""
        part = self._finder.parts[0]
        counts = [at // part.tokens_per_block for at in boundaries]
        chain = self._chain(part, counts[-1])
        return (chain.cache, [chain.notice(count) for count in counts]) if chain else None

    def _chain(self, part: Part, count: int) -> Chain | None:
        """Of at least so many blocks, unless there is no client yet."""
        if not self.scope:
            return None
        identity = part.identity(self.scope)
        if (chain := self._chains.get(identity)) is None:
            if not (cache := self._finder.connection.namespace(identity)):
                return None
            chain = Chain(cache.with_cache_salt(self._request.cache_salt), part.heads.total)
        if chain.end < count:
            chain = self._chains[identity] = chain.extended(self.names(part, count)[chain.end :])
        return chain


class _Lookup:
    """Asks after one part of some blocks."""

    def __init__(self, chain: Chain, part: Part, positions: Iterable[int]) -> None:
        ids, self.pieces = chain.held(positions, part.heads), part.heads.length
        self.transfers = [chain.cache.start_lookup(some) for some in in_calls(ids)]


class _Answer(NamedTuple):
    # For each block, whether the node has all its pieces, and whether it has or is restoring them.
    cached: list[bool]
    coming: list[bool]
    has_failed: bool


def _answer(lookups: list[_Lookup], connection: Connection) -> _Answer:
    """Of lookups for the same blocks. It holds the scheduler's GIL, so no loop visits a piece."""
    cached: list[list[bool]] = []
    coming: list[list[bool]] = []
    has_failed = False
    for lookup in lookups:
        ok, on_its_way = list[bool](), list[bool]()
        for transfer in lookup.transfers:
            report = transfer.wait()
            connection.warn(error := report.error)
            has_failed |= bool(error) and "failed" in report.outcomes
            ok += report.ok
            on_its_way += report.on_its_way
        expected = list(map(operator.or_, ok, on_its_way)) if any(on_its_way) else ok
        cached += [ok[piece :: lookup.pieces] for piece in range(lookup.pieces)]
        coming += [expected[piece :: lookup.pieces] for piece in range(lookup.pieces)]
    return _Answer(_in_all(cached), _in_all(coming), has_failed)


def _in_all(rows: list[list[bool]]) -> list[bool]:
    return list(map(all, zip(*rows, strict=True)))
