"""What every system is asked to do, and what each must offer to be measured."""

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
CORES = len(os.sched_getaffinity(0))

T = TypeVar("T")


class CompareError(Exception):
    """A measurement could not be made, or would not be fair."""


@dataclass(frozen=True)
class Work:
    op: str
    block_size: int
    working_set: int

    @property
    def name(self) -> str:
        verb = {"get": "load", "put": "store"}[self.op]
        unit, suffix = (MIB, "MiB") if self.block_size >= MIB else (KIB, "KiB")
        return f"{verb} {self.block_size // unit} {suffix}"

    @property
    def depths(self) -> list[int]:
        """Blocks that one client has in flight: one, and more where that is under 4 MiB."""
        return sorted({1, max(1, MIB // self.block_size), max(1, 4 * MIB // self.block_size)})


@dataclass(frozen=True)
class Setting:
    """One way to run a system. `measure` takes seconds and gives bytes a second."""

    label: str
    measure: Callable[[float], float]


class System(Protocol):
    name: str

    def settings(self, work: Work) -> list[Setting]:
        """Readies the system for `work`, and lists the settings worth trying."""


@contextmanager
def server(command: list[str], log: Path, ready: Callable[[], T | None]) -> Iterator[T]:
    """Runs a server, and gives what `ready` returns once that is something."""
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=log.parent)
    try:
        deadline = time.monotonic() + 60
        while (found := ready()) is None:
            if process.poll() is not None or time.monotonic() > deadline:
                raise CompareError(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.05)
        yield found
    finally:
        process.kill()
        process.wait()
