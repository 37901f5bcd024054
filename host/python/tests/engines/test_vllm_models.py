"""Each kind of state and of parallelism gives on a hit what vLLM's own cache gives."""

import os

import pytest
import tiny
from engine import TWO_RANKS, Engine, connector, kv_digests, prompt, warm_up
from support import Proxy

RECURRENT = {"enable_prefix_caching": True}
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_max": 2,
    "prompt_lookup_min": 1,
}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "mlp_only_layers": [0, 1, 2],
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
IS_INTERPRETED = "TRITON_INTERPRET" in os.environ
OWN_KERNELS = pytest.mark.skipif(
    IS_INTERPRETED, reason="vLLM cannot run this on borrowed kernels; the CPU build's gate does"
)


def count_nans_without_triton(_):
    """Triton's interpreter has no `isnan`."""
    from vllm.v1.worker.gpu.sample import sampler

    sampler.get_num_nans = lambda logits: logits.isnan().sum(-1).int()


@pytest.mark.parametrize(
    ("kind", "config", "arguments"),
    [
        pytest.param(
            "gemma3_text", tiny.SLIDING, {"max_num_batched_tokens": 512}, id="sliding and full"
        ),
        pytest.param("mistral", {"sliding_window": 256}, {}, id="sliding"),
        pytest.param("lfm2", tiny.CONVOLUTION, RECURRENT, id="convolution"),
        pytest.param(
            "qwen3_next",
            DELTA_NET,
            {**RECURRENT, "dtype": "bfloat16"},
            id="delta net",
            marks=OWN_KERNELS,
        ),
        pytest.param(
            "llama", {}, {"speculative_config": NGRAM}, id="ngram drafting", marks=OWN_KERNELS
        ),
        pytest.param("llama", {}, {"tensor_parallel_size": 2}, id="tensor parallel"),
        pytest.param("llama", {}, {"pipeline_parallel_size": 2}, id="pipeline parallel"),
    ],
)
def test_a_hit_equals_an_own_hit_and_a_failed_load_is_computed(
    node, tmp_path, kind, config, arguments
):
    model, proxy, asked = (
        tiny.model(tmp_path / "model", kind, **config),
        Proxy(node),
        prompt(1, 1100),
    )
    settings = connector(proxy.address, node, skip_slow_loads=False)
    environment = TWO_RANKS if any("parallel" in name for name in arguments) else {}
    with Engine(
        model, environment, kv_transfer_config=settings, **tiny.ARGUMENTS, **arguments
    ) as engine:
        if "pipeline_parallel_size" in arguments:
            engine.on_workers(warm_up)
        if IS_INTERPRETED:
            engine.on_workers(count_nans_without_triton)
        cold, own_hit = engine.ask(asked), engine.ask(asked)
        assert cold.cached == 0 and own_hit.cached >= 1024
        assert engine.ask_kvdock(asked) == own_hit

        proxy.cut_loads()
        assert engine.ask_kvdock(asked).agrees_with(cold)
        assert engine.metric("kvdock_failed_loads") > 0


def test_ranks_with_the_same_latent_kv_store_it_once(node, tmp_path):
    model, asked = tiny.model(tmp_path / "model", "deepseek_v2", **tiny.LATENT), prompt(1, 193)
    settings = connector(node.address, node, skip_slow_loads=False)
    arguments = {**tiny.ARGUMENTS, "tensor_parallel_size": 2}
    with Engine(model, TWO_RANKS, kv_transfer_config=settings, **arguments) as engine:
        # vLLM has no prefix cache for MLA on a CPU, so there is no output to compare with.
        engine.ask(asked, tokens=1)
        computed = engine.on_workers(kv_digests)
        assert engine.ask_kvdock(asked, tokens=1).cached == 192
        for had, restored in zip(computed, engine.on_workers(kv_digests), strict=True):
            assert len(set(had) & set(restored)) >= 12
    assert (node.stat("put.ok"), node.stat("put.exists"), node.stat("get.ok")) == (12, 0, 24)
