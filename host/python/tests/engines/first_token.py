"""Measures time to first token on 2,000-token prompts, in interleaved rounds."""

import argparse
import contextlib
import statistics
import tempfile
from pathlib import Path

from engine import Engine, connector, prompt
from support import MODEL, Node


def measure(plain, cached, asked, is_plain_first):
    def timed(engine, expected):
        # The first request after a reset waits for a checksum of the weights, which is timed apart.
        checks.append(engine.time_to_first_token(prompt(0, 1))[0])
        seconds, hit = engine.time_to_first_token(asked)
        assert hit == expected, f"{hit} tokens were cached, and not {expected}"
        return seconds

    times, checks = {}, []
    for engine in (plain, cached) if is_plain_first else (cached, plain):
        if engine is plain:
            times["no connector"], times["own cache"] = timed(plain, 0), timed(plain, 1920)
        else:
            times["miss"] = timed(cached, 0)
            cached.forget()
            times["hit"] = timed(cached, 1920)
            times["one token after a reset"] = checks[-1]
        engine.forget()
    return times


def spread(values, unit=""):
    return f"{statistics.median(values):.3f}{unit} ({min(values):.3f} to {max(values):.3f})"


def measure_fresh_engines(count, is_plain_first):
    environment = {"VLLM_LOGGING_LEVEL": "ERROR"}
    with (
        tempfile.TemporaryDirectory() as folder,
        Node(Path(folder, "node"), "1GiB") as node,
        contextlib.ExitStack() as stack,
    ):
        order = 1 if is_plain_first else -1
        plain, cached = [
            stack.enter_context(Engine(MODEL, environment, kv_transfer_config=transfer))
            for transfer in [None, connector(node.address, node)][::order]
        ][::order]
        # The first round warms both engines up.
        return [measure(plain, cached, prompt(n, 2000), n % 2) for n in range(count + 1)][1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    # One process can be a fifth faster than its twin for as long as it lives.
    parser.add_argument("--pairs", type=int, default=6, help="how often both engines start afresh")
    parser.add_argument("--rounds", type=int, default=4, help="for each pair")
    arguments = parser.parse_args()
    pairs = (measure_fresh_engines(arguments.rounds, n % 2) for n in range(arguments.pairs))
    rounds = [times for pair in pairs for times in pair]
    for name in ("no connector", "miss", "own cache", "hit", "one token after a reset"):
        print(f"{name:>24}  {spread([times[name] for times in rounds], ' s')}")
    for over, under in [("no connector", "hit"), ("hit", "own cache"), ("miss", "no connector")]:
        ratios = [times[over] / times[under] for times in rounds]
        print(f"{over + ' / ' + under:>24}  {spread(ratios)}")


if __name__ == "__main__":
    main()
