"""The plugin in NIXL's own agent, against a real node. The profile `nixl` runs it."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from nixl import (
    nixl_agent,
    nixl_agent_config,
    nixlBackendError,
    nixlInvalidParamError,
    nixlNotAllowedError,
    nixlNotFoundError,
)
from support import PATIENCE, Node, Proxy, wait_until

SIZE = 1 << 20


def blocks(count, seed=1, size=SIZE):
    return np.random.default_rng(seed).integers(1, 256, (count, size), np.uint8)


class Agent:
    """Uses NIXL as its consumers do, with a registration for each transfer."""

    def __init__(self, node, **given):
        self.nixl, self._ids = nixl_agent("own", nixl_agent_config(backends=[])), itertools.count()
        own = {"namespace": "model", "server": node.address, "token_file": node.token_file}
        self.nixl.create_backend("KVDOCK", {**own, "timeout_ms": f"{PATIENCE}000", **given})

    def register(self, keys, length):
        objects = [(0, length, next(self._ids), key) for key in keys]
        self.nixl.register_memory(objects, "OBJ")
        return [one[2] for one in objects]

    def memory(self, rows):
        pieces = [(row.ctypes.data, row.nbytes, 0) for row in rows]
        self.nixl.register_memory([(*piece, "") for piece in set(pieces)], "DRAM")
        return self.nixl.get_xfer_descs(pieces, "DRAM")

    def prepare_parts(self, operation, rows, parts):
        """Each part is an object's id and an offset in it."""
        parts = [(at, row.nbytes, id) for row, (id, at) in zip(rows, parts, strict=True)]
        objects = self.nixl.get_xfer_descs(parts, "OBJ")
        return self.nixl.initialize_xfer(operation, self.memory(rows), objects, "own")

    def prepare(self, operation, keys, rows):
        ids = self.register(keys, rows[0].nbytes)
        return self.prepare_parts(operation, rows, [(id, 0) for id in ids])

    def run(self, handle):
        self.nixl.transfer(handle)
        wait_until(lambda: self.nixl.check_xfer_state(handle) == "DONE")

    def write(self, keys, rows):
        self.run(self.prepare("WRITE", keys, rows))

    def read(self, keys, size=SIZE):
        rows = np.zeros((len(keys), size), np.uint8)
        self.run(self.prepare("READ", keys, rows))
        return rows

    def query(self, keys):
        return self.nixl.query_memory([(0, 0, 0, key) for key in keys], "KVDOCK", "OBJ")


@pytest.fixture
def node(tmp_path):
    with Node(tmp_path / "node") as node:
        yield node


@pytest.fixture
def agent(node):
    return Agent(node)


@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_another_agent_finds_and_reads_what_one_wrote(node, link, monkeypatch):
    monkeypatch.setenv("KVDOCK_LINK", link)
    rows, reader = blocks(3), Agent(node)
    Agent(node).write(["a", "b", "c"], rows)
    assert reader.query(["c", "x", "a"]) == [{"size": str(SIZE)}, None, {"size": str(SIZE)}]
    assert np.array_equal(reader.read(["c", "b", "a"]), rows[::-1])


def test_python_shares_the_namespace_and_another_name_does_not(node, agent):
    rows, copy = blocks(1), bytearray(SIZE)
    agent.write(["a"], rows)
    assert node.client().namespace("model").load(["a"], [copy]) and copy == rows.tobytes()
    assert Agent(node, namespace="other").query(["a"]) == [None]


def test_the_defaults_are_accepted_and_find_the_node(node, monkeypatch):
    monkeypatch.setenv("KVDOCK_SERVER", node.address)
    monkeypatch.setenv("KVDOCK_TOKEN_FILE", node.token_file)
    defaults = Agent(node).nixl.get_plugin_params("KVDOCK")
    Agent(node, **{**defaults, "namespace": "model"}).write(["a"], blocks(1))
    assert node.client().namespace("model").lookup(["a"])


def test_the_manuals_program_works(node, monkeypatch):
    monkeypatch.setenv("KVDOCK_SERVER", node.address)
    monkeypatch.setenv("KVDOCK_TOKEN_FILE", node.token_file)
    page = (Path(__file__).parents[3] / "docs/nixl.md").read_text()
    exec(page.split("```python")[1].split("```")[0], {})
    assert node.client().namespace("my-model-v1").lookup(["greeting"])


def test_one_miss_fails_the_transfer_and_a_repost_can_hit(agent, capfd):
    rows, copy = blocks(2), np.zeros((2, SIZE), np.uint8)
    agent.write(["a"], rows[:1])
    handle = agent.prepare("READ", ["a", "private"], copy)
    with pytest.raises(nixlNotFoundError):
        agent.run(handle)
    said = capfd.readouterr().err
    assert "device id 2 was not read" in said and "private" not in said
    agent.write(["private"], rows[1:])
    agent.run(handle)
    assert np.array_equal(copy, rows)


@pytest.mark.parametrize("size", [SIZE - 1, SIZE + 1])
def test_a_read_of_another_size_fails(agent, size):
    agent.write(["a"], blocks(1))
    with pytest.raises(nixlNotFoundError):
        agent.read(["a"], size)


def spoiling(direction):
    def spoil(is_to_node, chunk):
        if is_to_node != direction or len(chunk) < 10_000:
            return chunk
        return chunk[:5000] + bytes([chunk[5000] ^ 1]) + chunk[5001:]

    return spoil


def test_a_block_that_is_spoiled_on_its_way_back_fails_the_read(node, capfd):
    proxy = Proxy(node)
    agent = Agent(node, server=proxy.address)
    agent.write(["a"], blocks(1))
    proxy.spoil = spoiling(False)
    with pytest.raises(nixlNotFoundError):
        agent.read(["a"])
    assert "checksum" in capfd.readouterr().err


def test_a_block_that_is_spoiled_on_its_way_there_is_never_read(node, agent):
    proxy = Proxy(node)
    proxy.spoil = spoiling(True)
    # Either end may be the one that notices.
    with contextlib.suppress(nixlBackendError):
        Agent(node, server=proxy.address).write(["a"], blocks(1))
    with pytest.raises(nixlNotFoundError):
        agent.read(["a"])


def test_a_second_write_of_a_key_fails_unless_that_is_expected(node, agent):
    old, new = blocks(1), blocks(2, seed=2)
    agent.write(["a"], old)
    with pytest.raises(nixlNotAllowedError):
        agent.write(["a", "b"], new)
    Agent(node, if_exists="keep").write(["a", "c"], new)
    assert np.array_equal(agent.read(["a", "b", "c"]), [old[0], new[1], new[1]])


@pytest.mark.parametrize("length", [2 * SIZE, 0], ids=["sized", "unsized"])
def test_objects_are_gathered_layer_by_layer(agent, length):
    layers, (a, b) = blocks(4), agent.register(["a", "b"], length)
    agent.run(agent.prepare_parts("WRITE", layers, [(a, 0), (b, 0), (a, SIZE), (b, SIZE)]))
    assert np.array_equal(agent.read(["a", "b"], 2 * SIZE).reshape(4, -1), layers[[0, 2, 1, 3]])


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
@pytest.mark.parametrize("offsets", [[0], [SIZE], [0, 0], [SIZE, 0]])
def test_part_of_an_object_is_refused(agent, operation, offsets):
    (id,) = agent.register(["a"], 2 * SIZE)
    with pytest.raises(nixlInvalidParamError):
        agent.prepare_parts(operation, blocks(len(offsets)), [(id, at) for at in offsets])


def test_two_objects_are_not_read_into_one_buffer(agent):
    agent.write(["a", "b"], blocks(2))
    row = np.zeros(SIZE, np.uint8)
    with pytest.raises(nixlInvalidParamError):
        agent.run(agent.prepare("READ", ["a", "b"], [row, row]))


def test_prepared_lists_follow_the_registrations(agent):
    """vLLM's object tier makes these calls."""
    rows, nixl = blocks(4), agent.nixl
    pool = nixl.prep_xfer_dlist("NIXL_INIT_AGENT", agent.memory(rows))
    registered = nixl.register_memory([(0, SIZE, 70, "a"), (0, SIZE, 71, "b")], "OBJ")
    objects = nixl.prep_xfer_dlist("own", registered.trim())
    handle = nixl.make_prepped_xfer("WRITE", pool, [2, 3], objects, [0, 1])
    nixl.deregister_memory(registered)
    agent.run(handle)
    assert np.array_equal(agent.read(["a", "b"]), rows[2:])
    with pytest.raises(nixlInvalidParamError):
        nixl.make_prepped_xfer("READ", pool, [0], objects, [0])


def test_an_id_names_one_key_at_a_time(agent):
    first = agent.nixl.register_memory([(0, SIZE, 70, "a")], "OBJ")
    for refused in [(0, SIZE, 70, "b"), (0, SIZE, 71, ""), (8, SIZE, 71, "b")]:
        with pytest.raises(nixlBackendError):
            agent.nixl.register_memory([(0, SIZE, 72, "c"), refused], "OBJ")
    agent.nixl.deregister_memory(first)
    agent.nixl.register_memory([(0, SIZE, 70, "b"), (0, SIZE, 72, "c")], "OBJ")
    rows = blocks(1)
    agent.run(agent.prepare_parts("WRITE", rows, [(70, 0)]))
    assert agent.query(["a", "b"]) == [None, {"size": str(SIZE)}]


def test_memory_to_memory_is_refused(agent):
    rows = blocks(2)
    with pytest.raises(nixlInvalidParamError):
        agent.nixl.initialize_xfer("WRITE", agent.memory(rows[:1]), agent.memory(rows[1:]), "own")


def test_an_object_over_the_limit_fails_its_write(agent):
    with pytest.raises(nixlBackendError):
        agent.write(["a"], np.ones((1, (64 << 20) + 1), np.uint8))
    assert agent.query(["a"]) == [None]


def test_too_many_objects_are_a_miss(agent):
    keys, rows = [str(number) for number in range(65_537)], np.ones((65_537, 1), np.uint8)
    agent.write(keys[:1], rows[:1])
    assert agent.query(keys[:-1])[0] and not any(agent.query(keys))
    with pytest.raises(nixlBackendError):
        agent.write(keys, rows)


def test_a_dead_node_is_a_miss_and_the_agent_goes_on(node, agent):
    rows = blocks(1)
    agent.write(["a"], rows)
    node.kill()
    assert agent.query(["a"]) == [None]
    with pytest.raises(nixlNotFoundError):
        agent.read(["a"])
    with pytest.raises(nixlBackendError):
        agent.write(["b"], rows)
    node.start()
    assert node.client().namespace("model").store(["c"], rows)
    wait_until(lambda: agent.query(["c"])[0])
    assert np.array_equal(agent.read(["c"]), rows)


def test_a_stopped_node_fails_the_read_at_the_timeout(node, agent):
    agent.write(["a"], blocks(1))
    hasty = Agent(node, timeout_ms="200")
    node.process.send_signal(signal.SIGSTOP)
    with pytest.raises(nixlNotFoundError):
        hasty.read(["a"])


def test_nothing_touches_the_memory_of_a_released_read(node):
    proxy, is_held, may_go_on = Proxy(node), threading.Event(), threading.Event()
    agent = Agent(node, server=proxy.address)
    rows, copy = blocks(1, size=8 * SIZE), np.zeros((1, 8 * SIZE), np.uint8)
    agent.write(["a"], rows)
    proxy.after(SIZE, False, lambda _: (is_held.set(), may_go_on.wait(PATIENCE)))
    handle = agent.prepare("READ", ["a"], copy)
    assert agent.nixl.transfer(handle) == "PROC" and is_held.wait(PATIENCE)
    handle.release()
    copy[:] = 0
    may_go_on.set()
    wait_until(lambda: agent.query(["a"])[0])
    assert np.array_equal(agent.read(["a"], 8 * SIZE), rows) and not copy.any()


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("namespace", "", "`namespace` is missing"),
        ("namespace", "a\0b", "zero byte"),
        ("sever", "here", "`sever` is unknown"),
        ("if_exists", "replace", "fail or keep"),
        ("token_file", "/nonexistent", "/nonexistent"),
        *(("timeout_ms", bad, "whole number") for bad in ("", "0", "-1", "5s", "4294967296")),
    ],
)
def test_a_bad_parameter_is_named(node, capfd, name, value, cause):
    with pytest.raises(nixlBackendError):
        Agent(node, **{name: value})
    assert cause in capfd.readouterr().err


def test_a_plugin_for_another_release_does_not_load(tmp_path):
    name, release = "libplugin_KVDOCK.so", os.environ["NIXL_VERSION"].encode() + b"\0"
    plugin = Path(os.environ["NIXL_PLUGIN_DIR"], name).read_bytes()
    (tmp_path / name).write_bytes(plugin.replace(release, b"9" + release[1:]))
    program = "import nixl; nixl.nixl_agent('own', nixl.nixl_agent_config(backends=['KVDOCK']))"
    environment = {**os.environ, "NIXL_PLUGIN_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert done.returncode == 1 and b"this is another release" in done.stderr
