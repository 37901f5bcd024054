"""Engines of several ranks through a real LMCache server, and the set-ups that are refused."""

from types import SimpleNamespace

import pytest
import tiny
from engine import TWO_RANKS, Engine, prompt, warm_up
from lmcache_server import QUIET, Server, connector, own_connector
from support import wait_until

from kvdock.lmcache.vllm import KvdockLMCacheConnector, _insides
from kvdock.vllm._insides import release


@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_each_rank_gets_its_own_part_back(node, tmp_path, split):
    model, asked, arguments = tiny.model(tmp_path / "model"), prompt(1, 600), {split: 2}
    with Server(node) as server:
        config = connector(server.address)
        with Engine(
            model, QUIET | TWO_RANKS, kv_transfer_config=config, **tiny.ARGUMENTS, **arguments
        ) as engine:
            if split == "pipeline_parallel_size":
                engine.on_workers(warm_up)
            right = engine.ask(asked)
            wait_until(lambda: node.stat("blocks") == 4)
            server.forget()
            answer = engine.ask_kvdock(asked)
    assert answer.cached == 512
    assert answer.agrees_with(right)


@pytest.mark.skipif(
    release.is_at_least("0.35"), reason="LMCache's own connector does not import in this vLLM"
)
def test_lmcaches_own_connector_does_not_reach_the_node(node, tmp_path):
    with Server(node) as server:
        config = own_connector(server.address)
        model = tiny.model(tmp_path / "model")
        with Engine(model, QUIET, kv_transfer_config=config, **tiny.ARGUMENTS) as engine:
            engine.ask(prompt(1, 600))
            wait_until(lambda: "Stored 512 tokens" in server.log)
    assert "KvdockLMCacheConnector" in server.log
    assert node.stat("blocks") == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs the address of one LMCache server"),
        ({"server": "127.0.0.1:1,127.0.0.1:2"}, "needs the address of one LMCache server"),
        ({"lmcache.mp.mp_transfer_mode": "lmcache_driven"}, "does not take LMCache's setting"),
        ({"token_file": "token"}, "does not reach the node itself"),
    ],
)
def test_a_setting_that_would_not_be_honoured_is_an_error(settings, message):
    config = SimpleNamespace(kv_transfer_config=SimpleNamespace(kv_connector_extra_config=settings))
    with pytest.raises(ValueError, match=message):
        KvdockLMCacheConnector(config, None, None)


def test_another_release_of_lmcache_is_refused(monkeypatch):
    monkeypatch.setattr(_insides.metadata, "version", lambda name: "0.5.70")
    with pytest.raises(ValueError, match=r"the engine has 0\.5\.70"):
        _insides.check_release()
