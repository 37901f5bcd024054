"""Measures one tenant's loads alone, and while another floods the node with stores.

With `--apart`, as root, the node has one shard on a core of its own, and the quiet tenant never
waits for the flooder's threads. That is as if each had its own machine.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from compare import servers
from compare.servers import Site
from compare.work import MIB, CompareError

ROUNDS = 7
QUIET = "bench --op=get --block-size=256KiB --batch=4 --working-set=64MiB --threads=1 --seconds=1.5"
# Four times the node's memory, so that every store evicts.
FLOOD = "bench --op=put --block-size=1MiB --batch=8 --working-set=1GiB --threads=4 --seconds=60"
LOUD = ("loud", "louder")


class Case(NamedTuple):
    floods: int
    # Each flooding tenant's `--rate`, where 0 is none.
    rate: str = "0"
    # The first also erases, again and again.
    erases: bool = False


CASES = {
    "alone": Case(0),
    "no limit": Case(1),
    "two floods": Case(2),
    "with erases": Case(1, erases=True),
    "rate 500MiB": Case(1, "500MiB"),
    "rate 100MiB": Case(1, "100MiB"),
}


class Node:
    def __init__(self, site: Site, is_apart: bool, link: str) -> None:
        server = servers.kvdock(site, 256 * MIB, *["--shards=1"] * is_apart)
        self._link = link
        self._prefixes: dict[str, list[str]] = {}
        if is_apart:
            own, shared = map(str, sorted(os.sched_getaffinity(0))[:2])
            node = str(server.processes[0].child.pid)
            for change in (["taskset", "-apc", own, node], ["chrt", "-afp", "1", node]):
                subprocess.run(change, check=True, stdout=subprocess.DEVNULL)
            self._prefixes = {tenant: ["taskset", "-c", shared] for tenant in LOUD}
            self._prefixes["quiet"] = [*self._prefixes["loud"], "chrt", "-f", "1"]
        self._address, self._directory = server.address, server.processes[0].log.parent

    def start(self, token: str, arguments: str) -> "subprocess.Popen[bytes]":
        command = [
            *self._prefixes.get(token, []),
            "kvdock",
            *arguments.split(),
            "--json",
            f"--link={self._link}",
        ]
        command += [f"--server={self._address}", f"--token-file={token}"]
        return subprocess.Popen(command, cwd=self._directory, stdout=subprocess.PIPE)

    def run(self, token: str, arguments: str) -> bytes:
        command = self.start(token, arguments)
        output, _ = command.communicate()
        if command.returncode:
            sys.exit(f"`kvdock {arguments}` failed: {output.decode()}")
        return output


def measure(node: Node, case: Case) -> dict[str, float]:
    with ExitStack() as stack:
        floods = []
        for tenant in LOUD[: case.floods]:
            node.run("token", f"tenant set {tenant} --rate={case.rate}")
            floods.append(stack.enter_context(node.start(tenant, FLOOD)))
            # Its blocks stay, so the next flood finds the node full.
            stack.callback(floods[-1].kill)
        quiet = stack.enter_context(ThreadPoolExecutor(1)).submit(node.run, "quiet", QUIET)
        while case.erases and not quiet.done():
            node.run(LOUD[0], "erase --cache-salt=any --wait")
        report: dict[str, float] = json.loads(quiet.result())
        if any(flood.poll() is not None for flood in floods):
            sys.exit("a flood ended early")
        return report


def spread(values: list[float], digits: int) -> str:
    median, least, most = statistics.median(values), min(values), max(values)
    return f"{median:.{digits}f} ({least:.{digits}f}-{most:.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path)
    parser.add_argument("--apart", action="store_true")
    parser.add_argument("--link", default="tcp")
    arguments = parser.parse_args()
    os.environ["PATH"] = os.pathsep.join([str(arguments.programs.resolve()), os.environ["PATH"]])
    with ExitStack() as stack:
        node = Node(Site(stack), arguments.apart, arguments.link)
        for tenant in ("quiet", *LOUD):
            node.run("token", f"tenant add {tenant} --output={tenant}")
        rounds = [{case: measure(node, CASES[case]) for case in CASES} for _ in range(ROUNDS)]
    for case in CASES:
        p99 = spread([one[case]["p99_us"] for one in rounds], 0)
        ratio = spread([one[case]["p99_us"] / one["alone"]["p99_us"] for one in rounds], 2)
        rate = spread([one[case]["bytes_per_s"] / one["alone"]["bytes_per_s"] for one in rounds], 2)
        misses = sum(one[case]["misses"] for one in rounds)
        print(f"{case:<12} p99 {p99} us, {ratio} of alone, rate {rate}, {misses} misses")


if __name__ == "__main__":
    try:
        main()
    except CompareError as error:
        sys.exit(f"flood: {error}")
