"""Measures what cutting blocks by head costs an engine of one rank, with Llama-3-8B's KV."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from first_token import spread
from moving import movers, start
from support import Node

from kvdock.vllm._device import Device
from kvdock.vllm._pages import Pages
from kvdock.vllm._settings import Connection, Settings

LAYERS, BLOCKS, TOKENS, HEADS, WIDTH = 32, 128, 16, 8, 256


def gigabytes_a_second(mover, seed):
    started = time.perf_counter()
    moved = start(mover, seed, range(BLOCKS)).result()
    assert len(moved.block_ids) == BLOCKS
    return moved.size / (time.perf_counter() - started) / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--link", default="shm")
    arguments = parser.parse_args()
    # A GPU's usual order, in which a token's heads lie together and so cost most to part.
    memory = torch.ones(LAYERS, BLOCKS, TOKENS, HEADS, WIDTH, dtype=torch.bfloat16)
    layers = list(memory.transpose(2, 3))
    with tempfile.TemporaryDirectory() as folder, Node(Path(folder, "node"), "1GiB") as node:
        connection = Connection(Settings(node.address, node.token_file, arguments.link), 30, None)
        device = Device(memory.device)
        cases = {n: movers(Pages(layers, BLOCKS, n), device, connection) for n in (1, 4, 8)}
        # The first round warms the memory up.
        rounds = [
            {n: [gigabytes_a_second(one, seed) for one in both] for n, both in cases.items()}
            for seed in range(arguments.rounds + 1)
        ][1:]
    for pieces in cases:
        for column, name in enumerate(["save", "load"]):
            speeds = [each[pieces][column] for each in rounds]
            ratio = statistics.median(each[pieces][column] / each[1][column] for each in rounds)
            print(f"{pieces} piece(s), {name}: {spread(speeds, ' GB/s')}, {ratio:.2f} of whole")


if __name__ == "__main__":
    main()
