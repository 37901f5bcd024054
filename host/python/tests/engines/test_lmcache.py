"""The adapter, loaded from a command line and driven by LMCache's own code."""

import argparse
import json
import select

import pytest
import torch
from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.l2_adapters import config, create_l2_adapter
from lmcache.v1.memory_allocators.tensor_memory_allocator import TensorMemoryAllocator
from support import PATIENCE

KEYS = [ObjectKey(chunk_hash=bytes([n]) * 32, model_name="model", kv_rank=0) for n in range(3)]


@pytest.fixture
def open_adapter(node):
    opened = []

    def open_adapter(**params):
        spec = {
            "type": "native_plugin",
            "module_path": "kvdock.lmcache",
            "class_name": "KvdockAdapter",
            "adapter_params": {"server": node.address, "token_file": node.token_file, **params},
        }
        parser = config.add_l2_adapters_args(argparse.ArgumentParser())
        parsed = config.parse_args_to_l2_adapters_config(
            parser.parse_args(["--l2-adapter", json.dumps(spec)])
        )
        opened.append(create_l2_adapter(parsed.adapters[0]))
        return opened[-1]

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


def lookup(adapter):
    task = adapter.submit_lookup_and_lock_task(KEYS, {})
    return flags(adapter.get_lookup_and_lock_event_fd(), adapter.query_lookup_and_lock_result, task)


def load(adapter, objects):
    return flags(
        adapter.get_load_event_fd(),
        adapter.query_load_result,
        adapter.submit_load_task(KEYS, objects),
    )


def test_one_server_loads_what_another_stored(open_adapter):
    writer, reader = open_adapter(namespace="v1"), open_adapter(namespace="v1")
    stored, loaded = chunks(2), chunks(3)
    assert store(writer, KEYS[:2], stored)
    assert lookup(reader) == load(reader, loaded) == [True, True, False]
    assert all(torch.equal(a.tensor, b.tensor) for a, b in zip(stored, loaded, strict=False))
    assert lookup(open_adapter(namespace="v2")) == [False] * 3
    writer.delete(KEYS[:1])
    assert lookup(reader) == [False, True, False]


def test_a_dead_node_is_a_miss(node, open_adapter):
    adapter = open_adapter(namespace="v1")
    assert store(adapter, KEYS, chunks(3))
    node.kill()
    assert lookup(adapter) == load(adapter, chunks(3)) == [False] * 3
    assert not store(adapter, KEYS, chunks(3))


def test_a_namespace_must_be_named(open_adapter):
    with pytest.raises(ValueError, match="needs a 'namespace'"):
        open_adapter()
