"""Runs one command, and leaves nothing of it running."""

import contextlib
import ctypes
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


def run(
    script: str, environment: dict[str, str], seconds: float, write: Callable[[str], object]
) -> str | None:
    """Gives the reason if the script fails. `write` gets each line of its output."""
    # A process whose parent exits becomes this one's child, so none can slip away.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    others = set(_children())
    with subprocess.Popen(
        ["bash", "-euo", "pipefail", "-c", script],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    ) as process:
        reader = threading.Thread(target=_relay, args=(process.stdout, write))
        reader.start()
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return f"it did not finish in {seconds:g} seconds"
        finally:
            _end_children(others)
            reader.join()
    return f"it exited with status {status}" if status else None


def _relay(lines: Iterable[str], write: Callable[[str], object]) -> None:
    for line in lines:
        write(line)


def _end_children(spared: set[int]) -> None:
    # A second Ctrl-C must not cut this short.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    while children := set(_children()) - spared:
        for child in children:
            os.kill(child, signal.SIGKILL)
        for child in children:
            os.waitpid(child, 0)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _children() -> Iterable[int]:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(stat.parent.name)
