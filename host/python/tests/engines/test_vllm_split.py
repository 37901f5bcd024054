"""Prefill and decode on API servers of one rank and of two, driven as a proxy drives them."""

import contextlib
from types import SimpleNamespace

import pytest
import tiny
from engine import TO_PREFILL, TWO_RANKS, connector, tokens
from server import TINY, Server
from support import Node, wait_until

# The kind of model, its config, and the tokens of its blocks on a CPU.
MODELS = {"gqa": ("llama", {"num_attention_heads": 8, "num_key_value_heads": 4}, 128)}
MODELS["mla"] = ("deepseek_v2", tiny.LATENT, 16)
both_ways = pytest.mark.parametrize("order", [1, -1], ids=["1 to 2", "2 to 1"])


@pytest.fixture(scope="module", params=MODELS)
def rig(request, tmp_path_factory):
    folder, (kind, config, block) = tmp_path_factory.mktemp("split"), MODELS[request.param]
    model = tiny.model(folder / "model", kind, **config)
    with Node(folder / "node") as node, contextlib.ExitStack() as stack:
        patience = {"lookup_timeout": 30, "handoff_timeout": 30, "skip_slow_loads": False}
        ours = connector(node.address, node, require_cache=True, **patience)
        servers = [
            Server(model, None, *TINY),
            Server(model, ours, *TINY),
            Server(model, ours, *TINY, "--tensor-parallel-size=2", environment=TWO_RANKS),
        ]
        for server in servers:
            stack.push(server)
        plain, *cached = (server.__enter__() for server in servers)
        yield SimpleNamespace(plain=plain, cached=cached, block=block)


def ask(server, prompt, count=8, **more):
    return server.generate("completions", prompt=prompt, max_tokens=count, ignore_eos=True, **more)


def prompt_and_reply(rig, seed, length):
    """The plain server decodes the prompt's last token too, as a server does after a handoff.

    On a CPU, vLLM's own MLA gives other logits for a token in prefill than in decode.
    """
    start = tokens(seed, length - 1)
    last, *reply = ask(rig.plain, start, 9)["token_ids"]
    return [*start, last], reply


@contextlib.contextmanager
def loading(server, count):
    before = server.metric("kvdock_hit_tokens_total")
    yield
    wait_until(lambda: server.metric("kvdock_hit_tokens_total") == before + count)
    assert server.metric("kvdock_failed_loads_total") == 0


@both_ways
def test_the_decode_server_loads_all_but_the_last_token(rig, order):
    prefill, decode = rig.cached[::order]
    for length in (10, 2 * rig.block, 2 * rig.block + 1, 300):
        asked, right = prompt_and_reply(rig, f"{order} {length}", length)
        params = ask(prefill, asked, 1, kv_transfer_params=TO_PREFILL)["kv_transfer_params"]
        assert params["do_remote_prefill"] and params["kvdock"]["handoff"]["tokens"] == length - 1
        with loading(decode, length - 1):
            reply = ask(decode, asked, kv_transfer_params=params)
        assert reply["token_ids"] == right
    assert decode.metric("kvdock_handoffs_total", 'outcome="received"') == 4
    assert prefill.metric("kvdock_handoffs_total", 'outcome="sent"') == 4


@both_ways
def test_one_size_hits_on_the_others_prompt(rig, order):
    first, second = rig.cached[::order]
    asked, right = prompt_and_reply(rig, order + 5, 2 * rig.block + 1)
    ask(first, asked, 1)
    with loading(second, 2 * rig.block):
        assert ask(second, asked)["token_ids"] == right
