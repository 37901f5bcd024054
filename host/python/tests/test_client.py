import array
import asyncio
import dataclasses
import gc
import json
import os
import pickle
import random
import select
import signal
import subprocess
import threading
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from support import PATIENCE, Proxy, command, wait_until

import kvdock

VECTORS = Path(__file__).parents[3] / "shared-proto/vectors/v1.json"


@pytest.fixture
def cache(node):
    return node.client().namespace("test")


@pytest.fixture
def held(node):
    """A cache whose replies wait until the event is set."""
    proxy, release = Proxy(node), threading.Event()
    cache = kvdock.Client(proxy.address, node.token_file, timeout=PATIENCE).namespace("test")
    cache.store(["key"], [b"\1" * 1000])
    proxy.after(0, to_node=False, act=lambda _: release.wait())
    yield cache, release
    release.set()


def test_an_id_can_be_sent_to_another_process(cache):
    ids = cache.named_chain([str(at) for at in range(50)])
    parent = pickle.loads(pickle.dumps(ids[19]))
    assert cache.named_chain([str(at) for at in range(20, 50)], parent) == ids[20:]


def test_any_buffer_comes_back_whole(cache):
    data = random.Random(1).randbytes(4096)
    sources = [
        data,
        bytearray(data),
        memoryview(data),
        array.array("f", data),
        np.frombuffer(data).reshape(8, -1),
    ]
    keys = ["text", b"bytes", *cache.named_chain(["a", b"b", b"c"])]
    assert cache.store(keys, sources).outcomes == ["ok"] * 5
    rows = np.zeros((6, 1024), np.int32)
    report = cache.load([*keys, "other"], rows)
    assert (report.prefix, report.lengths[4:], report.error) == (5, [4096, None], None)
    assert rows[:5].tobytes() == data * 5
    assert cache.lookup(keys) and not report
    assert cache.invalidate([b"text"]).ok == [True]
    assert cache.lookup(keys).ok == [False, True, True, True, True]


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float32"])
def test_tensors_and_arrays_of_every_kv_dtype_are_used_in_place(cache, dtype):
    layers = torch.randn(4, 3, 16, 8).to(getattr(torch, dtype))
    assert cache.store(["a", "b"], [[layer[at] for layer in layers] for at in (0, 2)]).prefix == 2
    tensor = torch.zeros(4, 16, 8, dtype=layers.dtype, requires_grad=dtype == "float32")
    values = np.zeros((4, 16, 8), getattr(ml_dtypes, dtype, dtype))
    assert cache.load(["a", "b"], [tensor, values]).prefix == 2
    assert torch.equal(tensor.float(), layers[:, 0].float())
    assert np.array_equal(values.astype(np.float32), layers[:, 2].float().numpy())


def test_keys_are_the_published_ones(node):
    vectors = json.loads(VECTORS.read_text())
    token = node.directory / "published"
    token.write_text(vectors["token"])
    fields = {name: value for name, value in vectors["identity"].items() if name != "tenant"}
    shares = {name: kvdock.Share(*fields[name]) for name in ("layers", "heads")}
    identity = kvdock.CacheIdentity(**{**fields, **shares})
    client = kvdock.Client(node.address, token)
    for chain in vectors["chains"]:
        ids = client.namespace(identity).chain(
            np.array(chain["tokens"]), [e.encode() for e in chain["extras"]]
        )
        assert [(block.depth, block.key.hex()) for block in ids] == list(enumerate(chain["keys"]))
    with pytest.raises(ValueError, match="`weights` is not a content id"):
        client.namespace(dataclasses.replace(identity, weights="/models/llama"))
    with pytest.raises(kvdock.Error, match="does not accept this token"):
        client.stats()


@pytest.mark.parametrize(
    ("keys", "blocks", "cause"),
    [
        (["a"], [b"bytes"], "read-only"),
        (["a", "b"], [bytearray(8)] * 2, "overlap"),
        (["a"], [np.zeros((4, 4))[:, :2]], "gaps"),
        (["a"], [torch.zeros(4, 4).T], "gaps"),
        (["a"], [torch.zeros(4, device="meta")], "pinned host memory"),
        (["a"], [np.array([None])], "Python objects"),
        (["a"], ["text"], "not str"),
        (["a", "b"], [bytearray(8)], "2 keys and 1 blocks"),
        ("a", [bytearray(8)], "list of keys"),
        ([1], [bytearray(8)], "not int"),
    ],
)
def test_a_mistake_is_named(cache, keys, blocks, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        cache.load(keys, blocks)


def test_a_dead_node_is_a_miss_and_comes_back(node, cache):
    node.kill()
    report = cache.store(["a"], [b"x"])
    assert report.outcomes == ["failed"] and "kvdockd is running" in report.error
    node.start()
    wait_until(lambda: cache.store(["a"], [b"x"]).prefix)


def test_a_wait_releases_the_gil(held):
    cache, release = held
    # The proxy and this timer are Python threads, so neither runs if the wait keeps the GIL.
    threading.Timer(0.1, release.set).start()
    assert cache.lookup(["key"]).prefix == 1


def test_a_buffer_stays_referenced_until_its_transfer_has_drained(held):
    cache, release = held
    kept, dropped = bytearray(1000), np.zeros(1000, np.uint8)
    alive = weakref.ref(dropped)
    transfer = cache.start_load(["key"], [kept])
    cache.start_load(["key"], [dropped])
    del dropped
    gc.collect()
    assert alive() is not None and not transfer.done()
    with pytest.raises(BufferError):
        kept.clear()
    with pytest.raises(TimeoutError):
        transfer.wait(0.01)
    release.set()
    assert transfer.wait().prefix == 1 and kept == b"\1" * 1000
    kept.clear()
    wait_until(lambda: cache.lookup([]) and alive() is None)


def test_ctrl_c_ends_a_call_and_leaves_its_buffer_alone(held):
    cache, release = held
    # In a background job it is ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    buffer = bytearray(1000)
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        cache.load(["key"], [buffer])
    release.set()
    assert cache.lookup(["key"]).prefix == 1
    assert buffer == bytes(1000)


def test_the_queue_is_readable_exactly_while_it_has_something(held):
    cache, release = held
    queue, early = kvdock.CompletionQueue(), cache.start_lookup([])
    early.wait()
    queue.add(early, "early")
    assert select.select([queue], [], [], 0)[0] and [tag for tag, _ in queue.drain()] == ["early"]
    queue.add(cache.start_lookup(["key"]), "late")
    assert not select.select([queue], [], [], 0)[0] and queue.drain() == []

    async def next_report():
        ready = asyncio.Event()
        asyncio.get_running_loop().add_reader(queue, ready.set)
        release.set()
        await asyncio.wait_for(ready.wait(), PATIENCE)
        return queue.drain()

    [(tag, report)] = asyncio.run(next_report())
    assert (tag, report.prefix) == ("late", 1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_connections_of_its_own(node, cache):
    assert cache.store(["parent"], [b"p"]).prefix == 1
    inherited = cache.start_lookup(["parent"])
    if (child := os.fork()) == 0:
        code = 1
        try:
            with pytest.raises(kvdock.Error, match="forked"):
                inherited.wait()
            del inherited
            code = (
                0
                if cache.lookup(["parent"]).prefix and cache.store(["child"], [b"c"]).prefix
                else 1
            )
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
    assert inherited.wait().prefix == 1 and cache.lookup(["child"]).prefix == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_cannot_load_into_its_parents_shared_buffer(cache):
    buffer = memoryview(kvdock.SharedBuffer(4096))
    assert cache.store(["a", "b"], [b"a" * 4096, b"b" * 4096]) and cache.load(["a"], [buffer])
    if (child := os.fork()) == 0:
        code = 1
        try:
            own = memoryview(kvdock.SharedBuffer(4096))
            code = 0 if not cache.load(["b"], [buffer]) and cache.load(["b"], [own]) else 1
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
    assert bytes(buffer) == b"a" * 4096


def test_the_wheel_carries_the_command_and_the_node(node):
    flags = ["--server", node.address, "--token-file", node.token_file]
    assert subprocess.run([command("kvdock"), *flags, "put", "a", __file__]).returncode == 0
    assert subprocess.run([command("kvdock"), *flags, "lookup", "b"]).returncode == 1
    node.process.send_signal(signal.SIGINT)
    assert node.process.wait(PATIENCE) == 0


def test_the_wheels_simulator_starts_the_node_beside_it():
    pair = [command("kvdock-sim"), "pair", "--seeds", "1"]
    done = subprocess.run(pair, env={"PATH": ""}, capture_output=True, text=True)
    assert done.returncode == 0 and "mismatches" in done.stdout, done.stderr


@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_a_shared_buffer_is_a_buffer_on_every_link(node, link):
    client, buffer = node.client(link=link), kvdock.SharedBuffer(4 << 16)
    rows = np.frombuffer(buffer, dtype=np.uint8).reshape(4, -1)
    assert (client.link(), len(buffer), rows.any()) == (link, 4 << 16, False)
    rows[:2] = np.random.default_rng(1).integers(256, size=(2, 1 << 16))
    cache = client.namespace("test")
    assert cache.store(["a", "b"], rows[:2]) and cache.load(["b", "a"], rows[2:])
    assert buffer.reclaim()
    del buffer
    assert np.array_equal(rows[2:], rows[1::-1])


def test_a_link_or_a_size_that_cannot_be_is_refused(node):
    with pytest.raises(ValueError, match="use auto, tcp"):
        node.client(link="fast")
    with pytest.raises(kvdock.Error, match="1 TiB"):
        kvdock.SharedBuffer(1 << 50)


def test_hints_reach_the_node_and_an_erase_takes_one_end_user(node):
    client = node.client()
    cache = client.namespace("test")
    ann, bob = (cache.with_cache_salt(salt).named_chain(["a", "b"]) for salt in ("ann", b"bob"))
    assert cache.store(ann + bob, [b"kv"] * 4)
    assert cache.retain(ann, 60, "chat") and cache.pin(bob) and cache.prefetch(ann)
    assert client.stats()["retained_blocks"] == 4
    cache.release(session_id="chat")
    assert client.stats()["retained_blocks"] == 2
    cache.release(bob)
    assert client.stats()["retained_blocks"] == 0
    client.erase(["ann"])
    assert cache.lookup(ann + bob).ok == [False, False, True, True]
    with pytest.raises(TypeError, match="give a list"):
        client.erase("bob")
    with pytest.raises(kvdock.Error, match="is empty"):
        client.erase([""])
