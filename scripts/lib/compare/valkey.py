"""Valkey, or Redis where Valkey is missing, driven by its own benchmark tool."""

import csv
import os
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

from .work import CORES, CompareError, Setting, Work, server

FAMILY = "valkey" if shutil.which("valkey-server") else "redis"


class Server:
    """One server with persistence off."""

    def __init__(self, stack: ExitStack, directory: Path, io_threads: int) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port: int = probe.getsockname()[1]
        self.io_threads = io_threads
        self._filled_with = 0
        command = [f"{FAMILY}-server", "--bind", "127.0.0.1", "--port", str(self.port)]
        command += ["--save", "", "--appendonly", "no", "--io-threads", str(io_threads)]
        log = directory / f"{FAMILY}-{io_threads}.log"
        stack.enter_context(server(command, log, lambda: re.search("Ready to", log.read_text())))
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", self.port)))
        self._stream = connection.makefile("rwb")

    def _ask(self, *words: bytes) -> bytes:
        self._stream.write(b"*%d\r\n" % len(words))
        self._stream.write(b"".join(b"$%d\r\n%s\r\n" % (len(word), word) for word in words))
        self._stream.flush()
        line = self._stream.readline()
        if not line.startswith((b"+", b"$")):
            raise CompareError(f"{FAMILY} answered {line!r}")
        return self._stream.read(int(line[1:]) + 2) if line.startswith(b"$") else line

    def info(self, field: str) -> str:
        lines = self._ask(b"INFO").decode().splitlines()
        return next(line.split(":")[1] for line in lines if line.startswith(f"{field}:"))

    def fill(self, work: Work) -> None:
        """Stores every key that the benchmark tool can pick."""
        if self._filled_with != work.block_size:
            self._ask(b"FLUSHALL")
            value = os.urandom(work.block_size)
            for number in range(work.working_set // work.block_size):
                self._ask(b"SET", b"key:%012d" % number, value)
            self._filled_with = work.block_size


class Benchmark:
    """The tool's own threads report up to 250 ms late, so it runs as several processes instead."""

    def __init__(
        self, target: Server, work: Work, processes: int, clients: int, depth: int
    ) -> None:
        self._target, self._work, self._processes = target, work, processes
        self._command = [f"{FAMILY}-benchmark", "-h", "127.0.0.1", "-p", str(target.port), "--csv"]
        self._command += ["-t", {"get": "get", "put": "set"}[work.op], "-d", str(work.block_size)]
        self._command += ["-r", str(work.working_set // work.block_size)]
        self._command += ["-c", str(clients // processes), "-P", str(depth)]
        # The tool runs for a count and not a time, so the last rate decides the next count.
        self._last_rate = 1e9
        self.label = (
            f"{clients} clients in {processes}, depth {depth}, io-threads {target.io_threads}"
        )

    def measure(self, seconds: float) -> float:
        requests = self._last_rate * seconds / self._work.block_size / self._processes
        command = [*self._command, "-n", str(max(1, round(requests)))]
        with ExitStack() as stack:
            runs = [
                stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
                for _ in range(self._processes)
            ]
            rows = [list(csv.DictReader(run.communicate()[0].splitlines())) for run in runs]
        if not all(rows) or self._target.info("keyspace_misses") != "0":
            raise CompareError(f"{command[0]} failed, or missed blocks of its working set")
        self._last_rate = sum(float(row[0]["rps"]) for row in rows) * self._work.block_size
        return self._last_rate


class Valkey:
    def __init__(self, stack: ExitStack, directory: Path) -> None:
        self._servers = [Server(stack, directory, count) for count in sorted({1, min(CORES, 8)})]
        self.name = f"{FAMILY.title()} {self._servers[0].info(f'{FAMILY}_version')}"

    def settings(self, work: Work) -> list[Setting]:
        for target in self._servers:
            target.fill(work)
        benchmarks = [
            Benchmark(target, work, processes, clients, depth)
            for target in self._servers
            for processes in sorted({1, CORES})
            for clients in (CORES, 4 * CORES)
            for depth in work.depths
        ]
        return [Setting(benchmark.label, benchmark.measure) for benchmark in benchmarks]
