"""Measures what cutting blocks by head costs an engine of one rank, with Llama-3-8B's KV."""

import argparse
import math
import statistics
import tempfile
import time
from pathlib import Path

import torch
from first_token import spread
from support import Node

from kvdock import Share, content_id
from kvdock.vllm._messages import Job, Part, Run, Scope
from kvdock.vllm._metrics import Tally
from kvdock.vllm._mover import Loader, Saver
from kvdock.vllm._pages import Pages
from kvdock.vllm._parts import Holding
from kvdock.vllm._settings import Connection, Settings

LAYERS, BLOCKS, TOKENS, HEADS, WIDTH = 32, 128, 16, 8, 256
SCOPE = Scope("default", *[content_id("any")] * 3, None)


def movers(layers, pieces, connection):
    pages = Pages(layers, BLOCKS, pieces)
    heads = Share(0, pieces, pieces)
    part = Part(0, TOKENS, pages.block_bytes, "bfloat16", "bench", Share(0, 1, 1), heads)
    groups = {0: Holding(part, pages, None, (0, 1))}
    return Saver(groups, connection, Tally()), Loader(groups, connection, Tally())


def gigabytes_a_second(mover, seed):
    names = [f"{seed} {at}".encode() for at in range(BLOCKS)]
    job = Job("job", SCOPE, None, "", [Run(0, names, {at: at for at in range(BLOCKS)})], math.inf)
    started = time.perf_counter()
    moved = mover.submit(job, lambda: True).result()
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
        cases = {pieces: movers(layers, pieces, connection) for pieces in (1, 4, 8)}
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
