"""vLLM's real scheduler and a real LMCache server, over a model that checks every slot it reads."""

import os
import random
from unittest import mock

import pytest
import tiny
from dry_engine import DryEngine, drafting
from dry_model import right_reply
from engine import tokens
from lmcache_server import QUIET, Server, connector, free_port
from neighbour import MARK, beside
from support import Node, wait_until

CHUNK = 64


@pytest.fixture(scope="module", autouse=True)
def quiet():
    with mock.patch.dict(os.environ, QUIET):
        yield


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with (
        Node(tmp_path_factory.mktemp("steps") / "node") as node,
        Server(node, tokens_per_chunk=CHUNK) as server,
    ):
        yield server


@pytest.fixture
def ours(server, request):
    return connector(server.address, trust_domain=request.node.name, lookup_timeout=30)


@pytest.mark.parametrize("is_computed_again", [False, True])
def test_a_step_after_a_neighbours_failed_load_is_not_saved(model, ours, is_computed_again):
    asked = [MARK, *tokens(1, 520)]
    with DryEngine(model, beside(ours)) as engine:
        name = engine.submit(asked)
        neighbour = engine.core.scheduler.connector._connectors[0]
        engine.step_until(lambda: name in neighbour._promised)
        if not is_computed_again:
            engine.abort(name)
        engine.drain()
    with DryEngine(model, ours) as engine:
        assert engine.ask(asked) == (512 if is_computed_again else 0)


def test_a_long_prompt_is_saved_and_loaded_from_its_middle(tmp_path, ours, log):
    model, asked = tiny.model(tmp_path, max_position_embeddings=10_000), tokens(1, 9000)
    with DryEngine(model, ours, max_model_len=10_000, max_num_batched_tokens=2048) as engine:
        assert engine.ask(asked) == 0
        assert engine.ask_kvdock(asked[:8500]) == 8448
        assert engine.ask(asked) == 8960 - 8480 and not engine.off
    assert "failed" not in log.text


def test_nans_are_not_saved(model, ours):
    asked = tokens(1, 200)
    with DryEngine(model, ours) as engine:
        engine.runner.faults[engine.submit(asked)] = "nans"
        engine.drain()
        assert engine.figures["unsaved_blocks"]
        assert engine.ask_kvdock(asked) == 0


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("has_draft", [False, True], ids=["plain", "draft"])
def test_preemptions_and_aborts_leave_right_chunks_and_no_locks(
    model, server, ours, is_async, has_draft
):
    chance, asked = random.Random(1), {}
    arguments = {"max_num_batched_tokens": 200, "num_gpu_blocks_override": 40, "max_model_len": 900}
    arguments |= drafting(model) if has_draft else {}
    with DryEngine(model, ours, async_scheduling=is_async, **arguments) as engine:
        for number in range(40):
            prompt = tokens(number % 3, chance.randint(1, 400)) + tokens(100 + number, 90)
            asked[engine.submit(prompt, 100)] = prompt
            for _ in range(chance.randint(0, 20)):
                engine.step()
            if number % 5 == 4:
                engine.abort(chance.choice(list(asked)[-3:]))
        engine.drain()
        assert engine.figures["hit_tokens"] and engine.figures["preemptions"]
        for name, prompt in asked.items():
            assert engine.replies[name] == right_reply(prompt, len(engine.replies[name]))
            assert engine.ask_kvdock(prompt) or len(engine.replies[name]) < 100
        assert not engine.figures["failed_loads"]
        wait_until(lambda: not server.locked_chunks())


def test_a_chunk_that_goes_between_lookup_and_load_is_computed(model, server, ours):
    asked = tokens(1, 300)
    with DryEngine(model, ours) as engine:
        engine.ask(asked)
        engine.forget()
        # After a reset, lookups wait for a step. From the next request on, they start at once.
        engine.ask(tokens(2, 10))
        wait_until(lambda: not server.locked_chunks())
        name = engine.submit(asked)
        wait_until(lambda: server.locked_chunks() == len(asked) // CHUNK)
        server.forget()
        engine.drain()
        assert engine.figures["failed_loads"] == 1
        assert engine.replies[name] == right_reply(asked, 4)


@pytest.mark.parametrize(
    ("kind", "reason", "text"),
    [
        ("sliding", "model", "sliding windows or recurrent state"),
        ("latent_and_recurrent", "model", "sliding windows or recurrent state"),
        ("sparse", "model", "layers of several shapes"),
        ("full", "error", "no LMCache server at 127.0.0.1"),
    ],
)
def test_an_engine_that_cannot_be_cached_for_runs_and_says_why(model, kind, reason, text):
    address = f"127.0.0.1:{free_port()}"
    with DryEngine(model, connector(address, timeout=0.2), kind) as engine:
        assert engine.ask(tokens(1, 300)) == 0
        assert engine.off == reason
    with pytest.raises(ValueError, match=text):
        DryEngine(model, connector(address, timeout=0.2, require_cache=True), kind)


def test_a_server_that_would_itself_touch_the_engines_blocks_is_refused(model, node):
    with Server(node, shares_memory=False, mode="lmcache_driven") as server:
        config = connector(server.address, timeout=3, require_cache=True)
        with pytest.raises(ValueError, match="--supported-transfer-mode engine_driven"):
            DryEngine(model, config)


def test_an_erase_reaches_a_salted_requests_chunks_and_a_hint_can_skip_them(model, node):
    asked = tokens(1, CHUNK + 5)
    with (
        Server(node, tokens_per_chunk=CHUNK) as server,
        DryEngine(model, connector(server.address, lookup_timeout=30)) as engine,
    ):
        engine.ask(asked, salt="eve", params={"kvdock": {"skip_save": True, "pin": True}})
        assert (engine.figures["saved_blocks"], engine.figures["hints pin ignored"]) == (0, 1)
        salts = [None, "ann", "böb", "no@carrier"]
        assert [engine.ask_kvdock(asked, salt=salt) for salt in salts * 2] == [0] * 4 + [CHUNK] * 4
        wait_until(lambda: node.stat("blocks") == 4)
        node.client().erase(["ann", "böb"])
        wait_until(lambda: node.stat("blocks") == 2)
