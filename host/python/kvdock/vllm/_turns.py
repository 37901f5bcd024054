"""Deals a mover's slots out among its jobs, so that a short job does not wait for a long one."""

import threading
import time
from dataclasses import dataclass, field
from queue import SimpleQueue

from ._staging import Slot

# A job gives way to shorter ones that come within the time it would take at this rate. Later ones
# wait for it, so it cannot starve.
_PATIENT_BYTES_A_SECOND = 100e6


@dataclass(eq=False)
class Claim:
    """One job's use of the slots."""

    due: float
    # Its share of the time in which it had slots. Waiting for other jobs says nothing of the node.
    seconds: float = 0
    held: int = 0
    dealt: SimpleQueue[Slot] = field(default_factory=SimpleQueue)

    @classmethod
    def of(cls, size: int) -> "Claim":
        return cls(time.monotonic() + size / _PATIENT_BYTES_A_SECOND)


class Turns:
    def __init__(self, slots: list[Slot], most_for_a_job: int) -> None:
        self._free, self._most, self._lock = slots, most_for_a_job, threading.Lock()
        self._waiting: list[Claim] = []
        self._holders: dict[Slot, Claim] = {}
        self._charged = time.monotonic()

    def take(self, claim: Claim) -> Slot:
        with self._lock:
            self._charge()
            self._waiting.append(claim)
            self._deal()
        return claim.dealt.get()

    def give_back(self, slot: Slot) -> None:
        with self._lock:
            self._charge()
            self._holders.pop(slot).held -= 1
            self._free.append(slot)
            self._deal()

    def _deal(self) -> None:
        while self._free and (able := [one for one in self._waiting if one.held < self._most]):
            claim, slot = min(able, key=lambda one: one.due), self._free.pop()
            self._waiting.remove(claim)
            self._holders[slot] = claim
            claim.held += 1
            claim.dealt.put(slot)

    def _charge(self) -> None:
        before, self._charged = self._charged, time.monotonic()
        for claim in self._holders.values():
            claim.seconds += (self._charged - before) / len(self._holders)
