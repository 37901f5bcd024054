"""Each kind of state and of parallelism gives on a hit what a real server computes."""

import pytest
import tiny
from sglang_server import CACHED, Server, prompt

SLIDING = {**tiny.SLIDING, "sliding_window": 32}
LATENT = {
    **tiny.LATENT,
    "moe_layer_freq": 1,
    # On a CPU, SGLang has no other RoPE for this model.
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 2.0,
        "original_max_position_embeddings": 2048,
    },
}


def assert_caches_anew(server, asked):
    computed, loaded = server.ask(asked), server.ask(asked)
    assert (computed.loaded, loaded.loaded) == (0, CACHED) and loaded.is_like(computed)


def test_a_sliding_window(node, tmp_path):
    with Server(node, tiny.model(tmp_path / "model", "gemma3_text", **SLIDING)) as server:
        assert_caches_anew(server, prompt(1))
        assert "pools=Full + SWA" in server.log


def test_recurrent_state(node, tmp_path):
    model = tiny.model(tmp_path / "model", "lfm2", **tiny.CONVOLUTION)
    with Server(node, model, page_size=1, max_mamba_cache_size=32) as server:
        # The state is kept only for where a request ended.
        first = server.generate(prompt(1))
        asked = prompt(1) + first.tokens + prompt(2)[:8]
        server.flush()
        loaded, computed = server.ask(asked), server.ask(asked, cache_salt="other")
    assert loaded.loaded > CACHED and computed.loaded == 0 and loaded.is_like(computed)


@pytest.mark.parametrize(
    ("kind", "config", "flags"),
    [
        pytest.param("deepseek_v2", LATENT, {"tp_size": 2}, id="latent on two ranks"),
        pytest.param("llama", {}, {"pp_size": 2}, id="two stages"),
    ],
)
def test_ranks_agree_on_each_new_name(node, tmp_path, kind, config, flags):
    old, new = (tiny.model(tmp_path / str(seed), kind, seed, **config) for seed in range(2))
    with Server(node, old, **flags) as server:
        assert_caches_anew(server, prompt(1))
        server.call("hicache/storage-backend/clear")
        assert_caches_anew(server, prompt(1))
        server.call("update_weights_from_disk", model_path=new)
        assert_caches_anew(server, prompt(1))
        server.call("update_weights_from_disk", model_path=old, weight_version="1")
        assert_caches_anew(server, prompt(1))


def test_replicas_share_through_copies_and_outlive_the_node(node, tmp_path):
    with Server(node, tiny.model(tmp_path / "model"), {"interface_v1": 0}, dp_size=2) as server:
        computed, loaded = (server.ask(prompt(1), routed_dp_rank=rank) for rank in range(2))
        node.kill()
        missed = server.ask(prompt(1))
    assert (computed.loaded, loaded.loaded, missed.loaded) == (0, CACHED, 0)
    assert loaded.is_like(computed) and missed.is_like(computed)
