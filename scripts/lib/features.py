"""Lints each combination of the links' features, or checks that absent ones are refused."""

import argparse
import subprocess
import sys
from pathlib import Path

# Other crates only pass the features on, so they are linted with all and with none. `spdk` is left
# to the profile of that name.
COMBINATIONS = [
    [
        "--workspace",
        "--features=kvdock-tests/rdma,kvdock-tests/doca-double,kvdock-sim/fault-points",
    ],
    ["--package=kvdock-links", "--features=rdma"],
    ["--package=kvdock-links", "--features=doca-double"],
]
# Each asks for something that a default build lacks, and the refusal must name what it has.
ABSENT = [
    ("kvdock bench --link rdma", "tcp"),
    ("kvdock bench --link doca", "tcp"),
    ("kvdockd --links rdma", "tcp"),
    ("kvdockd --doca-device 03:00.0", "tcp"),
    ("kvdockd --io spdk", "io_uring"),
    ("kvdockd --flash Nvme0n1 --spdk-config spdk.json", "io_uring"),
]


def lint() -> None:
    for chosen in COMBINATIONS:
        command = ["cargo", "clippy", "--locked", "--all-targets", *chosen]
        subprocess.run([*command, "--", "--deny", "warnings"], check=True)


def check_refusals(programs: Path) -> None:
    for command, alternative in ABSENT:
        program, *arguments = command.split()
        ran = subprocess.run([str(programs / program), *arguments], capture_output=True, text=True)
        if ran.returncode != 2 or alternative not in ran.stderr:
            sys.exit(f"{command} was not refused by name: {ran.stderr}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--absent", type=Path, metavar="DIR", help="a default build's programs")
    if programs := parser.parse_args().absent:
        check_refusals(programs)
    else:
        lint()
