"""What a request's hints do, and that no hint fails a request. See `dry_model`."""

import contextlib
import math
from unittest import mock

import pytest
from dry_engine import DryEngine, patient
from dry_model import right_reply
from engine import TO_PREFILL, tokens
from support import Node, wait_until
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from kvdock import Namespace


def in_params(session_id=None, **hints):
    return {"params": {"kvdock": hints}, "request": {"session_id": session_id}}


def in_kv_hints(session_id=None, **hints):
    actions = [
        KvHintAction(name, f"kvdock.{name}", "1.0", {} if payload is True else payload)
        for name, payload in hints.items()
    ]
    return {"request": {"session_id": session_id, "kv_hints": KvHintsEnvelope("0.1", "", actions)}}


either_way = pytest.mark.parametrize("hint", [in_params, in_kv_hints])


def counted(figures):
    return {name[6:]: count for name, count in figures.items() if name.startswith("hints ")}


@pytest.fixture
def small(tmp_path):
    with Node(tmp_path / "small", "2MiB") as node:
        yield node


def flood(engine, node, turnovers=2):
    """Other prompts, until the node has evicted so many times what it holds."""
    before = node.stat("evictions")
    while node.stat("evictions") - before < turnovers * node.stat("blocks"):
        engine.ask(tokens(f"{node.stat('put.ok')}", 200), 1)


@contextlib.contextmanager
def watching(method):
    """The arguments of each call, with the keys as a list of bytes."""
    calls, real = [], getattr(Namespace, method)

    def record(cache, keys, *more):
        calls.append(([one.key for one in keys], *more))
        return real(cache, keys, *more)

    with mock.patch.object(Namespace, method, record):
        yield calls


@either_way
def test_a_request_can_skip_its_save_and_its_load(model, node, hint):
    asked = tokens(1, 200)
    with DryEngine(model, patient(node)) as engine:
        engine.ask(asked, **hint(skip_save=True))
        assert node.stat("put.ok") == 0
        assert engine.ask_kvdock(asked, **hint(skip_load=True)) == 0
        assert engine.ask_kvdock(asked, **hint(skip_load=True)) == 0
        assert engine.ask_kvdock(asked, **hint(skip_save=True)) == 192
        assert counted(engine.figures) == {"skip_save applied": 2, "skip_load applied": 2}


@pytest.mark.parametrize(("hint", "kind"), [(in_params, "full"), (in_kv_hints, "sliding")])
def test_a_conversation_is_retained_with_its_reply_until_it_is_released(model, small, hint, kind):
    asked, other = tokens(1, 120), tokens(2, 160)
    turn = asked + right_reply(asked, 20)
    with DryEngine(model, patient(small), kind) as engine:
        engine.ask(asked, 20, salt="ann", **hint("chat", retain={"seconds": 600}))
        engine.ask(other)
        flood(engine, small)
        assert [engine.ask_kvdock(turn, salt="ann"), engine.ask_kvdock(other)] == [128, 0]

        # The session's blocks go even though the request that ends it does not have them.
        engine.ask([5], **hint("chat", release=True))
        assert small.stat("retained_blocks") == 0
        flood(engine, small, 0.5)
        assert engine.ask_kvdock(turn, salt="ann") == 0
        assert counted(engine.figures) == {"retain applied": 1, "release applied": 1}


def test_a_release_takes_what_it_loaded_and_saves_nothing_more(model, node):
    asked = tokens(1, 200)
    with DryEngine(model, patient(node)) as engine, watching("release") as calls:
        with watching("start_store") as stores:
            engine.ask(asked[:130])
        assert engine.ask_kvdock(asked, **in_params(release=True)) == 128
        [(keys, _)] = calls
        assert node.stat("blocks") == 8 and keys[:8] == stores[0][0]


def test_a_pin_covers_its_tokens_and_outlasts_the_conversation_that_made_it(model, small):
    asked = tokens(1, 200)
    with DryEngine(model, patient(small)) as engine:
        engine.ask(asked, **in_params("chat", pin={"tokens": 70}, retain={"seconds": 600}))
        engine.ask(asked, **in_params("chat", release=True))
        flood(engine, small)
        assert engine.ask_kvdock(asked) == 64

        engine.ask(tokens(2, 40), **in_params(pin={"session_id": "system"}))
        assert small.stat("retained_blocks") == 4 + 2
        engine.ask([5], **in_params("chat", release={"session_id": "system"}))
        assert small.stat("retained_blocks") == 4


def test_requests_with_no_session_id_have_a_retention_each(model, node):
    with DryEngine(model, patient(node)) as engine:
        for seed in range(2):
            engine.ask(tokens(seed, 40), **in_params(retain={"seconds": 600}))
        engine.ask([5], **in_params(release=True))
        assert node.stat("retained_blocks") == 4
        engine.ask(tokens(0, 40), **in_params(release=True))
        assert node.stat("retained_blocks") == 2


def test_a_prefetch_starts_while_the_request_waits_its_turn(model, node):
    asked = tokens(1, 200)
    with DryEngine(model, patient(node), max_num_seqs=1) as engine, watching("prefetch") as calls:
        with watching("start_store") as stores:
            engine.ask(asked, salt="ann")
        engine.forget()
        ahead = engine.submit(tokens(2, 9), 2000)
        engine.step_until(lambda: engine.replies[ahead])
        waiting = engine.submit(asked, salt="ann", **in_params(prefetch=True))
        engine.step_until(lambda: engine.figures["hints prefetch applied"])
        assert len(engine.replies[ahead]) < 2000 and not engine.replies[waiting]
        assert calls == [(stores[0][0],)]
        engine.abort(ahead)


def test_a_handoff_outlasts_other_traffic_and_its_own_release(model, small):
    asked = tokens(1, 200)
    with DryEngine(model, patient(small, handoff_timeout=0.2)) as engine:
        name = engine.submit(asked, 1, params={**TO_PREFILL, "kvdock": {"release": True}})
        engine.drain()
        flood(engine, small)
        assert engine.ask_kvdock(asked, params=engine.params[name]) == 199


def test_an_aborted_request_still_releases(model, node):
    with DryEngine(model, patient(node)) as engine:
        engine.ask(tokens(1, 40), **in_params("chat", retain={"seconds": 600}))
        engine.abort(engine.submit(tokens(1, 90), **in_params("chat", release=True)))
        engine.drain()
        assert node.stat("retained_blocks") == 0


def test_a_dead_node_fails_the_hint_and_not_the_request(model, node):
    with DryEngine(model, patient(node, timeout=0.2, lookup_timeout=0.2)) as engine:
        node.kill()
        engine.ask(tokens(1, 70), **in_params(prefetch=True, retain={"seconds": 5}, pin=True))
        engine.ask([5], **in_params("chat", release=True))
        names = ("prefetch", "retain", "pin", "release")
        assert counted(engine.figures) == {f"{name} failed": 1 for name in names}


def test_a_bad_hint_is_counted_and_changes_nothing(model, node, log):
    def action(*fields):
        return {"request": {"kv_hints": KvHintsEnvelope("0.1", "", [KvHintAction("", *fields)])}}

    times = (None, 0, -1, "5", True, math.nan, math.inf, [1])
    cases = [
        (in_params(**{"keep\n%s" + "x" * 9000: True}), "unknown"),
        *(({"params": {"kvdock": value}}, "unknown") for value in ("pin", ["pin"], 7)),
        ({"params": {"kvdock_retain": 5}}, "unknown"),
        (action("kvdock.keep", "1", {}), "unknown"),
        (action("release", "1", {}), "unknown"),
        (action("kvdock.release", "2", {}), "release"),
        (action("cpu.retain", "1", {}), None),
        *((in_params(retain={"seconds": value}), "retain") for value in times),
        *((in_params(retain=value), "retain") for value in (True, 60, {"seconds": 5, "ttl": 5})),
        *((in_params(pin={"tokens": value}), "pin") for value in (0, 1.5, "9", 2**63)),
        *((in_params(name, release=True), "release") for name in (7, "x" * 257, "\ud800")),
        (in_params(skip_save="no"), "skip_save"),
        (in_params(skip_save=False), None),
        *((in_params(handoff=value), "handoff") for value in (True, {"id": "x"}, {"tokens": 9})),
    ]
    with DryEngine(model, patient(node)) as engine:
        for seed, (options, name) in enumerate(cases):
            with engine.counting() as figures:
                engine.ask(tokens(seed, 40), **options)
            assert counted(figures) == ({f"{name} ignored": 1} if name else {}), options
            assert figures["saved_blocks"] == 1
        assert engine.off == "" and node.stat("retained_blocks") == 0
    [line] = {one.getMessage() for one in log.records if "hint" in one.getMessage()}
    assert "'keep\\n%s" in line and len(line) < 300


def test_an_erase_finds_a_salts_blocks_and_the_partial_one(model, node):
    asked = tokens(1, 200)
    with DryEngine(model, patient(node)) as engine:
        engine.ask(asked, 1, salt="ann", params=TO_PREFILL)
        engine.ask(asked, salt="bob")
        node.client().erase(["ann"])
        assert [engine.ask_kvdock(asked, salt=salt) for salt in ("ann", "bob")] == [0, 192]
        node.client().erase(["ann", "bob"])
        wait_until(lambda: node.stat("blocks") == 0)
