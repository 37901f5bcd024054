"""Which engines of different tensor-parallel sizes share blocks. See `dry_model`."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from dry_engine import DryEngine, patient
from engine import TWO_RANKS, tokens
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from kvdock import Share
from kvdock.vllm._insides.heads import Heads
from kvdock.vllm._parts import _pieces


@pytest.mark.parametrize(
    ("kind", "hit"),
    [
        ("four_heads", 192),
        ("one_head", 192),
        ("sparse", 192),
        ("own_order", 0),
        ("latent_and_recurrent", 0),
    ],
)
def test_one_rank_and_two_share_what_they_lay_out_alike(model, node, kind, hit):
    first, second, settings = tokens(1, 200), tokens(2, 200), patient(node, store_tp_size=4)
    with DryEngine(model, settings, kind) as one:
        one.ask(first)
    with DryEngine(model, settings, kind, environment=TWO_RANKS, tensor_parallel_size=2) as two:
        assert [two.ask(first), two.ask(second), two.ask_kvdock(second)] == [hit, 0, 192]
    with DryEngine(model, settings, kind) as one:
        assert one.ask(second) == hit
    assert node.stat("put.exists") == 0, "ranks with the same heads take turns"


def test_fp8_is_cut_by_head_only_under_one_scale_for_all_heads(model, node):
    def start(scale):
        def quantise(config):
            config.cache_config.cache_dtype = "fp8"

        def set_scale(layer):
            layer._k_scale = layer._v_scale = torch.tensor(scale)

        with (
            mock.patch.object(CPUAttentionBackend, "supports_kv_cache_dtype", lambda _: True),
            mock.patch("dry_model.adjust", set_scale),
        ):
            return DryEngine(model, patient(node), change=quantise)

    stored = []
    for scale in (1.0, 1.0, 2.0, [1.0, 2.0]):
        with start(scale) as engine:
            engine.ask(tokens(1, 40))
        stored.append(node.stat("blocks"))
    assert stored == [2, 2, 4, 5]


@pytest.mark.parametrize(
    ("layers", "heads", "setting", "pieces"),
    [
        pytest.param(80, 8, None, [8, 8, 8, 8, 8], id="Llama 70B"),
        pytest.param(32, 8, None, [4, 4, 4, 8, 8], id="Llama 8B"),
        pytest.param(32, 8, 8, [8, 8, 8, 8, 8], id="Llama 8B for eight ranks"),
        pytest.param(32, 8, 1, [1, 2, 4, 8, 8], id="Llama 8B whole"),
        pytest.param(32, 32, None, [8, 8, 8, 8, 16], id="Llama 2 7B"),
        pytest.param(4, 8, None, [2, 2, 4, 8, 8], id="a small model"),
        pytest.param(61, 1, None, [1, 1, 1, 1, 1], id="MLA"),
    ],
)
def test_a_block_is_cut_by_its_size_and_not_by_the_engines(layers, heads, setting, pieces):
    def cut(ranks):
        held = max(heads // ranks, 1)
        page = torch.empty(1, held, 16, 256, dtype=torch.bfloat16, device="meta")
        last = Heads(Share(heads - held, held, heads), (0, 1), True, None)
        share, _ = _pieces(SimpleNamespace(tensors=[page] * layers, blocks=1, heads=last), setting)
        assert share.first + share.length == share.total == share.length * heads // held
        return share.total

    assert [cut(ranks) for ranks in (1, 2, 4, 8, 16)] == pieces
