"""A real node, and a proxy that can hold or cut what passes."""

import contextlib
import json
import random
import re
import socket
import subprocess
import sys
import threading
import time
import zlib
from pathlib import Path

import kvdock

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 60
_LINK_QUERY, _OFFERS = 12, 13


def _empty_frame(kind):
    head = b"KV\1" + bytes([kind]) + bytes(8)
    return head + zlib.crc32(head).to_bytes(4, "little")


def command(name):
    return str(Path(sys.executable).with_name(name))


def wait_until(is_so):
    deadline = time.monotonic() + PATIENCE
    while not (result := is_so()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)
    return result


class Node:
    def __init__(self, directory, memory="256MiB"):
        directory.mkdir(parents=True)
        self.directory, self.token_file, self.memory = directory, str(directory / "token"), memory
        # An address of its own, so that the port is still free at a restart.
        host = f"127.{random.randint(1, 255)}.{random.randint(0, 255)}.{random.randint(1, 254)}"
        with socket.create_server((host, 0)) as probe:
            self.address = f"{host}:{probe.getsockname()[1]}"
        self.process = None

    def start(self):
        log = self.directory / "log"
        flags = ["--listen", self.address, "--data-dir", self.directory, "--memory", self.memory]
        with log.open("w") as stderr:
            self.process = subprocess.Popen([command("kvdockd"), *flags], stderr=stderr)
        wait_until(lambda: re.search("kvdockd(:| ready)", log.read_text()))
        assert "kvdockd ready" in log.read_text(), log.read_text()
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def client(self, **options):
        return kvdock.Client(self.address, self.token_file, **{"timeout": PATIENCE, **options})

    def ask(self, *words):
        """What the command prints."""
        flags = ["--server", self.address, "--token-file", self.token_file, "--json"]
        done = subprocess.run([command("kvdock"), *flags, *words], capture_output=True, text=True)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    def add_tenant(self, name):
        """The token file of an ordinary tenant."""
        token_file = str(self.directory / f"{name}.token")
        self.ask("tenant", "add", name, "--output", token_file)
        return token_file

    def has_mapped(self, address):
        """Whether the node can copy by itself to the memory at this address of this process."""
        own, nodes = (
            [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
            for pid in ("self", self.process.pid)
        )
        file = next(line[3:5] for line in own if address < int(line[0].split("-")[1], 16))
        return file[1] != "0" and any(line[3:5] == file for line in nodes)

    def stat(self, name):
        return self.client().stats().get(name, 0)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


class Proxy:
    """Calls `on_bytes(is_to_node, count)` before it passes anything on. That may block.

    It hides the node's other links, which would go round it.
    """

    def __init__(self, node):
        self.on_bytes = lambda is_to_node, count: None
        self.spoil = lambda is_to_node, chunk: chunk
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        host, port = node.address.split(":")
        threading.Thread(target=self._accept, args=[(host, int(port))], daemon=True).start()

    def after(self, limit, to_node, act):
        """Calls `act` for every chunk once `limit` bytes have gone one way."""
        left = [limit]

        def count(is_to_node, count):
            if is_to_node == to_node:
                left[0] -= count
                if left[0] < 0:
                    act(count)

        self.on_bytes = count

    def cut_loads(self):
        def cut(is_to_node, count):
            if not is_to_node and count > 10_000:
                raise ConnectionResetError

        self.on_bytes = cut

    def pass_all(self):
        self.on_bytes = lambda is_to_node, count: None

    def _accept(self, target):
        while True:
            host, _ = self._listener.accept()
            try:
                node = socket.create_connection(target)
            except OSError:
                host.close()
                continue
            for ends in ((host, node, True), (node, host, False)):
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, sink, is_to_node):
        with contextlib.suppress(OSError):
            while chunk := source.recv(1 << 20):
                if is_to_node and chunk == _empty_frame(_LINK_QUERY):
                    source.sendall(_empty_frame(_OFFERS))
                    continue
                self.on_bytes(is_to_node, len(chunk))
                sink.sendall(self.spoil(is_to_node, chunk))
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
