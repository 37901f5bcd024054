"""Follows which of each request's KV is known to be right.

vLLM puts a block in its own cache as soon as it schedules the step that fills it. It learns that
the step went wrong only from the step's output, or never: another connector's load may have failed,
a worker may have faulted, or the request may have been preempted before the step was sent. So KV
counts as right only once vLLM has accepted the output that it led to. What is never accepted is
taken out of vLLM's own cache, where a later request would find it and save it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ._hints import Hints
from ._insides.cache import Pool
from ._insides.request import Request
from ._lookup import Search


@dataclass(eq=False)
class Attempt:
    """A request, from when it last had no blocks until it ends or is preempted."""

    request: Request
    preemptions: int
    hints: Hints
    # `None` while the request may not use the cache.
    search: Search | None = None
    # When vLLM first asked what there is to load.
    asked_at: float | None = None
    is_too_slow: bool = False
    # What vLLM's own cache had when this last waited for another request's load.
    waited_at: int = -1
    leader: "Attempt | None" = None
    # There is one load. vLLM asks again after a failure, and would do so for ever.
    is_admitted: bool = False
    local_tokens: int = 0
    # The blocks that it began with, which include all that any connector loaded for it.
    first_blocks: set[int] = field(default_factory=set)
    # Where its first step began, and where its last ends.
    start: int | None = None
    scheduled: int = 0
    # Zero until a step has been accepted, which also vouches for all that came before that step.
    accepted: int = 0
    is_spoiled: bool = False
    is_finished: bool = False

    @property
    def is_preempted(self) -> bool:
        return self.preemptions != self.request.preemptions

    @property
    def vouched(self) -> int:
        """The tokens that are right, or that the attempt which computed them answers for."""
        return max(self.accepted, self.local_tokens)


class Attempts:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._live: dict[str, Attempt] = {}
        # Those with a step whose output has not been read, and those that have just stopped.
        self._unreviewed: dict[Attempt, None] = {}
        self._spoiled: set[Attempt] = set()

    def __len__(self) -> int:
        return len(self._live)

    def __iter__(self) -> Iterator[Attempt]:
        return iter(list(self._live.values()))

    def get(self, request_id: str) -> Attempt | None:
        return self._live.get(request_id)

    def open(self, request: Request, hints: Hints) -> Attempt:
        attempt = self._live[request.id] = Attempt(request, request.preemptions, hints)
        if request.is_shifted:
            self._spoil(attempt)
        return attempt

    def note_blocks(self, attempt: Attempt) -> None:
        """The request has its blocks, and has not run yet."""
        attempt.first_blocks = {
            block for own in self._pool.tables(attempt.request) for block in own
        }
        if any(self._builds_on(attempt, spoiled) for spoiled in self._spoiled):
            self._spoil(attempt)

    def note_step(self, attempt: Attempt, tokens: int) -> None:
        if attempt.start is None:
            attempt.start = attempt.request.scheduled
        attempt.scheduled = attempt.request.scheduled + tokens
        self._unreviewed[attempt] = None

    def review(self, failed_blocks: set[int]) -> list[Attempt]:
        """After vLLM has read an output. Gives the attempts that it may have bearing on."""
        reviewed = list(self._unreviewed)
        for attempt in reviewed:
            has_failed = not attempt.first_blocks.isdisjoint(failed_blocks)
            if (has_failed or attempt.request.has_nans) and not attempt.is_spoiled:
                self._spoil(attempt)
                self._disown(attempt)
        for attempt in reviewed:
            processed = attempt.request.processed
            if attempt.is_spoiled or attempt.is_preempted:
                continue
            if attempt.start is not None and processed > attempt.start:
                attempt.accepted = processed
                attempt.first_blocks.clear()
            if processed >= attempt.request.scheduled:
                del self._unreviewed[attempt]
        return reviewed

    def stop(self, attempt: Attempt) -> None:
        """vLLM is still reading the last output, so a review must follow before it is closed."""
        attempt.is_finished = True
        self._unreviewed[attempt] = None
        del self._live[attempt.request.id]

    def close(self, attempt: Attempt) -> None:
        self._disown(attempt)
        self._unreviewed.pop(attempt, None)
        self._spoiled.discard(attempt)
        if self._live.get(attempt.request.id) is attempt:
            del self._live[attempt.request.id]

    def _spoil(self, attempt: Attempt) -> None:
        attempt.is_spoiled = True
        self._spoiled.add(attempt)

    def _disown(self, attempt: Attempt) -> None:
        """Takes what has not been accepted out of vLLM's cache, and from those who took it up."""
        if attempt.start is None:
            # A load that has ended is cached before its request runs, and vLLM has checked it.
            return
        # A step that a preemption undoes is never shown to a connector.
        end = attempt.request.length if attempt.is_preempted else attempt.scheduled
        if self._pool.forget(attempt.request, attempt.vouched, end):
            for heir in self._heirs(attempt, self._live.values()):
                self._spoil(heir)

    def _heirs(self, attempt: Attempt, others: Iterable[Attempt]) -> list[Attempt]:
        fresh = (other for other in others if other.first_blocks and other is not attempt)
        return [other for other in fresh if self._builds_on(other, attempt)]

    def _builds_on(self, heir: Attempt, attempt: Attempt) -> bool:
        """Whether the heir's hit in vLLM's cache reaches into what the attempt cannot vouch for."""
        at = attempt.vouched
        own, theirs = (self._pool.prefix_hash(each.request, at) for each in (heir, attempt))
        return heir.local_tokens > at and own == theirs
