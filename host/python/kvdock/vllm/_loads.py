"""Decides how much of a request to load, and when."""

import math
import time
from concurrent.futures import wait

from ._attempts import Attempt
from ._costs import Costs
from ._insides.cache import Pool
from ._lookup import Finder, Search
from ._messages import Job, Run
from ._metrics import Tally
from ._settings import Settings

# A lookup that is all but done is worth this much of each step, since missing it costs a step.
_GRACE_SECONDS = 0.001


class Loads:
    def __init__(self, finder: Finder, pool: Pool, settings: Settings, tally: Tally) -> None:
        self._layout, self._parts, self._pool = finder.layout, finder.parts, pool
        self._settings, self._tally, self.costs = settings, tally, Costs()
        self._groups = {group.number: group for group in self._layout.groups}
        # Each load under way, by vLLM's hash of its first block.
        self._leaders: dict[bytes | None, Attempt] = {}
        self._unstarted: list[Job] = []
        self._grace = _GRACE_SECONDS

    def loadable_tokens(self, attempt: Attempt, search: Search) -> int | None:
        """`None` while it is better to wait: for the lookup, a save, a restore or another load."""
        start, limit = attempt.local_tokens, self._layout.longest_hit(attempt.request.length)
        if start >= limit:
            return 0
        if self._follows_a_load(attempt):
            return None
        is_done = self._has_answer(attempt, search)
        found = search.found
        end = found.longest_hit(start, limit) if found else start
        is_in_time = time.monotonic() < attempt.give_up_at
        is_announced = is_in_time and found is not None and found.announced > end
        if is_announced or self._awaits_a_restore(attempt, search, end):
            if is_done:
                search.start()
            return None
        if is_in_time and not is_done:
            return None
        size = max(
            len(self._groups[part.group].needed(start, end)) * part.block_bytes
            for part in self._parts
        )
        is_slower = self.costs.is_load_slower(size, end - start)
        attempt.is_too_slow = is_slower and self._settings.skip_slow_loads
        return 0 if attempt.is_too_slow else end - start

    def _awaits_a_restore(self, attempt: Attempt, search: Search, end: int) -> bool:
        """The cold tier is waited for while it brings tokens faster than they could be computed."""
        if not search.found or search.found.restoring <= end:
            return False
        timeout = self._settings.lookup_timeout
        arrived = max(end - max(search.first_hit, attempt.local_tokens), 0)
        saved = self.costs.prefill_seconds(arrived) or 0
        to_gain = self.costs.prefill_seconds(search.found.restoring - end) or timeout
        return time.monotonic() < attempt.give_up_at - timeout + saved + min(to_gain, timeout)

    def _follows_a_load(self, attempt: Attempt) -> bool:
        """Requests with one prefix load it once: the others then find it in vLLM's own cache."""
        if attempt.leader and attempt.leader.request.is_loading:
            return True
        leader = self._leaders.get(self._pool.prefix_hash(attempt.request, attempt.local_tokens))
        # If the last wait brought nothing, vLLM's own cache cannot serve this part.
        is_worth_it = self._pool.is_caching and attempt.local_tokens > attempt.waited_at
        if leader and leader.request.is_loading and is_worth_it:
            attempt.leader, attempt.waited_at = leader, attempt.local_tokens
            return True
        attempt.leader = None
        return False

    def _has_answer(self, attempt: Attempt, search: Search) -> bool:
        if attempt.give_up_at == math.inf:
            started = time.monotonic()
            attempt.give_up_at = started + self._settings.lookup_timeout
            if self._grace > 0:
                wait([search.lookup], self._grace)
                self._grace -= time.monotonic() - started
        return search.lookup.done()

    def start(self, attempt: Attempt, search: Search, tokens: int) -> None:
        """The request has its blocks, and `tokens` of them are to be loaded."""
        self._tally.add(hit_tokens=tokens, skipped_loads=attempt.is_too_slow)
        search.refresh(attempt.local_tokens)
        if not tokens or not search.scope:
            return
        request, start, runs = attempt.request, attempt.local_tokens, []
        tables = self._pool.tables(request)
        for group in self._layout.groups:
            needed = group.needed(start, start + tokens)
            blocks = {at: tables[group.number][at] for at in needed}
            # The null block stands for those that the request will not read, and must stay empty.
            real = {at: block for at, block in blocks.items() if block != self._pool.null_block}
            runs.append(Run(group.number, search.names(group, needed.stop), real))
        seconds = self.costs.budget(tokens) if self._settings.skip_slow_loads else math.inf
        self._unstarted.append(Job(request.id, search.scope, search.adapter, runs, seconds))
        self._leaders[self._pool.prefix_hash(request, start)] = attempt

    def take_unstarted(self) -> list[Job]:
        self._leaders = {key: one for key, one in self._leaders.items() if one.request.is_loading}
        jobs, self._unstarted, self._grace = self._unstarted, [], _GRACE_SECONDS
        return jobs
