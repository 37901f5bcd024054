"""Measures what the connector's Python costs an engine on a prompt of 128,000 tokens.

It runs vLLM's real scheduler over `dry_model`, with blocks of 16 tokens in 4 pieces, as Llama-3-8B
has on a GPU. The pieces are small, so that their bytes count for little.
"""

import argparse
import pickle
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import dry_model
import tiny
from dry_engine import DryEngine, patient
from engine import tokens
from first_token import spread
from support import Node

from kvdock.vllm._lookup import Search
from kvdock.vllm._mover import Loader, Saver

TOKENS = 128_000
ENGINE = {
    "block_size": 16,
    "max_model_len": 131_072,
    "max_num_batched_tokens": 8192,
    "num_gpu_blocks_override": 9000,
}


def watch(owner, name):
    """Gives a list that gains each call's arguments, its start, and its thread's CPU time."""
    calls, method = [], getattr(owner, name)

    def watched(*arguments):
        started, cpu = time.perf_counter(), time.thread_time()
        result = method(*arguments)
        calls.append((arguments, started, time.thread_time() - cpu))
        return result

    setattr(owner, name, watched)
    return calls


def measure(engine, rounds):
    lookups, saves = watch(Search, "_look_up"), watch(Saver, "_run")
    loads, batches = watch(Loader, "_run"), watch(Loader, "_transfer")
    prompt, figures = tokens(1, TOKENS), defaultdict(list)
    engine.submit(prompt, 1)
    for number in range(rounds):
        engine.forget()
        batches.clear()
        # Each round ends in tokens of its own, and so has a save.
        with engine.counting() as counts:
            engine.submit(prompt + tokens(2 + number, 257), 1)
        assert counts["hit_tokens"] == TOKENS and counts["saved_blocks"] == 16, counts
        first_batch = min(started for _, started, _ in batches)
        (_, job, *_), _, save_seconds = saves[-1]
        figures["the lookup, ms of CPU"].append(lookups[-1][2] * 1000)
        figures["until a load's first batch, ms"].append((first_batch - loads[-1][1]) * 1000)
        figures["a save of 256 more tokens, ms of CPU"].append(save_seconds * 1000)
        figures["that save's message, KB"].append(len(pickle.dumps(job)) / 1000)
    for what, values in figures.items():
        print(f"{what:<40}{spread(values)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    # The model's own work would take minutes.
    dry_model.Cache.is_right = dry_model.Cache.write = lambda *_, **__: True
    with tempfile.TemporaryDirectory() as folder, Node(Path(folder, "node"), "1GiB") as node:
        model = tiny.model(Path(folder, "model"), max_position_embeddings=ENGINE["max_model_len"])
        node.token_file = node.add_tenant("bench")
        with DryEngine(model, patient(node, store_tp_size=4), "four_heads", **ENGINE) as engine:
            measure(engine, rounds)


if __name__ == "__main__":
    main()
