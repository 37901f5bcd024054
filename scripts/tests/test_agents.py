"""What `scripts/agents` makes of AIPerf's reports. The gate `agents` runs it on real servers."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "lib"))

from agents import AgentsError, figures_of, table

EXPORT = {
    "request_count": {"unit": "requests", "avg": 6.0},
    "time_to_first_token": {"unit": "ms", "avg": 1.0, "p50": 20.0, "p99": 90.0},
    "output_token_throughput": {"unit": "tokens/sec", "avg": 300.0},
    "request_throughput": {"unit": "requests/sec", "avg": 2.0},
}


def test_a_ratio_is_taken_within_each_round():
    figures = figures_of(EXPORT, 6)
    slow, fast = (
        {name: [v * k for k in ks] for name, v in figures.items()} for ks in ([2, 8], [1, 2])
    )
    lines = table({"slow": slow, "fast": fast}).splitlines()
    assert " ".join(lines[2].split()) == "fast 30 (20 to 40) 0.375 (0.25 to 0.5) of slow"


def test_a_round_with_a_failed_turn_gives_no_figures():
    with pytest.raises(AgentsError, match="answered 6 of 7 turns"):
        figures_of(EXPORT, 7)


def test_a_server_that_does_not_stream_gives_no_figures():
    with pytest.raises(AgentsError, match="must stream"):
        figures_of({**EXPORT, "time_to_first_token": None}, 6)
