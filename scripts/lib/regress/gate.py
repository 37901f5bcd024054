"""A check, and what came of it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

TARGET = os.environ.get("CARGO_TARGET_DIR", "target")
Status = Literal["passed", "failed", "not_run"]
# Gives the reason that a gate cannot run here, or nothing.
Need = Callable[[], str | None]


def install_wheel(python: str) -> str:
    """Python's tests run against the built wheel, and not the source tree."""
    flags = "--quiet --no-index --no-deps --force-reinstall"
    return f'"{python}" -m pip install {flags} "$TARGET"/wheels/*.whl'


@dataclass(frozen=True)
class Gate:
    name: str
    # Run by bash from the repository's root, with `pipefail`, stopping at the first failure.
    script: str
    minutes: float = 10
    needs: tuple[Need, ...] = ()
    # The gate that makes what this one uses.
    after: str | None = None


@dataclass(frozen=True)
class Profile:
    gates: list[Gate]
    # The sets of tools that scripts/lib/install.sh installs for it.
    tools: tuple[str, ...] = ()
    # Without this the profile is refused, since emulation would prove something else.
    hardware: tuple[Need, ...] = field(default=())


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    reason: str | None = None
    seconds: float = 0
    log: str | None = None
