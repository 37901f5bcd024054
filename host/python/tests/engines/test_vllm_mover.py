"""The saver and the loader on each kind of device, against a real node."""

import itertools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from dry_engine import DryEngine, patient
from engine import tokens
from moving import movers, start
from stand_in import StandIn
from support import PATIENCE, Proxy, wait_until

import kvdock._gpu
from kvdock._gpu import checksums
from kvdock.vllm import _worker
from kvdock.vllm._device import Device
from kvdock.vllm._pages import Pages
from kvdock.vllm._settings import Connection, Settings

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
NO_INTERPRETER = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="TRITON_INTERPRET is not 1"
)
DEVICES = {
    "cpu": lambda: Device(torch.device("cpu")),
    "no kernel": lambda: StandIn(None),
    "zlib": StandIn,
    "direct": lambda: StandIn(is_direct=True),
    "triton": lambda: StandIn("triton"),
    "cuda": lambda: Device(torch.device("cuda", 0)),
}
ON_CUDA = pytest.param("cuda", marks=NO_GPU)


class Host:
    """Three layers, whose blocks have two pieces of `3 * width` bytes."""

    def __init__(self, node, device, blocks=6, width=333, link=None, address=None):
        place = device._device
        self.memory = torch.randint(256, (3, blocks, 2, width), dtype=torch.uint8, device=place)
        self.device, self.pages = device, Pages(list(self.memory.unsqueeze(3)), blocks, 2)
        settings = Settings(address or node.address, node.token_file, link)
        self.saver, self.loader = movers(self.pages, device, Connection(settings, PATIENCE, None))

    def save(self, prompt, block_ids):
        return start(self.saver, prompt, block_ids).result(PATIENCE).block_ids

    def load(self, prompt, block_ids):
        return start(self.loader, prompt, block_ids).result(PATIENCE).block_ids

    def blocks(self, *block_ids):
        return self.memory[:, list(block_ids)].tolist()


@pytest.fixture
def host(node):
    with ExitStack() as stack:

        def make(device, **options):
            made = Host(node, DEVICES[device]() if isinstance(device, str) else device, **options)
            stack.callback(made.saver.shutdown)
            stack.callback(made.loader.shutdown)
            return made

        yield make


@pytest.mark.parametrize("link", ["shm", "tcp"])
@pytest.mark.parametrize(
    "kind", ["no kernel", "zlib", "direct", pytest.param("triton", marks=NO_INTERPRETER), ON_CUDA]
)
def test_a_device_and_a_cpu_load_each_others_blocks(host, kind, link):
    cpu, other = host("cpu", link=link), host(kind, link=link)
    assert (other.device.checksums is None) == (kind == "no kernel")
    for prompt, (writer, reader) in enumerate([(cpu, other), (other, cpu)]):
        before = reader.blocks(1, 2, 4, 5)
        assert writer.save(prompt, [5, 1]) == {5, 1}
        assert reader.load(prompt, [0, 3, 4]) == {0, 3}
        assert reader.blocks(0, 3) == writer.blocks(5, 1) and reader.blocks(1, 2, 4, 5) == before


def spoil_the_bus(device):
    """Flips a bit in the fourth piece of each copy."""
    copy = device.copy

    def spoiled(target, source):
        source[3, 0] ^= 1
        copy(target, source)
        device.mark().synchronize()
        source[3, 0] ^= 1

    return mock.patch.object(device, "copy", spoiled)


@pytest.mark.parametrize("kind", ["zlib", pytest.param("triton", marks=NO_INTERPRETER), ON_CUDA])
def test_a_block_that_the_device_finds_wrong_is_a_miss_and_is_rechecked(node, host, kind):
    own = host(kind)
    own.save("right", [0, 1, 2])
    before = own.blocks(4, 5)
    with spoil_the_bus(own.device):
        assert own.load("right", [3, 4, 5]) == {3}
        own.save("wrong", [0, 1, 2])
    wait_until(lambda: node.stat("recheck.ok") == 1)
    assert own.load("wrong", [3, 4, 5]) == {3} and own.blocks(4, 5) == before
    wait_until(lambda: node.stat("recheck.corrupt") == 1)
    assert node.stat("blocks") == 11 and own.load("right", [3, 4, 5]) == {3, 4, 5}


@NO_INTERPRETER
@pytest.mark.parametrize("fault", ["no triton", "no compiler", "wrong", "wrong if long"])
def test_a_kernel_that_does_not_work_leaves_verifying_to_the_cpu(
    node, host, log, monkeypatch, fault
):
    from kvdock._gpu import fold

    table, proxy = checksums._table, Proxy(node)
    if fault == "no triton":
        monkeypatch.setitem(sys.modules, "triton", None)
        monkeypatch.delitem(sys.modules, fold.__name__)
        monkeypatch.delattr(kvdock._gpu, "fold")
    elif fault == "no compiler":
        monkeypatch.setattr(fold.fold, "run", mock.Mock(side_effect=RuntimeError("no ptxas")))
    else:
        least = 0 if fault == "wrong" else 1000
        monkeypatch.setattr(checksums, "_table", lambda width: table(width) + (width > least))
    own = host("triton", address=proxy.address, width=5000)
    assert own.device.checksums is None and "verifies blocks on the CPU" in log.text
    assert own.save(0, [0]) == {0} and own.load(0, [1]) == {1} and own.blocks(0) == own.blocks(1)
    proxy.spoil = lambda _, chunk: chunk[:-1] + bytes([chunk[-1] ^ (len(chunk) > 2000)])
    assert own.load(0, [2]) == set()


def test_a_kernel_that_fails_later_gives_misses(host):
    own = host("zlib")
    own.save(0, [0])
    before = own.blocks(1)
    with mock.patch.object(own.device.checksums, "fold", side_effect=RuntimeError("no memory")):
        # More than there are slots, none of which may be lost.
        assert not any(own.load(0, [1]) or own.save(1, [0]) for _ in range(9))
    assert own.blocks(1) == before and own.load(0, [1]) == {1}


@pytest.mark.parametrize("fault", [None, "tcp", "no export", "no route"])
def test_a_node_writes_straight_to_the_device_or_else_through_the_host(host, fault):
    device = StandIn(is_direct=True)
    if fault == "no export":
        device.export = mock.Mock(side_effect=OSError("no dma-buf"))
    elif fault == "no route":
        device.export = lambda memory: StandIn.export(device, device.empty(len(memory)))
    writer, reader = host("cpu"), host(device, link="tcp" if fault == "tcp" else "shm")
    writer.save(0, [0, 1])
    if fault == "no route":
        assert reader.load(0, [2, 3]) == set()
    assert reader.load(0, [2, 3]) == {2, 3} and reader.blocks(2, 3) == writer.blocks(0, 1)
    assert (device.copied == 0) == (fault is None)


class Gate:
    """Holds each batch of a load just before its scatter, until `passes` is released."""

    def __init__(self, own):
        self.reached, self.passes, scatter = [], threading.Semaphore(0), own.pages.scatter

        def held(block_ids, rows):
            self.reached.append(block_ids[0])
            assert block_ids[0] == 0 or self.passes.acquire(timeout=PATIENCE)
            scatter(block_ids, rows)

        own.pages.scatter = held
        # A batch is then one block.
        own.loader._capacity = lambda pages: 1


def test_a_short_load_passes_a_long_one_that_has_many_transfers_in_flight(host):
    own = host("zlib", blocks=30)
    own.save("long", range(10, 30))
    own.save("short", [1])
    gate = Gate(own)
    long = start(own.loader, "long", range(10, 30))
    wait_until(lambda: len(gate.reached) == 7)
    assert own.load("short", [0]) == {0} and not long.done()
    gate.passes.release(20)
    assert long.result(PATIENCE).block_ids == set(range(10, 30))


def test_a_free_slot_goes_to_the_shortest_load(host, monkeypatch):
    # These jobs are tiny, and would otherwise all count as overdue.
    monkeypatch.setattr("kvdock.vllm._turns._PATIENT_BYTES_A_SECOND", 1)
    own = host("zlib", blocks=50)
    own.save("long", range(10, 30))
    own.save("short", [1])
    gate = Gate(own)
    loads = [start(own.loader, "long", range(at, at + 20)) for at in (10, 30)]
    wait_until(lambda: len(gate.reached) == 8 and len(own.loader._turns._waiting) == 2)
    short = start(own.loader, "short", [0])
    wait_until(lambda: len(own.loader._turns._waiting) == 3)
    gate.passes.release()
    assert short.result(PATIENCE).block_ids == {0} and gate.reached[8] == 0
    gate.passes.release(40)
    assert [len(load.result(PATIENCE).block_ids) for load in loads] == [20, 20]


@pytest.mark.parametrize("job", [200, 5])
def test_a_prompt_that_was_saved_in_parts_is_evicted_from_its_tail(node, host, monkeypatch, job):
    reorder = kvdock.Namespace._start_reorder
    monkeypatch.setattr(kvdock.Namespace, "_start_reorder", lambda *of: reorder(*of).wait())
    own, blocks = host("cpu", blocks=200, width=100_000), list(range(200))
    own.saver._capacity = own.loader._capacity = lambda pages: 5
    for end in range(job, 201, job):
        own.save("long", blocks[:end])
        own.save(f"between {end}", blocks[:1])
    for other in itertools.takewhile(lambda _: node.stat("evictions") < 200, itertools.count()):
        own.save(other, blocks[:5])
    # A prompt that loses its head first has no hit left by now.
    assert 50 < len(own.load("long", blocks)) < 200


def test_a_load_that_finds_part_of_one_block_is_a_plain_miss(node, host, log):
    own = host("zlib")
    with spoil_the_bus(own.device):
        own.save(0, [0, 1])
    own.loader._capacity, before = lambda pages: 1, own.blocks(3)
    assert own.load(0, [2, 3]) == {2}
    wait_until(lambda: node.stat("recheck.corrupt") == 1)
    assert own.load(0, [2, 3]) == {2} and own.blocks(3) == before
    assert "failed to move" not in log.text


def test_a_load_keeps_nothing_past_a_missing_batch(host, log):
    own = host("zlib")
    own.save(0, [0, 1, 2])
    own.loader._capacity, scatter = lambda pages: 1, own.pages.scatter

    def failing(block_ids, rows):
        if block_ids == [4]:
            wait_until(lambda: own.blocks(5) == own.blocks(2))
            raise RuntimeError("the second batch")
        scatter(block_ids, rows)

    own.pages.scatter = failing
    assert own.load(0, [3, 4, 5]) == {3} and "the second batch" in log.text


@pytest.mark.parametrize("is_direct", [False, True])
@NO_INTERPRETER
def test_an_engine_gets_its_hits_through_a_device(model, node, monkeypatch, is_direct):
    device, asked = StandIn(is_direct=is_direct), tokens(1, 1030)
    monkeypatch.setattr(_worker, "Device", lambda *_: device)
    with DryEngine(model, patient(node), "sliding") as engine:
        assert engine.ask(asked) == 0
        engine.forget()
        saved = device.copied
        assert engine.ask(asked) == 1024 and saved and (device.copied == saved) == is_direct


def test_a_mover_takes_one_core_and_leaves_the_engine_its_own():
    device, engines = DEVICES["cpu"](), torch.get_num_threads()
    with ThreadPoolExecutor(1, initializer=device.enter_thread) as mover:
        assert mover.submit(torch.get_num_threads).result() == 1
    assert torch.get_num_threads() == engines


@NO_GPU
def test_a_save_waits_for_the_compute_stream(host):
    writer, reader = host("cuda"), host("cpu")
    torch.cuda._sleep(1 << 30)
    writer.memory.zero_()
    writer.save(0, [1])
    assert reader.load(0, [2]) == {2} and not reader.memory[:, 2].any()


@pytest.mark.parametrize("kind", ["zlib", ON_CUDA])
def test_memory_that_the_device_will_not_pin_is_replaced(host, kind):
    device = DEVICES[kind]()
    pin = device.pin
    # CUDA refuses the second registration.
    device.pin = lambda *of: kind == "cuda" and pin(*of) and pin(*of)
    own = host(device)
    assert not any(slot._host.shared for slot in own.loader._turns._free)
    assert own.save(0, [5]) == {5} and own.load(0, [0]) == {0} and own.blocks(0) == own.blocks(5)
