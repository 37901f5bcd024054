"""Each system's server, set up for speed."""

import functools
import importlib.util
import itertools
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from .processes import Process
from .work import CORES, MIB, CompareError

# Redis stands in where Valkey is missing.
_VALKEY = "valkey" if shutil.which("valkey-server") else "redis"
# The namespace is new, so these are free. They lie below those that Mooncake and Linux pick.
_PORTS = itertools.count(10_000)
_MOONCAKE = {
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_FORCE_TCP": "1",
    "MC_STORE_MEMCPY": "1",
    "MC_STORE_CLIENT_METRIC": "0",
    # Its own setting needs reserved huge pages. This gives its segment transparent ones.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


@dataclass(frozen=True)
class Site:
    """Where servers and clients live. They end, and their files go, when `stack` closes."""

    stack: ExitStack

    def folder(self, parent: Path | None = None) -> Path:
        return Path(self.stack.enter_context(tempfile.TemporaryDirectory("", "compare-", parent)))


@dataclass
class Server:
    address: str
    processes: list[Process]
    # What sets it apart from the system's other servers.
    label: str = ""
    # For its clients.
    environment: dict[str, str] = field(default_factory=dict)
    # The numbers of the blocks that it has been filled with.
    filled: set[range] = field(default_factory=set)

    def cpu_seconds(self) -> float:
        return sum(process.cpu_seconds() for process in self.processes)


@functools.cache
def system_name(kind: str) -> str:
    if kind == "kvdock":
        return kind
    if kind == "mooncake":
        return f"Mooncake {metadata.version('mooncake-transfer-engine-non-cuda')}"
    name, program = (_VALKEY.title(), f"{_VALKEY}-server") if kind == "valkey" else (kind, kind)
    version = subprocess.check_output([program, "--version"], text=True)
    return f"{name} {re.findall(r'[0-9]+[.][0-9.]+', version)[0]}"


def certificates(site: Site) -> Path:
    folder = site.folder() / "certificates"
    command = ["kvdock", "tls", "init", str(folder), "--host=127.0.0.1"]
    subprocess.run(command, check=True, capture_output=True)
    return folder


def kvdock(site: Site, memory: int, *flags: str, tls: Path | None = None) -> Server:
    """Its clients are an ordinary tenant."""
    folder = site.folder()
    command = ["kvdockd", "--listen=127.0.0.1:0", "--data-dir=.", f"--memory={memory}", *flags]
    command += [f"--tls-cert={tls}/node.pem", f"--tls-key={tls}/node.key"] if tls else []
    node = Process(site.stack, command, folder / "log")
    address = node.wait_for_log(r"ready address=(.*)\n")
    environment = {"KVDOCK_TOKEN_FILE": str(folder / "team"), **_trusting(tls)}
    command = ["kvdock", f"--server={address}", "--token-file=token", "tenant", "add", "team"]
    inherited = {**os.environ, **environment}
    subprocess.run(
        [*command, "-o", "team"], check=True, capture_output=True, cwd=folder, env=inherited
    )
    return Server(address, [node], environment=environment)


def _trusting(tls: Path | None) -> dict[str, str]:
    """The native client of a peer reads this too."""
    return {"KVDOCK_TLS_CA": str(tls / "ca.pem")} if tls else {}


def valkey(
    site: Site, is_local: bool, io_threads: int, *flags: str, tls: Path | None = None
) -> Server:
    folder, port = site.folder(), next(_PORTS)
    command = [f"{_VALKEY}-server", "--bind", "127.0.0.1", "--port", str(0 if tls else port)]
    if tls:
        command += ["--tls-port", str(port), "--tls-auth-clients", "no"]
        command += ["--tls-cert-file", f"{tls}/node.pem", "--tls-key-file", f"{tls}/node.key"]
    command += ["--unixsocket", "socket", "--save", "", "--appendonly", "no"]
    server = Process(
        site.stack, [*command, "--io-threads", str(io_threads), *flags], folder / "log"
    )
    address = str(folder / "socket") if is_local else f"127.0.0.1:{port}"
    server.wait_for_listener(address)
    return Server(address, [server], f"io-threads {io_threads}", _trusting(tls))


def memcached(site: Site, is_local: bool, memory: int, *flags: str) -> Server:
    folder, port = site.folder(), next(_PORTS)
    command = ["memcached", "--user=root", f"--threads={CORES}", f"--memory-limit={memory // MIB}"]
    command += ["--max-item-size=9m", "--enable-largepages", "--disable-cas"]
    # By default it breaks off a pipelined batch after 20 requests.
    command += ["--max-reqs-per-event=512", *flags]
    address = str(folder / "socket") if is_local else f"127.0.0.1:{port}"
    command += [f"--unix-socket={address}"] if is_local else ["-l", "127.0.0.1", f"--port={port}"]
    server = Process(site.stack, command, folder / "log")
    server.wait_for_listener(address)
    return Server(address, [server])


def mooncake(site: Site, memory: int, *flags: str) -> Server:
    """A master and a process that holds the blocks. With no `memory`, the clients hold them."""
    if not (package := importlib.util.find_spec("mooncake")) or not package.origin:
        raise CompareError("Mooncake is missing; run scripts/lib/install.sh peers")
    # The commands on the PATH are Python wrappers, whose CPU time is not the programs'.
    programs, folder, port = Path(package.origin).parent, site.folder(), next(_PORTS)
    command = [str(programs / "mooncake_master"), "--rpc_address=127.0.0.1", f"--rpc_port={port}"]
    command += ["--metrics_host=127.0.0.1", f"--metrics_port={next(_PORTS)}"]
    command += [f"--rpc_thread_num={CORES}", "--enable_metric_reporting=false", *flags]
    address, processes = f"127.0.0.1:{port}", [Process(site.stack, command, folder / "master")]
    processes[0].wait_for_listener(address)
    if memory:
        command = [str(programs / "mooncake_client"), "--host=127.0.0.1", "--protocol=tcp"]
        command += [f"--port={(port := next(_PORTS))}", f"--global_segment_size={memory}"]
        command += ["--metadata_server=P2PHANDSHAKE", f"--master_server_address={address}"]
        processes.append(Process(site.stack, command, folder / "segment", _MOONCAKE))
        processes[1].wait_for_listener(f"127.0.0.1:{port}")
    return Server(address, processes, environment=_MOONCAKE)
