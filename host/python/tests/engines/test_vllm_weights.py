"""What becomes of the cache as an engine's weights change. See `dry_model`."""

from unittest import mock

import pytest
import torch
from dry_engine import DryEngine, patient
from engine import tokens
from vllm.v1.engine.core import EngineCore

from kvdock.vllm._watch import WeightWatch

ASKED = tokens(1, 70)


def update(engine, value):
    engine.forget()
    engine.core.collective_rpc(lambda worker: worker.get_model().load_weights([(2, value)]))


@pytest.mark.parametrize("tensor", range(5))
def test_a_write_that_nobody_announces_ends_loads_and_saves(model, node, tensor):
    with DryEngine(model, patient(node)) as engine:
        engine.ask(ASKED)
        engine.forget()
        engine.ask(tokens(3, 5))
        engine.runner.model.weights[tensor].data += 1
        stored = node.stat("put.ok")
        engine.ask(ASKED, weights=1), engine.ask(tokens(2, 70), weights=1)
        assert engine.off == "changed_weights" and node.stat("put.ok") == stored
        assert [engine.ask_kvdock(ASKED, weights=1) for _ in range(2)] == [0, 64]
        assert engine.off == ""


def test_one_element_that_a_call_from_outside_writes_is_noticed(model, node):
    with DryEngine(model, patient(node)) as engine:
        engine.ask(ASKED)
        engine.forget()
        engine.core.collective_rpc(lambda worker: worker.get_model().weights[2].data[1001].add_(1))
        assert engine.ask(ASKED) == 0


def test_scales_that_each_image_sets_are_no_weights(model, node):
    with DryEngine(model, patient(node)) as engine:
        engine.ask(ASKED)
        attention = engine.runner.model.encoder = torch.nn.Module()
        attention._fp8_dynamic_scale = True
        attention.register_buffer("_fp8_q_scale", torch.ones(1))
        assert engine.ask_kvdock(ASKED) == 64
        attention._fp8_dynamic_scale = False
        assert engine.ask_kvdock(ASKED) == 0


def test_no_block_moves_in_a_step_that_cannot_check_the_weights(model, node):
    no_memory = mock.patch.object(WeightWatch, "start_check", side_effect=torch.OutOfMemoryError)
    with DryEngine(model, patient(node)) as engine:
        with no_memory:
            engine.ask(ASKED)
        assert [engine.ask_kvdock(ASKED) for _ in range(2)] == [0, 64]


def test_the_same_weights_keep_their_name(model, node):
    with DryEngine(model, patient(node), core=EngineCore) as engine:
        engine.ask(ASKED)
        engine.core.sleep(1), engine.core.wake_up()
        assert engine.ask_kvdock(ASKED) == 64
        update(engine, 5)
        assert engine.ask(ASKED, weights=5) == 0
        update(engine, 0)
        assert engine.ask(ASKED) == 64


def test_engines_share_an_update_only_under_one_version_and_with_the_same_bytes(model, node):
    def hit_after(value, version):
        with DryEngine(model, patient(node)) as engine:
            update(engine, value)
            if version:
                engine.core.set_weight_version(version)
            return engine.ask(ASKED, weights=value)

    updates = [(5, None), (5, None), (5, "a"), (5, "a"), (5, "b"), (6, "a"), (0, None)]
    assert [hit_after(*one) for one in updates] == [0, 0, 0, 64, 0, 0, 0]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_request_that_runs_through_an_update_saves_nothing_of_both(model, node, is_async):
    with DryEngine(model, patient(node), async_scheduling=is_async) as engine:
        name = engine.submit(ASKED, 100)
        engine.step_until(lambda: len(engine.replies[name]) > 10)
        engine.core.collective_rpc(lambda worker: worker.get_model().load_weights([(2, 5)]))
        engine.core.set_weight_version("a")
        later = ASKED + engine.replies[name] + tokens(2, 3)
        engine.drain()
        assert engine.ask_kvdock(later, weights=5) == 0
        update(engine, 0)
        assert engine.ask(later) == 64
