"""Each kind of state, under vLLM's real scheduler and in its real tensors. See `dry_model`."""

import dataclasses
import random

import pytest
import torch
from dry_engine import KINDS, DryEngine, drafting, patient
from dry_model import WRONG_TOKEN, right_reply
from engine import CORES, tokens
from support import Proxy
from vllm.distributed.eplb.eplb_state import EplbModelState

from kvdock.vllm._staging import Staging


@pytest.mark.parametrize("kind", KINDS)
def test_a_hit_gives_the_cold_tokens_and_a_failed_load_is_computed(model, node, kind):
    proxy, asked = Proxy(node), tokens(1, 1030)
    with DryEngine(model, patient(node, proxy.address), kind) as engine:
        assert engine.ask(asked) == 0
        assert engine.ask_kvdock(asked) == 1024

        longer = asked + tokens(2, 520)
        assert engine.ask(longer) == 0
        assert engine.ask_kvdock(asked) == 1024
        assert engine.ask(longer) == 512, "a load extends a hit in the engine's own cache"

        proxy.cut_loads()
        engine.ask_kvdock(asked)
        assert engine.figures["failed_loads"] == 1


@pytest.mark.parametrize("kind", KINDS)
def test_the_dry_model_notices_a_block_that_was_not_loaded(model, node, kind, monkeypatch):
    asked, copy_in = tokens(1, 1030), Staging.copy_in
    with DryEngine(model, patient(node), kind) as engine:
        engine.ask(asked)
        engine.forget()
        monkeypatch.setattr(
            Staging,
            "copy_in",
            lambda own, pages, ids, slot: copy_in(own, pages, [0, *ids[1:]], slot),
        )
        name = engine.submit(asked, 1)
        engine.drain()
        assert engine.replies[name] == [WRONG_TOKEN]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_hit_keeps_a_drafts_acceptance_rate(model, node, is_async):
    asked = tokens(1, 520)
    with DryEngine(model, patient(node), async_scheduling=is_async, **drafting(model)) as engine:

        def ask(prompt):
            engine.forget()
            with engine.counting() as figures:
                loaded = engine.ask(prompt, 61)
            assert 3 * figures["accepted"] == 2 * figures["drafted"] > 0
            return loaded

        assert [ask(asked), ask(asked)] == [0, 512]
        # The draft's KV of a block's last token depends on the token after it.
        assert ask(asked[:512] + tokens(2, 8)) == 480
        # Rejected tokens had these slots first.
        assert ask(asked + right_reply(asked, 61)) == 576


def test_latent_kv_beside_recurrent_layers_is_stored_once(model, node, monkeypatch):
    ranks = {"VLLM_CPU_OMP_THREADS_BIND": f"{CORES[0]}|{CORES[-1]}"}
    with DryEngine(
        model, patient(node), "latent_and_recurrent", environment=ranks, tensor_parallel_size=2
    ) as engine:
        assert [engine.ask_kvdock(tokens(1, 1030)) for _ in range(2)] == [0, 1024]
    # Sixteen latent blocks, and each rank's recurrent state.
    assert (node.stat("put.ok"), node.stat("put.exists")) == (16 + 2, 0)


def test_experts_that_move_keep_the_cache_and_experts_that_change_do_not(model, node):
    fields = {field.name for field in dataclasses.fields(EplbModelState)}
    assert {"model", "physical_to_logical_map"} <= fields

    def balance(config):
        config.parallel_config.enable_eplb = True

    asked = tokens(1, 70)
    with DryEngine(model, patient(node), change=balance) as engine:
        experts, placement = engine.runner.model.experts.data, engine.runner.placement[0]
        engine.ask(asked)
        for seed in range(3):
            order = torch.tensor(random.Random(seed).sample(range(4), 4))
            experts.copy_(experts[order]), placement.copy_(placement[order])
            engine.ask(tokens(10 + seed, 70))
            assert engine.ask_kvdock(tokens(10 + seed, 70)) == 64
            assert engine.ask_kvdock(asked) == 64
        engine.forget()
        experts[2] += 1
        assert engine.ask(asked, weights=1) == 0

        # An update that comes right after a move is not taken for a part of it.
        assert engine.ask_kvdock(asked, weights=1) == 64
        engine.forget()
        placement.copy_(placement.flip(0)), experts.copy_(experts.flip(0) + 1)
        engine.runner.model.load_weights([])
        assert engine.ask(asked, weights=5) == 0
