"""Measures kvdock beside Mooncake Store, Valkey, memcached and the machine's limits.

A row has the median of the rounds, their lowest and highest, kvdock's figure over this one, and
the system's best setting. A missed target is reported, and is no failure.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

from . import arguments, chart, isolation, report
from .measure import measure
from .scenes import SCENES, Options
from .servers import Site
from .work import CORES, MIB, CompareError, Row, Verdict, Work

Results = list[tuple[list[Row], list[Verdict]]]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/compare", description=__doc__)
    add, path, size = parser.add_argument, arguments.path, arguments.size
    add("--json", action="store_true", help="print a JSON array of rows, and the table on stderr")
    add("--chart", type=path, metavar="FILE", help="also write the figures as an SVG")
    add("--only", type=arguments.pattern, metavar="PATTERN", help="the works whose names match")
    add("--list", action="store_true", help="print the works' names, and measure nothing")
    add("--rounds", type=arguments.count, default=5, help="measurements of each (default 5)")
    add("--seconds", type=arguments.positive, default=0.3, help="length of each (default 0.3)")
    add(
        "--working-set",
        type=size,
        default=max(512, 32 * CORES) * MIB,
        metavar="SIZE",
        help="bytes of distinct blocks (default 512MiB); a run needs about 9 times that in memory",
    )
    add("--trace", type=path, metavar="FILE", help="also replay these JSON lines of `hash_ids`")
    add(
        "--trace-memory",
        type=size,
        default=160 * MIB,
        metavar="SIZE",
        help="each server's memory for the trace (default 160MiB, about 10,000 blocks)",
    )
    add(
        "--flash",
        type=path,
        metavar="DIR",
        help="keep the flash file in DIR and not under target; without --only, measure flash alone",
    )
    add("--shm", action="store_true", help="short for --only '^local', which has stores too")
    given = parser.parse_args()
    if given.working_set < 16 * MIB * CORES:
        parser.error(f"--working-set must be at least {16 * CORES}MiB on {CORES} cores")
    if given.trace and not given.trace.is_file():
        parser.error(f"there is no file {given.trace}")
    for folder in (given.flash, given.chart and given.chart.parent):
        if folder and not folder.is_dir():
            parser.error(f"there is no directory {folder}")
    if not given.only and (groups := ["^flash"] * bool(given.flash) + ["^local"] * given.shm):
        given.only = arguments.pattern("|".join(groups))
    return given


def run(given: argparse.Namespace) -> Results:
    def is_wanted(work: Work) -> bool:
        return bool(given.only.search(work.name)) if given.only else work.is_default

    flash = given.flash or Path(os.environ["CARGO_TARGET_DIR"])
    options = Options(given.working_set, flash, given.trace, given.trace_memory)
    results: Results = []
    for scene in SCENES:
        with ExitStack() as stack:
            for trial in scene(Site(stack), options):
                works = list(filter(is_wanted, trial.works))
                if given.list:
                    print(*(f"{work.name}\n" for work in works), sep="", end="")
                elif works:
                    measured = measure(replace(trial, works=works), given.rounds, given.seconds)
                    for work in works:
                        rows = [row for row in measured if row.work == work.name]
                        results.append((rows, work.target(rows)))
                        output = sys.stderr if given.json else sys.stdout
                        print(report.table(*results[-1]), end="\n\n", file=output, flush=True)
    return results


def main() -> None:
    given, started = parse(), time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    isolation.enter_loopback_namespace()
    if not given.trace and not given.only:
        print("compare: the trace is left out; name one with --trace", file=sys.stderr)
    results = run(given)
    if given.list:
        return
    if not results:
        raise CompareError("no work matches; see --list, and give the trace's works a --trace")
    met = [verdict.met for _, verdicts in results for verdict in verdicts]
    summary = f"{sum(met)} of {len(met)} targets met, in {time.monotonic() - started:.0f} s"
    print(summary, file=sys.stderr if given.json else sys.stdout)
    if given.json:
        objects = [
            {**asdict(row), "targets": list(map(asdict, verdicts if row.role == "own" else []))}
            for rows, verdicts in results
            for row in rows
        ]
        print(json.dumps(objects, indent=1))
    if given.chart:
        given.chart.write_text(chart.svg([rows for rows, _ in results]), encoding="utf-8")


if __name__ == "__main__":
    try:
        main()
    except (CompareError, subprocess.CalledProcessError, OSError) as error:
        sys.exit(f"compare: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
