"""What a driver is told, and what it answers."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Job:
    # fill, verify, load, store, lookup, or in Python replay.
    op: str
    block_size: int
    # The numbers of this client's blocks.
    first: int = 0
    count: int = 0
    batch: int = 1
    seconds: float = 0
    # The least seconds from the start of one call to that of the next.
    period: float = 0
    # These two are for the Python driver alone.
    pieces: int = 1
    trace: str = ""


@dataclass
class Done:
    # In a replay, the hits.
    blocks: int = 0
    seconds: float = 0
    # Of each lookup, in seconds.
    latencies: list[float] = field(default_factory=list)
