"""The adapter, loaded from a command line and driven by LMCache's own code."""

import argparse
import json
import select
import subprocess
import sys

import pytest
import torch
from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.internal_api import L1MemoryDesc
from lmcache.v1.distributed.l2_adapters import config, create_l2_adapter
from lmcache.v1.memory_allocators.tensor_memory_allocator import TensorMemoryAllocator
from lmcache_server import adapter_of
from support import PATIENCE

from kvdock import Error
from kvdock._native import Registration
from kvdock.lmcache._keys import model_name


def key(number, **changes):
    fields = {"model_name": model_name("a layout"), "kv_rank": 0}
    return ObjectKey(**{"chunk_hash": bytes([number]) * 32, **fields, **changes})


KEYS = [key(number) for number in range(3)]


@pytest.fixture
def open_adapter(node):
    opened = []

    def open_adapter(memory=None, **params):
        spec = adapter_of(node, **params)
        parser = config.add_l2_adapters_args(argparse.ArgumentParser())
        parsed = config.parse_args_to_l2_adapters_config(
            parser.parse_args(["--l2-adapter", json.dumps(spec)])
        )
        opened.append(create_l2_adapter(parsed.adapters[0], memory))
        return opened[-1]

    open_adapter.opened = opened
    yield open_adapter
    for adapter in opened:
        adapter.close()


def chunks(count):
    allocator = TensorMemoryAllocator(torch.randint(0, 100, (8 << 20,), dtype=torch.uint8))
    return [allocator.allocate(torch.Size([2, 4, 256, 64]), torch.bfloat16) for _ in range(count)]


def result(descriptor, query):
    while not (found := query()):
        assert select.select([descriptor], [], [], PATIENCE)[0]
    return found[0]


def store(adapter, keys, objects):
    task = adapter.submit_store_task(keys, objects)
    done = result(
        adapter.get_store_event_fd(), lambda: list(adapter.pop_completed_store_tasks().items())
    )
    return done[0] == task and done[1].is_successful()


def flags(descriptor, query, task):
    bitmap = result(descriptor, lambda: [found for found in [query(task)] if found is not None])
    return [bitmap.test(n) for n in range(len(KEYS))]


def lookup(adapter, keys=KEYS):
    task = adapter.submit_lookup_and_lock_task(keys, {})
    return flags(adapter.get_lookup_and_lock_event_fd(), adapter.query_lookup_and_lock_result, task)


def load(adapter, objects, keys=KEYS):
    return flags(
        adapter.get_load_event_fd(),
        adapter.query_load_result,
        adapter.submit_load_task(keys, objects),
    )


def test_one_server_loads_what_another_stored(open_adapter):
    writer, reader = open_adapter(), open_adapter(kind="native_plugin")
    stored, loaded = chunks(2), chunks(3)
    assert store(writer, KEYS[:2], stored)
    assert lookup(reader) == load(reader, loaded) == [True, True, False]
    assert all(torch.equal(a.tensor, b.tensor) for a, b in zip(stored, loaded, strict=False))
    assert lookup(open_adapter(namespace="apart")) == [False] * 3
    writer.delete(KEYS[:1])
    assert lookup(reader) == [False, True, False]


def test_the_servers_memory_is_registered_until_the_adapter_closes(open_adapter):
    pool = torch.zeros(8 << 20, dtype=torch.uint8)
    adapter = open_adapter(L1MemoryDesc(pool.data_ptr(), len(pool), 4096, 4 << 20))
    with pytest.raises(Error, match="registered or shared already"):
        Registration(pool[: 4 << 20])
    Registration(pool[4 << 20 :])
    stored, allocator = chunks(3), TensorMemoryAllocator(pool)
    loaded = [allocator.allocate(one.tensor.shape, torch.bfloat16) for one in stored]
    assert store(adapter, KEYS, stored) and load(adapter, loaded) == [True] * 3
    assert all(torch.equal(a.tensor, b.tensor) for a, b in zip(stored, loaded, strict=True))
    adapter.close()
    open_adapter.opened.clear()
    Registration(pool)


def test_an_erase_finds_the_chunks_of_a_salt(node, open_adapter):
    adapter, keys = open_adapter(), [key(0), key(0, cache_salt="ann"), key(0, cache_salt="bob")]
    assert store(adapter, keys, chunks(3))
    node.client().erase(["ann"])
    assert lookup(adapter, keys) == [True, False, True]


def test_a_dead_node_is_a_miss(node, open_adapter):
    adapter = open_adapter()
    assert store(adapter, KEYS, chunks(3))
    node.kill()
    assert lookup(adapter) == load(adapter, chunks(3)) == [False] * 3
    assert not store(adapter, KEYS, chunks(3))


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"model_name": "org/model"}, "KvdockLMCacheConnector"),
        ({"chunk_hash": bytes(8)}, "--hash-algorithm blake3"),
    ],
)
def test_a_key_that_may_name_two_chunks_is_refused(node, open_adapter, caplog, changes, remedy):
    adapter, keys = open_adapter(), [KEYS[0], key(1, **changes), KEYS[2]]
    stored, loaded = chunks(3), chunks(3)
    assert not store(adapter, keys[1:2], stored[1:2])
    assert not store(adapter, keys, stored)
    assert node.stat("blocks") == 2
    assert lookup(adapter, keys) == load(adapter, loaded, keys) == [True, False, True]
    assert torch.equal(stored[2].tensor, loaded[2].tensor)
    assert caplog.text.count(remedy) == 1


def test_a_namespace_is_a_string(open_adapter):
    with pytest.raises(ValueError, match="must be a string"):
        open_adapter(namespace=1)


def test_the_server_needs_no_vllm():
    program = "import sys; sys.modules['vllm'] = None; from kvdock.lmcache import KvdockAdapter"
    subprocess.run([sys.executable, "-c", program], check=True)
