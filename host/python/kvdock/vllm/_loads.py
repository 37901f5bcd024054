"""Decides how much of a request to load, and when."""

import math
import time
from concurrent.futures import wait

from ._attempts import Attempt
from ._costs import Costs
from ._insides.cache import Pool
from ._lookup import Finder, Search
from ._messages import Job
from ._metrics import Tally
from ._settings import RareWarning, Settings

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
        self._warn = RareWarning("kvdock did not get a prompt from its prefill engine: %s")

    def loadable_tokens(self, attempt: Attempt, search: Search) -> int | None:
        """`None` while it is better to wait: for the lookup, a save, a restore or another load."""
        start, limit = attempt.local_tokens, self._layout.longest_hit(attempt.request.length)
        if start >= limit and not search.handoff:
            return 0
        if self._follows_a_load(attempt):
            return None
        is_done, waited = self._ask(attempt, search)
        found = search.found
        end = found.longest_hit(start, limit) if found else start
        if search.handoff and search.has_handoff(start):
            # A decode engine is not meant to prefill, even if that would be faster.
            return max(end, search.handoff.tokens) - start
        is_in_time = waited < self._settings.lookup_timeout
        is_announced = is_in_time and found is not None and found.announced > end
        if (
            is_announced
            or self._awaits_a_handoff(search, is_done, waited)
            or self._awaits_a_restore(attempt, search, end, waited)
        ):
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

    def _awaits_a_handoff(self, search: Search, is_done: bool, waited: float) -> bool:
        """A node that does not answer is not waited for."""
        has_failed = search.found.has_failed if search.found else is_done
        is_coming = search.handoff is not None and not (search.is_mismatched or has_failed)
        return is_coming and waited < self._settings.handoff_timeout

    def _awaits_a_restore(self, attempt: Attempt, search: Search, end: int, waited: float) -> bool:
        """The cold tier is waited for while it brings tokens faster than they could be computed."""
        if not search.found or search.found.restoring <= end:
            return False
        timeout = self._settings.lookup_timeout
        arrived = max(end - max(search.first_hit, attempt.local_tokens), 0)
        saved = self.costs.prefill_seconds(arrived) or 0
        to_gain = self.costs.prefill_seconds(search.found.restoring - end) or timeout
        return waited < saved + min(to_gain, timeout)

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

    def _ask(self, attempt: Attempt, search: Search) -> tuple[bool, float]:
        """Whether the lookup has ended, and the seconds that the request has waited."""
        if attempt.asked_at is None:
            attempt.asked_at = time.monotonic()
            if self._grace > 0:
                wait([search.lookup], self._grace)
                self._grace -= time.monotonic() - attempt.asked_at
        return search.lookup.done(), time.monotonic() - attempt.asked_at

    def start(self, attempt: Attempt, search: Search, tokens: int) -> None:
        """The request has its blocks, and `tokens` of them are to be loaded."""
        self._tally.add(hit_tokens=tokens, skipped_loads=attempt.is_too_slow)
        if not attempt.hints.release:
            search.refresh(attempt.local_tokens)
        self._count_handoff(attempt, search)
        handed = search.handoff.tokens if search.handoff and not search.is_mismatched else 0
        if not tokens or not search.scope:
            return
        request, start, runs = attempt.request, attempt.local_tokens, []
        tables, end = self._pool.tables(request), start + tokens
        for group in self._layout.groups:
            needed = group.needed(start, end)
            blocks = {at: tables[group.number][at] for at in needed}
            # The null block stands for those that the request will not read, and must stay empty.
            real = {at: block for at, block in blocks.items() if block != self._pool.null_block}
            # vLLM may take fewer tokens than it was offered, and they are still in these blocks.
            is_partial = self._layout.boundary(handed) < end <= handed
            named = handed if is_partial else needed.stop * group.tokens_per_block
            runs.append(search.run_of(group, real, named))
        has_budget = self._settings.skip_slow_loads and not search.has_handoff(start)
        seconds = self.costs.budget(tokens) if has_budget else math.inf
        job = Job(request.id, search.scope, search.adapter, request.cache_salt, runs, seconds)
        self._unstarted.append(job)
        if first_block := self._pool.prefix_hash(request, start):
            self._leaders[first_block] = attempt

    def _count_handoff(self, attempt: Attempt, search: Search) -> None:
        if search.has_handoff(attempt.local_tokens):
            self._tally.count("handoffs", "received")
        elif search.is_mismatched:
            self._tally.count("handoffs", "mismatched")
            self._warn("the two differ in the prompt, the salt, the model or how they store blocks")
        elif search.handoff:
            self._tally.count("handoffs", "missed")
            self._warn("the node did not answer, or did not have it all within handoff_timeout")

    def take_unstarted(self) -> list[Job]:
        self._leaders = {key: one for key, one in self._leaders.items() if one.request.is_loading}
        jobs, self._unstarted, self._grace = self._unstarted, [], _GRACE_SECONDS
        return jobs
