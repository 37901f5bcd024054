"""A prompt goes from prefill to decode through the node. See `dry_model`.

One engine plays both parts, and forgets all that it has in between.
"""

import itertools
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from dry_engine import DryEngine, drafting, patient
from dry_model import right_reply
from engine import TO_PREFILL, tokens
from neighbour import beside, together
from support import Node, Proxy

from kvdock import Namespace
from kvdock.vllm._mover import Saver

NO_OWN_CACHE = {"enable_prefix_caching": False}


def prefill(engine, prompt, **options):
    name = engine.submit(prompt, 1, params=TO_PREFILL, **options)
    engine.finish()
    return engine.params[name]


def decode(engine, prompt, params, **options):
    """Checks the reply, and gives the tokens that were loaded and what became of the handoff."""
    with engine.counting() as figures:
        loaded = engine.ask(prompt, params=params, **options)
    return loaded, *(name.split()[1] for name in figures if name.startswith("handoffs"))


def split(engine, prompt):
    params = prefill(engine, prompt)
    engine.forget()
    return decode(engine, prompt, params)


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("kind", ["full", "sliding", "sparse", "draft"])
def test_the_decode_engine_computes_only_the_last_token(model, node, kind, is_async):
    arguments = {"async_scheduling": is_async, "max_num_batched_tokens": 100}
    arguments |= drafting(model) if kind == "draft" else {"kind": kind}
    with DryEngine(model, patient(node), **arguments) as engine:
        for length in (2, 20, 64, 65, 66, 101, 102, 230):
            assert split(engine, tokens(length, length)) == (length - 1, "received")
        # The prefill engine has the start itself, and the decode engine then has too.
        longer = tokens(230, 230) + tokens(1, 50)
        params = prefill(engine, longer)
        engine.forget()
        engine.ask(longer[:130])
        # With a draft, older releases leave the last block out of their own hit.
        own = (96, 128) if kind == "draft" else (128,)
        assert decode(engine, longer, params) in [(279 - hit, "received") for hit in own]


@pytest.mark.parametrize("kind", ["compressed", "ring", "latent_and_recurrent"])
def test_state_with_no_slot_for_each_token_is_handed_up_to_a_boundary(model, node, kind):
    with DryEngine(model, patient(node), kind) as engine:
        assert split(engine, tokens(1, 1030)) == (1024, "received")
        assert prefill(engine, tokens(2, 30)) is None
        engine.drain()
        assert engine.figures["handoffs unsent"] == 1


def test_the_decode_engine_waits_for_a_save_that_is_slower_than_any_other_may_be(model, node):
    asked, release = tokens(1, 200), threading.Event()
    settings = patient(node, lookup_timeout=0.5, handoff_timeout=30)
    with DryEngine(model, settings, **NO_OWN_CACHE) as engine:
        with mock.patch.object(Saver, "_has_nans", lambda *_: not release.wait()):
            params = prefill(engine, asked)
            name, started = engine.submit(asked, params=params), time.monotonic()
            engine.step_until(lambda: time.monotonic() > started + 1)
            release.set()
            assert not engine.replies[name]
            engine.drain()
        assert engine.replies[name] == right_reply(asked, 4)
        assert engine.figures["hit_tokens"] == 199


def test_a_backlog_drops_other_saves_and_no_handoff(model, node):
    release, settings = threading.Event(), patient(node, timeout=0.5, handoff_timeout=0.5)
    with DryEngine(model, settings) as engine:
        with mock.patch.object(Saver, "_has_nans", lambda *_: not release.wait()):
            handed = [prefill(engine, tokens(n, 70)) for n in range(3)]
            engine.submit(tokens(9, 70))
            engine.finish()
            started = time.monotonic()
            engine.step_until(lambda: time.monotonic() > started + 0.7)
            release.set()
            engine.forget()
        for n, params in enumerate(handed):
            assert decode(engine, tokens(n, 70), params) == (69, "received")
        assert engine.ask(tokens(9, 70)) == 0


@pytest.mark.parametrize("outcome", ["full", "busy", "failed"])
def test_a_store_that_the_node_did_not_take_is_tried_again(model, node, outcome):
    store, tries = Namespace.start_store, itertools.count()

    def refusing(cache, keys, blocks):
        if next(tries) >= 3:
            return store(cache, keys, blocks)
        report = mock.MagicMock(outcomes=[outcome] * len(keys), error=outcome)
        report.__bool__.return_value = False
        return SimpleNamespace(wait=lambda: report, cancel=lambda: report)

    with (
        DryEngine(model, patient(node)) as engine,
        mock.patch.object(Namespace, "start_store", refusing),
    ):
        assert split(engine, tokens(1, 200)) == (199, "received")


def test_what_has_not_come_by_the_deadline_is_computed(model, node):
    asked = tokens(1, 200)
    with DryEngine(model, patient(node, handoff_timeout=0.3)) as engine:
        params = prefill(engine, asked)
        engine.forget()
        node.restart()
        engine.ask(asked[:100])
        engine.forget()
        started = time.monotonic()
        assert decode(engine, asked, params) == (96, "missed")
        assert time.monotonic() - started > 0.3


def test_a_load_that_is_cut_is_computed(model, node):
    proxy, asked = Proxy(node), tokens(1, 200)
    with DryEngine(model, patient(node, proxy.address)) as engine:
        params = prefill(engine, asked)
        engine.forget()
        proxy.cut_loads()
        decode(engine, asked, params)
        assert engine.figures["failed_loads"] == 1


def test_a_dead_node_holds_up_neither_engine(model, node):
    with DryEngine(
        model, patient(node, timeout=0.2, lookup_timeout=0.2, handoff_timeout=2)
    ) as engine:
        node.kill()
        assert split(engine, tokens(0, 70)) == (0, "missed")
        started = time.monotonic()
        assert split(engine, tokens(1, 70)) == (0, "missed")
        assert time.monotonic() - started < 2


def test_params_load_nothing_but_the_requests_own_blocks(model, node):
    asked, settings = tokens(1, 200), patient(node, handoff_timeout=1000)
    with DryEngine(model, settings) as engine:
        params = prefill(engine, asked)
        handoff = params["kvdock"]["handoff"]
        for prompt, options, hit in [
            (tokens(2, 200), {}, 0),
            ([*asked[:195], 5, *asked[196:]], {}, 192),
            (asked[:199], {}, 192),
            (asked, {"salt": "other"}, 0),
            *(
                (asked, {"params": {"kvdock": {"handoff": {**handoff, "tokens": count}}}}, 192)
                for count in (198, 200, 4_000_000_000)
            ),
        ]:
            engine.forget()
            assert decode(engine, prompt, **{"params": params, **options}) == (hit, "mismatched")
        engine.forget()
        assert engine.ask(asked) == 192, "a partial block is no hit without its handoff"
    with DryEngine(model, patient(node, handoff_timeout=1000, trust_domain="other")) as engine:
        assert decode(engine, asked, params) == (0, "mismatched")


def test_a_request_that_moves_its_own_positions_leaves_no_kv_behind(model, node):
    asked = tokens(1, 200)
    with DryEngine(model, patient(node)) as engine:
        engine.runner.faults[engine.submit(asked, params={"mrope_position_delta": -9})] = "wrong"
        engine.drain()
        assert node.stat("put.ok") == 0
        assert [engine.ask(asked), engine.ask_kvdock(asked)] == [0, 192]


def test_a_partial_block_takes_nothing_of_its_pages_last_user_to_the_node(model, node):
    stored, store = [], Namespace.start_store

    def recording(cache, keys, blocks):
        stored.append(b"".join(blocks))
        return store(cache, keys, blocks)

    with (
        DryEngine(model, patient(node)) as engine,
        mock.patch.object(Namespace, "start_store", recording),
    ):
        # The dry model never writes this byte.
        for tensor in engine.runner.kv_caches:
            tensor.view(torch.uint8).fill_(64)
        prefill(engine, tokens(1, 40))
        engine.drain()
    assert len(stored) == 2 and all(64 not in one for one in stored)


def test_a_prefill_that_went_wrong_is_not_handed_over(model, node):
    asked = tokens(1, 200)
    with DryEngine(model, patient(node, handoff_timeout=0.2)) as engine:
        name = engine.submit(asked, 1, params=TO_PREFILL)
        engine.runner.faults[name] = "reported nans"
        engine.forget()
        assert node.stat("put.ok") == 0
        assert decode(engine, asked, engine.params[name])[0] == 0


def test_a_reply_has_no_key_that_a_neighbour_may_set(model, node, tmp_path):
    with DryEngine(model, patient(node)) as engine:
        params = prefill(engine, tokens(1, 70))
        assert (params["do_remote_prefill"], params["do_remote_decode"]) == (True, False)
    with Node(tmp_path / "second") as second:
        for seed, both in enumerate(
            [beside(patient(node)), together([patient(node), patient(second)])], 2
        ):
            with DryEngine(model, both) as engine:
                params = prefill(engine, tokens(seed, 70))
                engine.forget()
                assert list(params) == ["kvdock"]
                assert engine.ask(tokens(seed, 70), params=params) == 69
