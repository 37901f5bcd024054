"""Prompts so long that a job names only its own part of them. See `dry_model`."""

import pickle

import pytest
import tiny
from dry_engine import DryEngine, drafting, patient
from engine import TO_PREFILL, TWO_RANKS, tokens

from kvdock.vllm._mover import Saver

LONG = {"max_model_len": 20_000, "max_num_batched_tokens": 4096}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.model(tmp_path_factory.mktemp("model"), max_position_embeddings=20_000)


@pytest.mark.parametrize("kind", ["full", "sliding", "latent_and_recurrent", "draft"])
def test_a_long_prompt_is_saved_and_loaded_from_its_middle(model, node, kind):
    arguments = drafting(model) if kind == "draft" else {"kind": kind}
    asked = tokens(1, 18_440)
    with DryEngine(
        model, patient(node), num_gpu_blocks_override=2000, **LONG, **arguments
    ) as engine:
        assert engine.ask(asked[:17_000], salt="ann") == 0
        # With a draft, older releases leave the last block out of their own hit.
        assert engine.ask(asked, salt="ann") <= 32
        assert engine.ask_kvdock(asked, salt="ann") == 18_432
        assert engine.ask_kvdock(asked[:17_000], salt="ann") > 0
        assert 0 < engine.ask(asked, salt="ann") < 2000
        assert engine.ask_kvdock(asked[:5000], salt="bob") == 0


def test_two_ranks_hand_a_long_prompt_to_one(model, node):
    asked, settings = tokens(1, 10_011), patient(node, store_tp_size=4)
    two_ranks = {"environment": TWO_RANKS, "tensor_parallel_size": 2}
    with DryEngine(model, settings, "four_heads", **LONG, **two_ranks) as two:
        name = two.submit(asked, 1, params=TO_PREFILL)
        two.drain()
    with DryEngine(model, settings, "four_heads", **LONG) as one:
        assert one.ask(asked) == 9984
    with DryEngine(model, settings, "four_heads", **LONG, **two_ranks) as other:
        assert other.ask(asked, params=two.params[name]) == 10_010


def test_a_save_of_generated_tokens_does_not_grow_with_the_prompt(model, node, monkeypatch):
    jobs, submit = [], Saver.submit
    monkeypatch.setattr(Saver, "submit", lambda *of: jobs.append(of[1]) or submit(*of))
    with DryEngine(model, patient(node), **LONG) as engine:

        def last_job_bytes(length):
            engine.ask(tokens(length, length), 40)
            return len(pickle.dumps(jobs[-1]))

        assert last_job_bytes(19_200) < 1.05 * last_job_bytes(9600)
