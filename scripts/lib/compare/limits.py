"""What the machine itself can do: bare TCP or TLS, and a copy."""

import json
import subprocess
from functools import partial
from pathlib import Path

from .work import CLIENT_COUNTS, CORES, KIB, Entrant, Role, Sample, Setting, depths


def _measure(command: list[str], seconds: float) -> Sample:
    report = json.loads(subprocess.check_output([*command, f"--seconds={seconds}"]))
    sample = {"bytes_per_s": report["bytes_per_s"]}
    if "server_cpu_s_per_byte" in report:
        sample["cpu_s_per_GB"] = report["server_cpu_s_per_byte"] * 1e9
    return sample


def _streams(
    op: str, block_size: int, working_set: int, streams: int, depth: int, *flags: str
) -> Setting:
    command = ["bare-tcp", f"--op={op}", f"--working-set={working_set}", f"--streams={streams}"]
    command += [f"--block-size={block_size * depth}", *flags]
    return Setting(f"{streams} streams, depth {depth}", partial(_measure, command))


def bare_tcp(op: str, block_size: int, working_set: int, has_checksum: bool) -> Entrant:
    settings = [
        _streams(op, block_size, working_set, streams, depth, *["--checksum"] * has_checksum)
        for streams in CLIENT_COUNTS
        for depth in depths(block_size)
    ]
    role: Role = "limit" if has_checksum else "context"
    name = "bare TCP, checksum" if has_checksum else "bare TCP"
    return Entrant(name, role, None, lambda: settings)


def bare_tls(op: str, block_size: int, working_set: int, certificates: Path) -> Entrant:
    settings = [
        _streams(op, block_size, working_set, streams, depth, f"--certificates={certificates}")
        for streams in CLIENT_COUNTS
        for depth in depths(block_size)
    ]
    return Entrant("bare TLS", "limit", None, lambda: settings)


def bare_sender(block_size: int, working_set: int, streams: int, depth: int) -> Entrant:
    setting = _streams("load", block_size, working_set, streams, depth, "--checksum")
    return Entrant("bare sender", "limit", None, lambda: [setting])


def copy_loop(op: str, block_size: int, working_set: int) -> Entrant:
    """A thread for each core, which is all that a node and its clients have between them."""
    command = ["copy-loop", f"--op={op}", f"--working-set={working_set}", f"--threads={CORES}"]
    # `memcpy` picks its method by the length, and which is best depends on the processor.
    chunks = sorted({2 * KIB, 16 * KIB, min(256 * KIB, block_size), block_size})
    settings = [
        Setting(
            f"{CORES} threads, chunks of {chunk // KIB} KiB",
            partial(_measure, [*command, f"--block-size={block_size}", f"--chunk={chunk}"]),
        )
        for chunk in chunks
    ]
    return Entrant("copy loop", "limit", None, lambda: settings)
