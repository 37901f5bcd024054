"""What the connector does not understand turns the cache off, and leaves the engine running."""

from unittest import mock

import pytest
import torch
from dry_engine import DryEngine, patient
from engine import tokens

from kvdock.vllm._insides import request
from kvdock.vllm._insides.worker import Runner


def unknown_release(monkeypatch):
    monkeypatch.setattr("kvdock.vllm._insides.release.version", lambda: "0.99.0")


def name_gone_from_a_worker(monkeypatch):
    monkeypatch.setattr(Runner, "hidden_weights", lambda runner: runner._runner.renamed)


def name_gone_from_a_request(monkeypatch):
    monkeypatch.setattr(request, "_CHANGING", ("renamed",))


def full_device(monkeypatch):
    monkeypatch.setattr("kvdock.vllm._mover.Slot", mock.Mock(side_effect=torch.OutOfMemoryError))


CASES = [
    (unknown_release, {}, "release", "and not 0.99.0"),
    (None, {"kind": "cross", "enable_prefix_caching": False}, "model", "CrossAttentionManager"),
    (name_gone_from_a_worker, {}, "error", "renamed"),
    (name_gone_from_a_request, {}, "error", "renamed"),
    (full_device, {}, "error", "lower --gpu-memory-utilization"),
    (None, {"load_format": "tensorizer"}, "unnamed_weights", "give the setting 'weights'"),
]


@pytest.mark.parametrize(("spoil", "arguments", "reason", "words"), CASES)
def test_the_engine_runs_and_says_why(
    model, node, monkeypatch, log, spoil, arguments, reason, words
):
    spoil and spoil(monkeypatch)
    with DryEngine(model, patient(node), **arguments) as engine:
        assert [engine.ask_kvdock(tokens(1, 70)) for _ in range(2)] == [0, 0]
        assert engine.off == reason and node.stat("put.ok") == 0
    assert "kvdock is off" in log.text and words in log.text


@pytest.mark.parametrize(("spoil", "arguments", "reason", "words"), CASES)
def test_a_setting_makes_it_an_error(model, node, monkeypatch, spoil, arguments, reason, words):
    spoil and spoil(monkeypatch)
    with (
        pytest.raises((ValueError, AttributeError), match=words),
        DryEngine(model, patient(node, require_cache=True), **arguments) as engine,
    ):
        engine.ask(tokens(1, 70))
