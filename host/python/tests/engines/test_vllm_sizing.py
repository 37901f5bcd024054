"""What an operator sizes a node by: saved tokens, and a recorded trace. See `dry_model`."""

import json

import pytest
from dry_engine import DryEngine, patient
from engine import tokens


@pytest.mark.parametrize("kind", ["full", "sliding"])
def test_the_node_counts_each_loaded_token_once(model, node, kind):
    with DryEngine(model, patient(node), kind) as engine:
        engine.ask(tokens(1, 200))
        loaded = engine.ask_kvdock(tokens(1, 200))
    [shown] = node.ask("stats")["models"]
    assert shown["tokens_saved"] == loaded == 192


def test_a_trace_shows_shared_prefixes_and_no_tokens(model, node, tmp_path):
    trace, first = tmp_path / "trace.jsonl", tokens(1, 600)
    with DryEngine(model, patient(node, trace_file=str(trace))) as engine:
        engine.ask(first)
        engine.ask(first[:520] + tokens(2, 50))
        engine.ask(first, salt="ann")
    lines = [json.loads(line) for line in trace.read_text().splitlines()]
    assert [list(line) for line in lines] == [["timestamp", "input_length", "hash_ids"]] * 3
    assert [line["input_length"] for line in lines] == [600, 570, 600]
    ids = [one for line in lines for one in line["hash_ids"]]
    assert [ids.index(one) for one in ids] == [0, 1, 0, 3, 4, 5]
    assert node.ask("replay", trace, "--block-size", "4KiB")["hit_blocks"] == 1


def test_a_trace_that_cannot_be_written_fails_no_request(model, node, tmp_path):
    with DryEngine(model, patient(node, trace_file=str(tmp_path / "no/such/folder"))) as engine:
        engine.ask(tokens(1, 200))
        assert engine.ask_kvdock(tokens(1, 200)) == 192
