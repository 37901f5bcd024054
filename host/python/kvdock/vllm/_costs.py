"""Weighs a load against computing the same tokens, from how long each has lately taken."""

import math
import time

from ._messages import Timing

# A smaller step is mostly fixed cost or decoding, and says little about prefill.
_LEAST_PREFILL_TOKENS = 256
# A skipped load measures nothing, so a bad figure must expire for loads to be tried again.
_LOAD_MEMORY_SECONDS = 30
# Below this, giving up on a load risks more than it can save.
_LEAST_BUDGET_SECONDS = 0.25


class _Rate:
    """Seconds for each unit of work. Larger and later samples count for more."""

    def __init__(self, lifetime: float) -> None:
        self._lifetime = lifetime
        self._work = self._seconds = 0.0
        self._expires = -math.inf

    def record(self, work: int, seconds: float) -> None:
        kept = 0.7 if time.monotonic() < self._expires else 0
        self._work, self._seconds = self._work * kept + work, self._seconds * kept + seconds
        self._expires = time.monotonic() + self._lifetime

    def seconds_for(self, work: int) -> float | None:
        return work * self._seconds / self._work if time.monotonic() < self._expires else None


class Costs:
    def __init__(self) -> None:
        self._prefill, self._load = _Rate(math.inf), _Rate(_LOAD_MEMORY_SECONDS)
        self._last_step_end = 0.0

    def record_step(self, timing: Timing | None) -> None:
        now = time.monotonic()
        if timing and timing.tokens >= _LEAST_PREFILL_TOKENS:
            # A step may be planned while the one before is still running.
            self._prefill.record(timing.tokens, now - max(timing.started, self._last_step_end))
        self._last_step_end = now

    def record_load(self, size: int, seconds: float) -> None:
        self._load.record(max(size, 1), seconds)

    def is_load_slower(self, size: int, tokens: int) -> bool:
        load, prefill = self._load.seconds_for(size), self._prefill.seconds_for(tokens)
        return load is not None and prefill is not None and load > prefill

    def prefill_seconds(self, tokens: int) -> float | None:
        return self._prefill.seconds_for(tokens)

    def budget(self, tokens: int) -> float:
        """How long a load of `tokens` may take."""
        prefill = self._prefill.seconds_for(tokens)
        return math.inf if prefill is None else max(prefill, _LEAST_BUDGET_SECONDS)
