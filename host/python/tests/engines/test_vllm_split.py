"""Prefill and decode on API servers of one rank and of two, driven as a proxy drives them."""

import contextlib
from types import SimpleNamespace

import pytest
import tiny
from engine import TO_PREFILL, TWO_RANKS, connector, tokens
from server import TINY, Server
from support import Node, wait_until

MODELS = {
    "gqa": SimpleNamespace(
        kind="llama", config={"num_attention_heads": 8, "num_key_value_heads": 4}, flags=[]
    ),
    # vLLM's CPU kernels for RoPE and norms misread MLA's strided inputs, so torch's stand in.
    "mla": SimpleNamespace(
        kind="deepseek_v2",
        config=tiny.LATENT,
        flags=['--compilation-config={"custom_ops": ["none"]}'],
    ),
}
both_ways = pytest.mark.parametrize("order", [1, -1], ids=["1 to 2", "2 to 1"])


@pytest.fixture(scope="module", params=MODELS)
def rig(request, tmp_path_factory):
    folder, case = tmp_path_factory.mktemp("split"), MODELS[request.param]
    model, flags = tiny.model(folder / "model", case.kind, **case.config), [*TINY, *case.flags]
    with Node(folder / "node") as node, contextlib.ExitStack() as stack:
        patience = {"lookup_timeout": 30, "handoff_timeout": 30, "skip_slow_loads": False}
        ours = connector(node.address, node, require_cache=True, **patience)
        servers = [
            Server(model, None, *flags),
            Server(model, ours, *flags),
            Server(model, ours, *flags, "--tensor-parallel-size=2", environment=TWO_RANKS),
        ]
        for server in servers:
            stack.push(server)
        plain, *cached = (server.__enter__() for server in servers)
        yield SimpleNamespace(plain=plain, cached=cached)


def ask(server, prompt, count=8, **more):
    return server.generate("completions", prompt=prompt, max_tokens=count, ignore_eos=True, **more)


@contextlib.contextmanager
def loading(server, count):
    before = server.metric("kvdock_hit_tokens_total")
    yield
    wait_until(lambda: server.metric("kvdock_hit_tokens_total") == before + count)
    assert server.metric("kvdock_failed_loads_total") == 0


@both_ways
def test_the_decode_server_loads_all_but_the_last_token(rig, order):
    prefill, decode = rig.cached[::order]
    for length in (10, 256, 257, 300):
        asked = tokens(f"{order} {length}", length)
        params = ask(prefill, asked, 1, kv_transfer_params=TO_PREFILL)["kv_transfer_params"]
        assert params["do_remote_prefill"] and params["kvdock"]["handoff"]["tokens"] == length - 1
        with loading(decode, length - 1):
            reply = ask(decode, asked, kv_transfer_params=params)
        assert reply["token_ids"] == ask(rig.plain, asked)["token_ids"]
    assert decode.metric("kvdock_handoffs_total", 'outcome="received"') == 4
    assert prefill.metric("kvdock_handoffs_total", 'outcome="sent"') == 4


@both_ways
def test_one_size_hits_on_the_others_prompt(rig, order):
    first, second = rig.cached[::order]
    # On a CPU, MLA can only decode after a hit, so one token is left.
    asked = tokens(order + 5, 257)
    right = ask(rig.plain, asked)["token_ids"]
    assert ask(first, asked)["token_ids"] == right
    with loading(second, 256):
        assert ask(second, asked)["token_ids"] == right
