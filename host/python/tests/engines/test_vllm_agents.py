"""Hints, an erase and `kvdock explain`, through an API server that has no cache of its own."""

import json
import random
import subprocess
from types import SimpleNamespace

import pytest
from engine import connector, tokens
from server import TINY, Server
from support import Node, command, wait_until

# Two blocks of two pieces each, and some tokens more.
LENGTH, HIT, PIECES, PIECE_BYTES = 270, 256, 4, 256 << 10


@pytest.fixture(scope="module")
def rig(model, tmp_path_factory):
    with Node(tmp_path_factory.mktemp("agents") / "node", "32MiB") as node:
        ours = connector(node.address, node, skip_slow_loads=False, lookup_timeout=30)
        with Server(model, ours, *TINY, "--no-enable-prefix-caching") as server:
            yield SimpleNamespace(node=node, server=server)


def cached(rig, seed, hints=None, **body):
    body |= {"kv_transfer_params": {"kvdock": hints}} if hints else {}
    reply = rig.server.generate("completions", prompt=tokens(seed, LENGTH), max_tokens=2, **body)
    return reply["cached"]


def save(rig, seed, hints=None, **body):
    before = rig.node.stat("put.ok")
    assert cached(rig, seed, hints, **body) == 0
    wait_until(lambda: rig.node.stat("put.ok") == before + PIECES)


def probe(rig, seed, **body):
    return cached(rig, seed, {"skip_save": True}, **body)


def hinted(rig, hint, outcome="applied"):
    return rig.server.metric("kvdock_hints_total", f'hint="{hint}"', f'outcome="{outcome}"')


def evict(rig, blocks):
    """Another program of the tenant stores blocks until so many have had to go."""
    cache, before = rig.node.client().namespace("flood"), rig.node.stat("evictions")
    while rig.node.stat("evictions") < before + blocks:
        assert cache.store([random.randbytes(8)], [bytes(PIECE_BYTES)])


def test_explain_and_erase_know_a_salted_prompts_blocks(rig, tmp_path):
    # As `/tokenize` gives it.
    (path := tmp_path / "prompt").write_text(json.dumps({"count": 1, "tokens": tokens(1, LENGTH)}))

    def explained(*salt):
        found = rig.node.ask("explain", "--tokens", path, *salt)
        return found["blocks"], found["hit_blocks"], found["cause"]

    for salt in ("ann", "böb"):
        save(rig, 1, cache_salt=salt)
    assert explained("--salt", "böb") == (2, 2, "none")
    assert explained() == (2, 0, "never_stored")
    assert probe(rig, 1, cache_salt="ann") == HIT
    assert [one["tokens_saved"] for one in rig.node.ask("stats")["models"]] == [HIT]
    assert rig.node.ask("erase", "--cache-salt", "ann", "--wait")["bytes_gone"]
    assert [probe(rig, 1, cache_salt=salt) for salt in ("ann", "böb")] == [0, HIT]


def test_skip_save_and_skip_load(rig):
    assert cached(rig, 2, {"skip_save": True}) == 0
    # Saves are in order, so this one would find the other's blocks.
    save(rig, 3)
    save(rig, 2)
    assert [cached(rig, 2, {"skip_load": True}), cached(rig, 2)] == [0, HIT]
    wait_until(lambda: hinted(rig, "skip_load") == 1)


def test_retain_pin_and_release(rig):
    save(rig, 4, {"retain": {"seconds": 600}}, session_id="waits")
    save(rig, 5, {"pin": {"tokens": 128}}, session_id="waits")
    save(rig, 6)
    wait_until(lambda: hinted(rig, "retain") == hinted(rig, "pin") == 1)
    evict(rig, 400)
    assert [probe(rig, seed) for seed in (4, 5, 6)] == [HIT, 128, 0]

    save(rig, 6)
    assert cached(rig, 4, {"release": True}, session_id="waits") == HIT
    wait_until(lambda: hinted(rig, "release") == 1)
    # The released blocks were used last, and still go first.
    evict(rig, 16)
    assert [probe(rig, seed) for seed in (4, 5, 6)] == [0, 128, HIT]


def test_a_retention_lapses(rig):
    before = rig.node.stat("retained_blocks")
    cached(rig, 7, {"retain": {"seconds": 2}})
    wait_until(lambda: rig.node.stat("retained_blocks") == before + PIECES)
    wait_until(lambda: rig.node.stat("retained_blocks") == before)


def test_bad_hints_are_counted_and_the_request_is_served(rig):
    save(rig, 8, {"retain": {"seconds": "soon"}, 'x"} 1\n': True})
    wait_until(lambda: hinted(rig, "retain", "ignored") == hinted(rig, "unknown", "ignored") == 1)


def test_a_prefetch_brings_a_prompt_from_flash(rig):
    node = rig.node

    def restart_with_flash():
        node.process.terminate()
        node.process.wait()
        flags = ["--listen", node.address, "--data-dir", node.directory, "--memory=256MiB"]
        flags += ["--flash", node.directory / "flash", "--flash-size=1GiB"]
        with (log := node.directory / "log").open("w") as stderr:
            node.process = subprocess.Popen([command("kvdockd"), *flags], stderr=stderr)
        wait_until(lambda: "kvdockd ready" in log.read_text())

    restart_with_flash()
    # The engine's connections may need some requests to find the new node.
    wait_until(lambda: cached(rig, 9) == HIT and node.stat("flash_blocks") == PIECES)
    restart_with_flash()
    quiet = {"skip_load": True, "skip_save": True}
    cached(rig, 9, quiet)
    assert node.stat("blocks") == 0
    wait_until(lambda: cached(rig, 9, {**quiet, "prefetch": True}) or node.stat("blocks") == PIECES)
    assert node.stat("get.ok") == 0 and hinted(rig, "prefetch")
