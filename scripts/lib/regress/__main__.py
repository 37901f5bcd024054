"""Runs a profile's gates, and writes their results and logs to a folder."""

import argparse
import dataclasses
import os
import sys
import tempfile
import time
from pathlib import Path

from .gate import TARGET
from .profiles import PROFILES, TOOL_PATHS
from .runner import Runner


def main() -> int:
    epilog = "Exit status: 0 no gate failed, 1 one did or none ran, 2 refused, 130 interrupted."
    parser = argparse.ArgumentParser(prog="scripts/regress", description=__doc__, epilog=epilog)
    parser.add_argument("--profile", required=True, choices=PROFILES)
    parser.add_argument(
        "--output", type=Path, metavar="DIR", help="new or empty (default: under target/regress)"
    )
    parser.add_argument("--offline", action="store_true", help="install and download nothing")
    parser.add_argument(
        "--only", metavar="GATE", action="append", help="leave the other gates not run"
    )
    parser.add_argument("--strict", action="store_true", help="fail each gate that cannot run")
    parser.add_argument(
        "--excuse",
        metavar="GATE",
        action="append",
        default=[],
        help="with --strict: this machine may lack what the gate needs, and leave it not run",
    )
    arguments = parser.parse_args()

    profile = PROFILES[arguments.profile]
    names = [gate.name for gate in profile.gates]
    only, excused = set(arguments.only or []), set(arguments.excuse)
    if unknown := (only | excused) - set(names):
        parser.error(f"there is no gate {unknown.pop()!r}; this profile has {', '.join(names)}")
    if only:
        only |= {gate.after for gate in profile.gates if gate.name in only}
        excused |= set(names) - only
        left_out = (lambda: "it was not asked for",)
        gates = [
            g if g.name in only else dataclasses.replace(g, needs=left_out, after=None)
            for g in profile.gates
        ]
        profile = dataclasses.replace(profile, gates=gates)
    try:
        output = make_output(arguments.output, arguments.profile)
    except OSError as error:
        parser.error(f"cannot use the output folder: {error}")
    os.environ["PATH"] = os.pathsep.join([*TOOL_PATHS, os.environ["PATH"]])
    required = frozenset(names) - excused if arguments.strict else frozenset()
    return Runner(output, arguments.offline, required).run(arguments.profile, profile)


def make_output(asked: Path | None, profile: str) -> Path:
    if asked is None:
        (parent := Path(TARGET, "regress")).mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime(f"{profile}-%Y%m%d-%H%M%S-"), dir=parent))
    output = Path(os.environ.get("KVDOCK_CALLER_DIR", "."), asked).resolve()
    output.mkdir(parents=True, exist_ok=True)
    if any(output.iterdir()):
        raise FileExistsError(
            f"{str(output)!r} has been used; give a new one, so that runs do not mix"
        )
    return output


if __name__ == "__main__":
    sys.exit(main())
