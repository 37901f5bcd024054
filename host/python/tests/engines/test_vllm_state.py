"""Each kind of state, under vLLM's real scheduler and in its real tensors. See `dry_model`."""

import random

import numpy
import pytest
from dry_engine import KINDS, DryEngine, drafting, patient
from dry_model import WRONG_TOKEN, right_reply
from engine import TWO_RANKS, tokens
from support import Proxy
from vllm.distributed.eplb import eplb_state, rebalance_execute
from vllm.distributed.eplb.rebalance_execute import TransferMetadata

from kvdock.vllm._pages import Pages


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
    asked, scatter = tokens(1, 1030), Pages.scatter
    with DryEngine(model, patient(node), kind) as engine:
        engine.ask(asked)
        engine.forget()
        monkeypatch.setattr(
            Pages, "scatter", lambda pages, ids, rows: scatter(pages, [0, *ids[1:]], rows)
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


def test_latent_kv_beside_recurrent_layers_is_stored_once(model, node):
    ranks = {"environment": TWO_RANKS, "tensor_parallel_size": 2}
    with DryEngine(model, patient(node), "latent_and_recurrent", **ranks) as engine:
        assert [engine.ask_kvdock(tokens(1, 1030)) for _ in range(2)] == [0, 1024]
    # Sixteen latent blocks, and each rank's recurrent state.
    assert (node.stat("put.ok"), node.stat("put.exists")) == (16 + 2, 0)


def balance(config):
    config.parallel_config.enable_eplb = True


def move_experts(engine, seed):
    """With vLLM's own function, which each of its two ways to move them calls by its own name."""
    experts, everywhere = engine.runner.model.experts.data, numpy.ones(4, bool)
    order = random.Random(seed).sample(range(4), 4)
    (eplb_state, rebalance_execute)[seed % 2].move_from_buffer(
        expert_weights=[experts.view(4, 2, -1)],
        expert_weights_buffers=[experts.view(4, 2, -1)[order]],
        transfer_metadata=TransferMetadata(~everywhere, everywhere, ~everywhere, 0, [], []),
        new_indices=numpy.array(order),
        ep_rank=0,
    )


def test_experts_that_move_keep_the_cache(model, node):
    asked = tokens(1, 70)
    with DryEngine(model, patient(node), change=balance) as engine:
        engine.ask(asked)
        for seed in range(4):
            before = engine.runner.model.experts.clone()
            move_experts(engine, seed)
            assert not before.equal(engine.runner.model.experts)
            engine.ask(tokens(10 + seed, 70))
            assert engine.ask_kvdock(tokens(10 + seed, 70)) == 64
            assert engine.ask_kvdock(asked) == 64


@pytest.mark.parametrize("is_audited", [False, True])
def test_a_write_between_two_moves_is_not_taken_for_them(model, node, is_audited):
    asked = tokens(1, 70)
    with DryEngine(model, patient(node), change=balance) as engine:
        engine.ask(asked)
        engine.ask_kvdock(tokens(3, 5))
        move_experts(engine, 0)
        engine.runner.model.experts.data[2] += 1
        move_experts(engine, 1)
        if is_audited:
            engine.forget()
        engine.ask(asked, weights=1)
        assert engine.off == ("" if is_audited else "changed_weights")
