"""Tells the node what requests have asked for their blocks, in order, on a thread of its own."""

import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from .. import BlockId, Namespace, Report
from ._attempts import Attempt
from ._chain import in_calls
from ._lookup import Search
from ._metrics import Tally
from ._settings import RareWarning

_MOST_WAITING = 1024
# The node keeps a handoff's blocks for so long, since the decode engine may have a queue.
_HANDOFF_SECONDS = 30

_Call = Callable[[Namespace, list[BlockId]], Report]


class Retention:
    def __init__(self, tally: Tally) -> None:
        self._tally, self._thread = tally, ThreadPoolExecutor(1, "kvdock-hints")
        self._waiting = deque[tuple[str, Future[str | None]]]()
        self._warn = RareWarning("kvdock could not apply a request's hint %s")

    def begin(self, attempt: Attempt) -> None:
        """The request has arrived, and may now wait long for its turn."""
        if attempt.hints.prefetch:
            self._submit("prefetch", attempt, attempt.request.length - 1, Namespace.prefetch)

    def end(self, attempt: Attempt) -> None:
        """The request has ended. A retention also covers the blocks that are still being saved."""
        hints, tokens = attempt.hints, attempt.vouched
        if release := hints.release:
            whole = max(tokens, attempt.request.prompt_length)
            self._submit("release", attempt, whole, lambda of, ids: of.release(ids, *release))
        if retain := hints.retain:
            self._submit("retain", attempt, tokens, _retaining(*retain))
        if pin := hints.pin:
            pinned = min(pin.tokens, tokens)
            self._submit("pin", attempt, pinned, lambda of, ids: of.pin(ids, pin.session_id))

    def keep_handoff(self, attempt: Attempt, tokens: int) -> None:
        self._submit("handoff", attempt, tokens, _retaining(_HANDOFF_SECONDS, uuid.uuid4().hex))

    def _submit(self, name: str, attempt: Attempt, tokens: int, call: _Call) -> None:
        if not attempt.search:
            self._count(name, "the request does not use the cache")
        elif len(self._waiting) >= _MOST_WAITING:
            self._count(name, "too many hints are waiting for the node")
        else:
            done = self._thread.submit(_apply, attempt.search, tokens, name == "handoff", call)
            self._waiting.append((name, done))

    def collect(self) -> None:
        """Counts the calls that have ended. Only a step carries figures to the metrics."""
        while self._waiting and self._waiting[0][1].done():
            name, done = self._waiting.popleft()
            error = done.exception()
            self._count(name, repr(error) if error else done.result())

    def _count(self, name: str, error: str | None) -> None:
        self._warn(error and f"{name!r}: {error}")
        if error or name != "handoff":
            self._tally.count("hints", name, "failed" if error else "applied")

    def is_pending(self) -> bool:
        return bool(self._waiting)

    def shutdown(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def _retaining(seconds: float, session_id: str) -> _Call:
    return lambda cache, ids: cache.retain(ids, seconds, session_id)


def _apply(search: Search, tokens: int, has_tail: bool, call: _Call) -> str | None:
    """Gives the cause if it fails."""
    if not (blocks := search.ids(tokens, has_tail)):
        return "the request does not use the cache, or there is no client of the node"
    for cache, ids in blocks:
        # A release ends its session even with no blocks.
        for some in list(in_calls(ids)) or [[]]:
            report = call(cache, some)
            # A block that is still being stored is no failure.
            if report.error and set(report.outcomes) - {"ok", "absent"} != {"busy"}:
                return report.error
    return None
