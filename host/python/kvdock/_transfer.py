"""Calls that run in the background."""

import itertools
import math
import time
from typing import Generic, TypeVar

from . import _native
from ._native import Report

Tag = TypeVar("Tag")

# Python handles Ctrl-C only between native calls.
_SIGNAL_CHECK_SECONDS = 0.05


class Transfer:
    """A call in progress. It keeps its buffers referenced until it is done, even if it is dropped.

    Leave the buffers alone until then.
    """

    def __init__(self, call: _native.Transfer) -> None:
        self._state: _native.Transfer | Report = call
        self._is_queued = False

    def done(self) -> bool:
        """Whether `wait` would return at once."""
        return self._report_within(0) is not None

    def wait(self, timeout: float | None = None) -> Report:
        """The report. After `timeout` seconds, raises TimeoutError and lets the call go on."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            left = max(0, deadline - time.monotonic())
            if (report := self._report_within(min(left, _SIGNAL_CHECK_SECONDS))) is not None:
                return report
            if left <= _SIGNAL_CHECK_SECONDS:
                raise TimeoutError("the transfer is not done yet")

    def cancel(self) -> Report:
        """Ends the call now. Its unfinished blocks fail, though a store of one may take effect."""
        if isinstance(state := self._state, _native.Transfer):
            state.cancel()
            self._report_within(math.inf)
        return self.wait()

    def _report_within(self, seconds: float) -> Report | None:
        if isinstance(state := self._state, Report):
            return state
        if (report := state.wait(seconds)) is not None:
            # This lets go of the buffers.
            self._state = report
        return report


class CompletionQueue(Generic[Tag]):
    """Collects transfers as they finish, behind one descriptor for `select`, `poll` or asyncio."""

    def __init__(self) -> None:
        self._queue = _native.Queue()
        self._tickets = itertools.count()
        self._waiting: dict[int, tuple[Tag, Transfer]] = {}

    def fileno(self) -> int:
        """Readable while `drain` has something to give."""
        return self._queue.fileno()

    def add(self, transfer: Transfer, tag: Tag) -> None:
        """Watches a transfer. Each can be added to one queue, once."""
        if transfer._is_queued:
            raise ValueError("the transfer is on a queue already")
        transfer._is_queued = True
        ticket = next(self._tickets)
        self._waiting[ticket] = (tag, transfer)
        if isinstance(state := transfer._state, Report):
            self._queue.push(ticket)
        else:
            state.announce(self._queue, ticket)

    def drain(self) -> list[tuple[Tag, Report]]:
        """The tag and report of each transfer that has finished since the last call."""
        finished = [self._waiting.pop(ticket) for ticket in self._queue.drain()]
        return [(tag, transfer.wait()) for tag, transfer in finished]

    def cancel_all(self) -> None:
        """Ends every transfer now. They can still be drained."""
        for _, transfer in list(self._waiting.values()):
            transfer.cancel()
