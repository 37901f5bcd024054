"""The jobs. Each function prepares one, and gives the part that is timed."""

import functools
import itertools
import json
import math
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .client import Client, Payloads, lay_out
from .job import Done, Job

# A store that does not replace first removes this share of its blocks at once.
_REMOVALS_PER_PASS = 16


@functools.cache
def _keys(client: Client, first: int, count: int) -> list[Any]:
    return client.keys(range(first, first + count), is_chain=False)


def _whole(call: Callable[[list[Any]], int], keys: list[Any]) -> None:
    if (prefix := call(keys)) < len(keys):
        sys.exit(f"a {call.__name__} failed at block {prefix} of {len(keys)}")


def one_pass(client: Client, job: Job) -> Callable[[], Done]:
    """Stores every block with its own bytes, or loads every block and compares them."""
    keys, numbers = _keys(client, job.first, job.count), range(job.first, job.first + job.count)
    blocks = lay_out(client, job.block_size, job.batch, job.pieces)
    payloads = Payloads(numbers, job.block_size)

    def run() -> Done:
        for first in range(0, job.count, job.batch):
            batch = slice(first, first + job.batch)
            if job.op == "verify":
                _whole(client.load, keys[batch])
            for number, pieces in zip(numbers[batch], blocks, strict=False):
                (payloads.fill if job.op == "fill" else payloads.check)(number, pieces)
            if job.op == "fill":
                _whole(client.store, keys[batch])
        return Done()

    return run


def repeat(client: Client, job: Job) -> Callable[[], Done]:
    """Reads pick their batch at random, and stores go round the set."""
    if not (count := job.count // job.batch):
        sys.exit("the working set is too small to give each client a batch")
    keys = _keys(client, job.first, job.count)[: count * job.batch]
    batches = [keys[first : first + job.batch] for first in range(0, len(keys), job.batch)]
    lay_out(client, job.block_size, job.batch, job.pieces)
    call, is_store, is_lookup = getattr(client, job.op), job.op == "store", job.op == "lookup"
    per_removal = math.ceil(count / _REMOVALS_PER_PASS)

    def run(seconds: float) -> Done:
        done, started = Done(), time.perf_counter()
        for turn in itertools.count():
            position = turn % count if is_store else int(random.random() * count)
            before = time.perf_counter()
            # A run ends only with every block back in the cache.
            if not is_store or position % per_removal == 0:
                done.seconds = before - started
                if turn and done.seconds >= seconds:
                    break
                if is_store:
                    ahead = position * job.batch
                    client.make_way(keys[ahead : ahead + per_removal * job.batch])
            _whole(call, batches[position])
            if is_lookup:
                done.latencies.append(time.perf_counter() - before)
            done.blocks += job.batch
            if job.period:
                time.sleep(max(0, before + job.period - time.perf_counter()))
        return done

    # This opens the connections, and registers the buffers.
    run(job.seconds / 20)
    return lambda: run(job.seconds)


def replay(client: Client, job: Job) -> Callable[[], Done]:
    """For each prompt: looks it up, loads and compares its cached prefix, and stores the rest."""
    numbers: dict[int, int] = {}
    prompts = [
        [numbers.setdefault(block, len(numbers)) for block in json.loads(line)["hash_ids"]]
        for line in Path(job.trace).read_text().splitlines()
        if line.strip()
    ]
    requests = [(prompt, client.keys(prompt, is_chain=True)) for prompt in prompts if prompt]
    blocks = lay_out(client, job.block_size, max(map(len, prompts)), pieces=1)
    payloads = Payloads(range(len(numbers)), job.block_size)

    def run() -> Done:
        hits, started = 0, time.perf_counter()
        for prompt, keys in requests:
            if prefix := client.lookup(keys):
                prefix = client.load(keys[:prefix])
            for number, pieces in zip(prompt[:prefix], blocks, strict=False):
                payloads.check(number, pieces)
            for number, pieces in zip(prompt[prefix:], blocks, strict=False):
                payloads.fill(number, pieces)
            if prefix < len(keys):
                client.store(keys[prefix:])
            hits += prefix
        return Done(hits, time.perf_counter() - started)

    return run
