"""Measures time to first token on 2,000-token prompts, in interleaved rounds."""

import argparse
import statistics
import tempfile
from pathlib import Path

from engine import Engine, connector, prompt
from support import MODEL, Node


def measure(plain, cached, asked, is_plain_first):
    def timed(engine, expected):
        seconds, hit = engine.time_to_first_token(asked)
        assert hit == expected, f"{hit} tokens were cached, and not {expected}"
        return seconds

    times = {}
    for engine in (plain, cached) if is_plain_first else (cached, plain):
        if engine is plain:
            times["no connector"], times["own cache"] = timed(plain, 0), timed(plain, 1920)
        else:
            times["miss"] = timed(cached, 0)
            cached.forget()
            times["hit"] = timed(cached, 1920)
        engine.forget()
    return times


def spread(values, unit=""):
    return f"{statistics.median(values):.3f}{unit} ({min(values):.3f} to {max(values):.3f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    environment = {"VLLM_LOGGING_LEVEL": "ERROR"}
    with (
        tempfile.TemporaryDirectory() as folder,
        Node(Path(folder, "node"), "1GiB") as node,
        Engine(MODEL, environment) as plain,
        Engine(MODEL, environment, kv_transfer_config=connector(node.address, node)) as cached,
    ):
        # The first round warms both engines up.
        rounds = [
            measure(plain, cached, prompt(n, 2000), n % 2) for n in range(arguments.rounds + 1)
        ][1:]
    for name in ("no connector", "miss", "own cache", "hit"):
        print(f"{name:>24}  {spread([times[name] for times in rounds], ' s')}")
    for over, under in [("no connector", "hit"), ("hit", "own cache"), ("miss", "no connector")]:
        ratios = [times[over] / times[under] for times in rounds]
        print(f"{over + ' / ' + under:>24}  {spread(ratios)}")


if __name__ == "__main__":
    main()
