"""Counts the instructions that a shard's thread runs for each block, apart from copying it."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BLOCKS_PER_REQUEST, REQUESTS = 16, 16
# What a device does on RDMA and DOCA.
COPYING = re.compile(r"memcpy|memmove|past_caches")
TIERS = {
    "DRAM": ["--memory=640MiB"],
    "flash": ["--memory=96MiB", "--flash=flash", "--flash-size=2GiB"],
}


def count(dump: Path) -> int:
    """The dump's instructions, by the function that ran them itself."""
    total, function, is_call = 0, "", False
    for line in dump.read_text().splitlines():
        if line.startswith("fn="):
            function = line
        elif line[:1].isdigit() and not is_call and not COPYING.search(function):
            total += int(line.split()[1])
        is_call = line.startswith("calls=")
    return total


def measure(programs: Path, flags: list[str], directory: Path) -> list[float]:
    """Per block, for storing a trace's blocks and then for loading them, each after a lookup."""
    requests = [
        list(range(n * BLOCKS_PER_REQUEST, (n + 1) * BLOCKS_PER_REQUEST)) for n in range(REQUESTS)
    ]
    (directory / "trace").write_text("".join(f'{{"hash_ids": {ids}}}\n' for ids in requests))
    callgrind = ["valgrind", "--tool=callgrind", "--callgrind-out-file=dump", "--quiet"]
    callgrind += ["--separate-threads=yes", "--compress-strings=no", "--compress-pos=no"]
    node = [str(programs / "kvdockd"), "--listen=127.0.0.1:0", "--data-dir=.", "--shards=1"]
    log = directory / "log"
    with log.open("w") as stderr:
        process = subprocess.Popen(
            [*callgrind, *node, "--io=epoll", *flags], cwd=directory, stderr=stderr
        )
    try:
        while not (ready := re.search(r"ready address=(.*)\n", log.read_text())):
            if process.poll() is not None:
                sys.exit(f"the node did not start: {log.read_text()}")
            time.sleep(0.1)
        replay = [str(programs / "kvdock"), "replay", "trace", "--block-size=2MiB", "--json"]
        replay += ["--link=shm", "--timeout=60s", f"--server={ready[1]}", "--token-file=token"]
        control = ["callgrind_control", "--dump", str(process.pid)]
        subprocess.run(control, check=True, capture_output=True)
        counts = []
        for part, done in ((2, "stored_blocks"), (3, "hit_blocks")):
            report = json.loads(subprocess.check_output(replay, cwd=directory))
            if report[done] != report["blocks"]:
                sys.exit(f"not every block was moved: {report}")
            subprocess.run(control, check=True, capture_output=True)
            dumps = directory.glob(f"dump.{part}-*")
            shard = [dump for dump in dumps if "handle_request" in dump.read_text()]
            counts.append(sum(map(count, shard)) / report[done])
        return counts
    finally:
        process.kill()
        process.wait()


def main() -> None:
    for tier, flags in TIERS.items():
        with tempfile.TemporaryDirectory(dir=sys.argv[1]) as directory:
            store, load = measure(Path(sys.argv[1]).resolve(), flags, Path(directory))
        print(f"{tier:<6} store {store:>7,.0f}   load {load:>7,.0f}")


if __name__ == "__main__":
    main()
