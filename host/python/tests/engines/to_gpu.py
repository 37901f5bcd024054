"""Measures Llama-3-8B's KV on its way between a GPU and a node, through the connector's movers.

With no GPU a stand-in takes its place, which shows the work that is left for the CPU.
"""

import argparse
import contextlib
import math
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil
import torch
from first_token import spread
from moving import movers, start
from support import Node

from kvdock._gpu.checksums import Checksums
from kvdock.vllm._device import Device
from kvdock.vllm._pages import Pages
from kvdock.vllm._settings import Connection, Settings

LAYERS, TOKENS, HEADS, WIDTH, PIECES, BLOCK_BYTES = 32, 16, 8, 256, 4, 2 << 20
SHORT_BLOCKS = 16
HAS_GPU = torch.cuda.is_available()


def on_a_gpu(memory):
    """By where the checksums are computed, and where the node writes."""
    by_cpu, by_gpu, direct = (Device(memory.device, allows) for allows in (False, False, True))
    assert by_gpu.checksums, "the kernel does not work on this GPU; see the warning above"
    by_cpu.checksums = None
    devices = {"CPU checksums": by_cpu, "GPU checksums": by_gpu}
    return devices | ({"straight to the GPU": direct} if direct.is_direct else {})


class FreeChecksums(Checksums):
    def __init__(self):
        pass

    def fold(self, rows):
        return torch.zeros(len(rows), 256, dtype=torch.uint8)


class FreeDevice(Device):
    """Every byte is zero, so it is right without doing anything. A GPU would take no CPU either."""

    def __init__(self, checksums):
        super().__init__(torch.device("cpu"))
        self.is_host, self.checksums = False, checksums

    def copy(self, target, source):
        pass

    def pin(self, memory, owner):
        return True


class FreePages(Pages):
    """It prepares each copy, and makes none."""

    def gather(self, block_ids, staged):
        self._index(block_ids)

    scatter = gather


def on_a_stand_in(_):
    return {"CPU checksums": FreeDevice(None), "device checksums": FreeDevice(FreeChecksums())}


def pinned_copy(host, memory):
    """GB/s of the bus itself."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    memory.copy_(host, non_blocking=True)
    torch.cuda.synchronize()
    return memory.nbytes / (time.perf_counter() - started) / 1e9


def shim_seconds():
    """The CPU time of the client's own threads, which never take the GIL."""
    threads = Path("/proc/self/task").iterdir()
    own = (thread for thread in threads if (thread / "comm").read_text() == "kvdock\n")
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in own) / 1e9


def timed(mover, node, prompt, blocks):
    def others():
        return shim_seconds(), sum(node.cpu_times()[:2]) if node else math.nan

    def own():
        return time.perf_counter(), time.process_time()

    # In this order, the time to read /proc is left out.
    others_before, own_before = others(), own()
    moved = start(mover, prompt, range(blocks)).result()
    clocks = zip((*own(), *others()), (*own_before, *others_before), strict=True)
    wall, process, shims, nodes = (after - before for after, before in clocks)
    assert len(moved.block_ids) == blocks, "blocks were missed; give the node more memory"
    size = moved.size / 1e9
    figures = {"Python CPU, s/GB": (process - shims) / size, "shim CPU, s/GB": shims / size}
    figures |= {"node CPU, s/GB": nodes / size}
    return ({"GB/s": size / wall} if HAS_GPU else {}) | figures


def short_load(loader, prompt, blocks, is_beside_a_long_one):
    long = start(loader, prompt, range(blocks if is_beside_a_long_one else 0))
    started = time.perf_counter()
    moved = start(loader, prompt, range(blocks, blocks + SHORT_BLOCKS)).result()
    seconds = time.perf_counter() - started
    long.result()
    assert len(moved.block_ids) == SHORT_BLOCKS
    return seconds * 1000


def measure(settings, node, blocks, rounds):
    shape = (LAYERS, blocks + SHORT_BLOCKS, TOKENS, HEADS, WIDTH)
    memory = torch.empty(shape, dtype=torch.int16, device="cuda" if HAS_GPU else "cpu")
    if HAS_GPU:
        right = memory.random_().clone()
        host = right.cpu().pin_memory()
    # A GPU's usual order, in which a token's heads lie together.
    pages = (Pages if HAS_GPU else FreePages)(list(memory.transpose(2, 3)), shape[1], PIECES)
    connection = Connection(settings, settings.timeout, None)
    devices = (on_a_gpu if HAS_GPU else on_a_stand_in)(memory)
    both = {name: movers(pages, device, connection) for name, device in devices.items()}
    figures = defaultdict(list)
    for number in range(rounds + 1):
        for name, (saver, loader) in both.items():
            prompt = f"{time.time_ns()} {number} {name}"
            limit = HAS_GPU and pinned_copy(host, memory)
            saved = timed(saver, node, prompt, blocks)
            if HAS_GPU:
                memory.zero_()
                torch.cuda.synchronize()
            loaded = timed(loader, node, prompt, blocks)
            if HAS_GPU:
                assert torch.equal(memory[:, :blocks], right[:, :blocks])
                loaded |= {"pinned copy, GB/s": limit, "of that": loaded["GB/s"] / limit}
                loaded["32 MiB alone, ms"] = short_load(loader, prompt, blocks, False)
                loaded["32 MiB beside a long one, ms"] = short_load(loader, prompt, blocks, True)
            for way, found in (("save", saved), ("load", loaded)):
                for what, value in found.items():
                    figures[name, way, what].append(value)
    where = torch.cuda.get_device_name() if HAS_GPU else "a stand-in"
    print(f"over {connection._open().link()}, on {where}")
    # The first round warms the memory up.
    for (name, way, what), (_, *values) in figures.items():
        print(f"{name:>20}  {way}  {what:<30}{spread(values)}")
    for name, device in devices.items():
        if name.startswith("straight") and not device._has_landed:
            print(f"{name}: nothing landed there, so those figures are for staging too")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--mebibytes", type=int, default=1024, help="of a job")
    parser.add_argument("--link", nargs="+", default=["shm", "tcp"])
    parser.add_argument(
        "--server", help="a node with thrice a job's memory; by default it starts one"
    )
    parser.add_argument("--token-file", help="for that node")
    arguments = parser.parse_args()
    # Idle OpenMP threads spin, which would count as the connector's work.
    torch.set_num_threads(1)
    server, token_file, process = arguments.server, arguments.token_file, None
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if not server:
            node = stack.enter_context(Node(Path(folder, "node"), f"{3 * arguments.mebibytes}MiB"))
            server, token_file = node.address, node.add_tenant("bench")
            process = psutil.Process(node.process.pid)
        blocks = (arguments.mebibytes << 20) // BLOCK_BYTES
        for link in arguments.link:
            measure(Settings(server, token_file, link), process, blocks, arguments.rounds)


if __name__ == "__main__":
    main()
