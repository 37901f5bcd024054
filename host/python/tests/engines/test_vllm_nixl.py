"""Prefill and decode on two API servers, with the real `NixlConnector` beside ours."""

import importlib.metadata
import socket

import pytest
from engine import connector, tokens
from neighbour import together
from server import TINY, Server
from support import wait_until

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}


def environment():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    [library] = (
        file for file in importlib.metadata.files("nixl-cu12") if file.name == "libnixl.so"
    )
    return {
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port),
        "UCX_TLS": "self,tcp",
        "UCX_NET_DEVICES": "lo",
        # It crashes if it is loaded after conda's torch.
        "LD_PRELOAD": str(library.locate()),
    }


@pytest.mark.parametrize("order", [1, -1], ids=["nixl first", "kvdock first"])
def test_both_connectors_do_their_part(model, node, order):
    ours = connector(node.address, node, skip_slow_loads=False, require_cache=True)
    both = together([NIXL, ours][::order])
    with (
        Server(model, both, *TINY, environment=environment()) as prefill,
        Server(model, both, *TINY, environment=environment()) as decode,
    ):

        def ask(server, prompt, count=12, **more):
            return server.generate(
                "completions", prompt=prompt, max_tokens=count, ignore_eos=True, **more
            )

        def split(prompt):
            first = ask(prefill, prompt, 1, kv_transfer_params={"do_remote_decode": True})
            return first, ask(decode, prompt, kv_transfer_params=first["kv_transfer_params"])

        asked = tokens(1, 378)
        first, reply = split(asked)
        assert "kvdock" not in first["kv_transfer_params"], "the handoff is NIXL's"
        assert reply["token_ids"] == ask(prefill, asked, cache_salt="cold")["token_ids"]
        # The first connector with a hit loads it.
        loaded = "nixl_bytes_transferred_count" if order == 1 else "kvdock_hit_tokens_total"
        wait_until(lambda: decode.metric(loaded) > 0)

        # Only the decode server has had the reply's KV.
        asked += reply["token_ids"] + tokens(2, 20)
        first, reply = split(asked)
        assert first["cached"] == 384
        assert reply["token_ids"] == ask(prefill, asked, cache_salt="colder")["token_ids"]
