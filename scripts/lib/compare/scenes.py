"""The works, grouped by the servers that they share."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from . import limits, lineup, replay, servers, targets
from .clients import Blocks, Clients
from .driver.job import Done
from .fio import Fio, FioOnBusyCores
from .lineup import Contender
from .servers import Server, Site
from .work import (
    CLIENT_COUNTS,
    CORES,
    KIB,
    LANGUAGES,
    MIB,
    Entrant,
    Sample,
    Setting,
    Trial,
    Work,
    size_name,
)

BLOCK_SIZES = (64 * KIB, MIB, 8 * MIB)
# Of 16 tokens, in a prompt of 4,096 tokens and in one of 128,000.
PROMPT_BLOCKS, LONG_PROMPT_BLOCKS = 256, 8000
# A lookup reads no payload, so small blocks give the largest index.
SMALL_BLOCK = 4 * KIB


@dataclass(frozen=True)
class Options:
    working_set: int
    flash: Path
    trace: Path | None
    trace_memory: int


Scene = Callable[[Site, Options], list[Trial]]


def _blocks(size: int, working_set: int) -> Blocks:
    return Blocks(size, range(working_set // size))


def _in_each_language(work: Work) -> list[Work]:
    native, python = LANGUAGES
    return [
        replace(work, language=native),
        replace(work, name=f"{work.name}, Python", language=python),
    ]


def _p99_us(done: Done) -> float:
    return sorted(done.latencies)[len(done.latencies) * 99 // 100] * 1e6


def _serving_cost(contenders: list[Contender], blocks: Blocks, working_set: int) -> Trial:
    """One load for all, since CPU time a byte moves with the number of clients."""
    depth = max(1, MIB // blocks.size)

    def measure(clients: Clients, seconds: float) -> Sample:
        results, cpu = clients.run(blocks.jobs("load", CORES, depth, seconds))
        cost = cpu / (sum(done.blocks for done in results) * blocks.size) * 1e9
        return {"score": -cost, "cpu_s_per_GB": cost}

    label = f"{CORES} clients, depth {depth}"
    # A server needs only its first kind of client, which is native where it has one.
    firsts = {one.system: one for one in reversed(contenders)}
    entrants = [
        one.enter([blocks], lambda clients: [Setting(label, partial(measure, clients))])
        for one in contenders
        if one is firsts[one.system]
    ]
    entrants.append(limits.bare_sender(blocks.size, working_set, CORES, depth))
    name = f"server CPU, load {size_name(blocks.size)}"
    return Trial([Work(name, "cpu_s_per_GB", None, targets.server_cpu)], entrants)


def over_tcp(size: int, site: Site, options: Options) -> list[Trial]:
    contenders = lineup.over_tcp(site, options.working_set)
    blocks = _blocks(size, options.working_set)

    def moving(op: str) -> Trial:
        work = Work(f"{op} {size_name(size)}", "bytes_per_s", None, targets.over_tcp)
        bare = [limits.bare_tcp(op, size, options.working_set, summed) for summed in (True, False)]
        entrants = [one.moving(op, blocks) for one in contenders]
        return Trial(_in_each_language(work), entrants + bare)

    # Stores come last, since they change the blocks' bytes.
    return [moving("load"), _serving_cost(contenders, blocks, options.working_set), moving("store")]


def apart(site: Site, options: Options) -> list[Trial]:
    """On loopback a server may hand its client the bytes within one core, as no network does."""
    contenders, blocks = lineup.apart(site, options.working_set), _blocks(MIB, options.working_set)
    return [
        Trial(
            [Work(f"separate cores, {op} 1 MiB", "bytes_per_s", "native")],
            [one.moving(op, blocks) for one in contenders],
        )
        for op in ("load", "store")
    ]


def over_tls(size: int, site: Site, options: Options) -> list[Trial]:
    certificates, blocks = servers.certificates(site), _blocks(size, options.working_set)
    contenders = lineup.over_tls(site, options.working_set, certificates)
    return [
        Trial(
            [Work(f"TLS {op} {size_name(size)}", "bytes_per_s", "native", targets.over_tls)],
            [
                *(one.moving(op, blocks) for one in contenders),
                limits.bare_tls(op, size, options.working_set, certificates),
            ],
        )
        for op in ("load", "store")
    ]


def local(size: int, site: Site, options: Options) -> list[Trial]:
    contenders = lineup.on_one_machine(site, options.working_set)
    blocks, name = _blocks(size, options.working_set), size_name(size)
    works = {
        "load": Work(f"local load {name}", "bytes_per_s", None, targets.local),
        "store": Work(f"local store {name}", "bytes_per_s", None, is_default=False),
    }
    return [
        Trial(
            _in_each_language(work),
            [
                *(one.moving(op, blocks) for one in contenders),
                limits.copy_loop(op, size, options.working_set),
            ],
        )
        for op, work in works.items()
    ]


def lookups(site: Site, options: Options) -> list[Trial]:
    contenders = lineup.over_tcp(site, options.working_set, for_lookups=True)
    bulk = _blocks(MIB, options.working_set)
    count = max(options.working_set // 2 // SMALL_BLOCK, 2 * CORES * LONG_PROMPT_BLOCKS)
    small = Blocks(SMALL_BLOCK, range(bulk.numbers.stop, bulk.numbers.stop + count))

    loaders, depth = max(1, CORES - 1), 4

    def rate(clients: Clients, count: int, length: int, seconds: float) -> Sample:
        results, _ = clients.run(small.jobs("lookup", count, length, seconds))
        calls = sum(len(done.latencies) for done in results)
        return {"lookups_per_s": calls / max(done.seconds for done in results)}

    def beside_loads(clients: Clients, seconds: float) -> Sample:
        # A p99 needs many, and one comes each millisecond.
        probe = replace(*small.jobs("lookup", 1, PROMPT_BLOCKS, 3 * seconds), period=0.001)
        (idle,), _ = clients.run([probe])
        flat_out, _ = clients.run(bulk.jobs("load", 2 * CORES, depth, seconds))
        # Flat out they use every core, so this part of that rate leaves one free.
        calls = sum(one.blocks / one.seconds for one in flat_out) / depth * loaders / CORES
        loads = bulk.jobs("load", loaders, depth, 3 * seconds)
        paced = [replace(job, period=loaders / calls) for job in loads]
        (done, *loaded), _ = clients.run([probe, *paced])
        return {
            "times": _p99_us(done) / _p99_us(idle),
            "us": _p99_us(done),
            "idle_us": _p99_us(idle),
            "bytes_per_s": sum(one.blocks / one.seconds for one in loaded) * bulk.size,
        }

    def trial(
        works: list[Work], blocks: list[Blocks], ways: Callable[[Clients], list[Setting]]
    ) -> Trial:
        both = [one for work in works for one in _in_each_language(work)]
        return Trial(both, [one.enter(blocks, ways) for one in contenders])

    def rates(name: str, length: int, counts: tuple[int, ...]) -> Trial:
        return trial(
            [Work(name, "lookups_per_s", None, targets.lookup_rate)],
            [small],
            lambda clients: [
                Setting(f"{count} clients", partial(rate, clients, count, length))
                for count in counts
            ],
        )

    busy = f"beside {loaders} clients, depth {depth}"
    return [
        rates(f"lookup {PROMPT_BLOCKS} blocks", PROMPT_BLOCKS, CLIENT_COUNTS),
        # One scheduler waits for it.
        rates("lookup 128,000 tokens", LONG_PROMPT_BLOCKS, (1,)),
        trial(
            [
                Work("lookup p99, idle", "idle_us", None),
                Work("lookup p99 beside bulk loads", "us", None),
                Work(
                    "lookup p99 beside bulk loads over idle", "times", None, targets.busy_lookup_p99
                ),
                Work("bulk loads beside lookups", "bytes_per_s", None),
            ],
            [small, bulk],
            lambda clients: [Setting(busy, partial(beside_loads, clients))],
        ),
    ]


def scattered(site: Site, options: Options) -> list[Trial]:
    node, whole = lineup.node(site, options.working_set), _blocks(2 * MIB, options.working_set)
    trials = []
    for where, link, kind in (("", "tcp", "kvdock"), ("local ", "shm", "kvdock-shared-buffers")):
        own = lineup.contender(site, "kvdock", "own", "Python", node, kind, link=link)
        contiguous = replace(own, system="kvdock, contiguous", role="limit")
        name = f"{where}scattered load 64 x 32 KiB, Python"
        entrants = [own.moving("load", replace(whole, pieces=64)), contiguous.moving("load", whole)]
        trials.append(Trial([Work(name, "bytes_per_s", "Python", targets.scattered)], entrants))
    return trials


def flash(size: int, site: Site, options: Options) -> list[Trial]:
    working_set = 2 * options.working_set

    @cache
    def started() -> tuple[Fio, Server]:
        file = site.folder(options.flash) / "flash"
        # A shard must have room for several of the largest blocks.
        memory = max(working_set // 10, CORES * 48 * MIB)
        fio = Fio(file, lineup.room_for(working_set))
        flags = [f"--shards={CORES}", f"--flash={file}", "--flash-overwrite"]
        return fio, servers.kvdock(site, memory, *flags)

    on_flash = lineup.contender(site, "kvdock", "own", "native", lambda: [started()[1]], "kvdock")
    blocks, busy = _blocks(size, working_set), lambda: FioOnBusyCores(started()[0]).settings(size)
    entrants = [
        on_flash.moving("load", blocks),
        Entrant("fio", "limit", None, lambda: started()[0].settings(size)),
        Entrant("fio, cores busy", "context", None, busy),
        limits.bare_tcp("load", size, options.working_set, has_checksum=True),
    ]
    name = f"flash load {size_name(size)}"
    return [Trial([Work(name, "bytes_per_s", "native", targets.flash)], entrants)]


def idle(site: Site, options: Options) -> list[Trial]:
    """Servers that hold blocks, with clients that are connected and ask nothing."""
    blocks = _blocks(MIB, 64 * MIB)

    def measure(server: Server, seconds: float) -> Sample:
        before, started = server.cpu_seconds(), time.monotonic()
        time.sleep(2 * seconds)
        cores = (server.cpu_seconds() - before) / (time.monotonic() - started)
        return {"score": -cores, "cores": cores}

    def enter(one: Contender) -> Entrant:
        return one.enter([blocks], lambda clients: [Setting("", partial(measure, clients.server))])

    entrants = list(map(enter, lineup.over_tcp(site, 64 * MIB)))
    return [Trial([Work("idle", "cores", "Python", targets.idle)], entrants)]


def trace(site: Site, options: Options) -> list[Trial]:
    return [replay.trial(options.trace, options.trace_memory)] if options.trace else []


SCENES: list[Scene] = [
    *(partial(over_tcp, size) for size in BLOCK_SIZES),
    apart,
    *(partial(over_tls, size) for size in BLOCK_SIZES),
    *(partial(local, size) for size in BLOCK_SIZES),
    lookups,
    scattered,
    *(partial(flash, size) for size in BLOCK_SIZES),
    idle,
    trace,
]
