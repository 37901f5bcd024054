"""The `kvdock`, `kvdockd` and `kvdock-sim` commands."""

import signal
import sys

from . import _native


def kvdock() -> int:
    _leave_signals_to_the_command()
    return _native.run_command(sys.argv)


def kvdockd() -> int:
    _leave_signals_to_the_command()
    return _native.run_node(sys.argv)


def kvdock_sim() -> int:
    _leave_signals_to_the_command()
    return _native.run_simulator(sys.argv)


def _leave_signals_to_the_command() -> None:
    """Python would only act on Ctrl-C once the command had returned."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
