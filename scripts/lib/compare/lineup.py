"""The systems side by side, each with its clients. Nothing starts until it is first used."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from . import servers
from .clients import Blocks, Clients
from .servers import Server, Site, system_name
from .work import (
    BATCH_BYTES,
    CLIENT_COUNTS,
    CORES,
    LANGUAGES,
    MIB,
    Entrant,
    Language,
    Role,
    Sample,
    Setting,
    depths,
)

Servers = Callable[[], list[Server]]
_VALKEY_THREADS = sorted({1, min(CORES, 8)})
# Each of its batches also costs a call to the master.
_MOONCAKE_BATCH_BYTES = (MIB, 4 * MIB, 16 * MIB)


@dataclass(frozen=True)
class Contender:
    system: str
    role: Role
    language: Language
    # Clients for each of the system's server set-ups.
    clients: Callable[[], list[Clients]]
    client_counts: tuple[int, ...] = CLIENT_COUNTS
    batch_bytes: tuple[int, ...] = BATCH_BYTES

    def enter(self, blocks: list[Blocks], ways: Callable[[Clients], list[Setting]]) -> Entrant:
        def settings() -> list[Setting]:
            for clients in self.clients():
                for needed in blocks:
                    clients.prepare(needed)
            return [
                Setting(", ".join(filter(None, [way.label, clients.server.label])), way.measure)
                for clients in self.clients()
                for way in ways(clients)
            ]

        return Entrant(self.system, self.role, self.language, settings)

    def moving(self, op: str, blocks: Blocks) -> Entrant:
        """Loads or stores as fast as it can."""

        def measure(clients: Clients, count: int, depth: int, seconds: float) -> Sample:
            results, _ = clients.run(blocks.jobs(op, count, depth, seconds))
            moved = sum(done.blocks for done in results) * blocks.size
            return {"bytes_per_s": moved / max(done.seconds for done in results)}

        return self.enter(
            [blocks],
            lambda clients: [
                Setting(f"{count} clients, depth {depth}", partial(measure, clients, count, depth))
                for count in self.client_counts
                for depth in depths(blocks.size, self.batch_bytes)
            ],
        )


def room_for(working_set: int) -> int:
    """So much that no system evicts, however it rounds or spreads its blocks."""
    return 2 * working_set + 64 * MIB


def contender(
    site: Site,
    system: str,
    role: Role,
    language: Language,
    started: Servers,
    *driver: str,
    link: str = "tcp",
) -> Contender:
    def clients() -> list[Clients]:
        return [Clients(site, server, language, *driver, link=link) for server in started()]

    return Contender(system, role, language, cache(clients))


def node(site: Site, working_set: int) -> Servers:
    return cache(lambda: [servers.kvdock(site, room_for(working_set))])


def _text_peers(
    site: Site, working_set: int, is_local: bool, with_counting: bool = False
) -> list[Contender]:
    valkey = cache(lambda: [servers.valkey(site, is_local, count) for count in _VALKEY_THREADS])
    memcached = cache(lambda: [servers.memcached(site, is_local, room_for(working_set))])
    peers = [(system_name("valkey"), valkey, "valkey")]
    if with_counting:
        peers.append((f"{system_name('valkey')}, counting", valkey, "valkey-counting"))
    peers.append((system_name("memcached"), memcached, "memcached"))
    return [
        contender(site, name, "peer", language, started, kind)
        for language in LANGUAGES
        for name, started, kind in peers
    ]


def over_tcp(site: Site, working_set: int, for_lookups: bool = False) -> list[Contender]:
    kvdock = node(site, working_set)
    store = cache(lambda: [servers.mooncake(site, room_for(working_set))])
    mooncake = contender(site, system_name("mooncake"), "peer", "Python", store, "mooncake")
    return [
        *(contender(site, "kvdock", "own", language, kvdock, "kvdock") for language in LANGUAGES),
        *_text_peers(site, working_set, False, for_lookups),
        # Its clients spin while they wait, so more of them than cores only slow it.
        replace(mooncake, client_counts=CLIENT_COUNTS[:-1], batch_bytes=_MOONCAKE_BATCH_BYTES),
    ]


def apart(site: Site, working_set: int) -> list[Contender]:
    """Servers on one half of the cores and clients on the other, which share no core's cache."""
    cores, room = sorted(os.sched_getaffinity(0)), room_for(working_set)
    of_servers, of_clients = cores[: max(1, CORES // 2)], cores[CORES // 2 :]
    site.stack.callback(os.sched_setaffinity, 0, cores)
    os.sched_setaffinity(0, of_clients)

    def started(start: Callable[[], Server]) -> list[Server]:
        os.sched_setaffinity(0, of_servers)
        server = start()
        os.sched_setaffinity(0, of_clients)
        return [server]

    starts: list[tuple[str, Role, Callable[[], Server]]] = [
        ("kvdock", "own", lambda: servers.kvdock(site, room)),
        ("valkey", "peer", lambda: servers.valkey(site, False, len(of_servers))),
        ("memcached", "peer", lambda: servers.memcached(site, False, room)),
    ]
    return [
        contender(site, system_name(kind), role, "native", partial(started, start), kind)
        for kind, role, start in starts
    ]


def over_tls(site: Site, working_set: int, tls: Path) -> list[Contender]:
    kvdock = cache(lambda: [servers.kvdock(site, room_for(working_set), tls=tls)])
    valkey = cache(lambda: [servers.valkey(site, False, n, tls=tls) for n in _VALKEY_THREADS])
    return [
        contender(site, "kvdock", "own", "native", kvdock, "kvdock"),
        contender(site, system_name("valkey"), "peer", "native", valkey, "valkey"),
    ]


def on_one_machine(site: Site, working_set: int) -> list[Contender]:
    """Shared memory, Unix sockets, and for Mooncake a segment in each client's own process."""
    own = partial(contender, site, link="shm")
    kvdock, segment = node(site, working_set), str(room_for(working_set // CORES))
    master = cache(lambda: [servers.mooncake(site, 0)])
    name = f"{system_name('mooncake')}, in process"
    mooncake = contender(site, name, "peer", "Python", master, "mooncake", segment)
    return [
        *(own("kvdock", "own", one, kvdock, "kvdock-shared-buffers") for one in LANGUAGES),
        own("kvdock, plain buffers", "context", "native", kvdock, "kvdock"),
        *_text_peers(site, working_set, True),
        # With another count, a client's blocks would lie in its neighbour's process.
        replace(mooncake, client_counts=(CORES,), batch_bytes=_MOONCAKE_BATCH_BYTES),
    ]
