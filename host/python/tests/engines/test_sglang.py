"""The backend, made by SGLang's own factory, on SGLang's own host pool."""

import pytest
import torch
from sglang.srt.mem_cache.device_pool_info import KVBufferLayout, KVBuffers, MHABufferInfo
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolName
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.storage.backend_factory import StorageBackendFactory

PAGE, KEYS = 16, ["a1", "b2", "c3"]


def host_pool(layout, dtype):
    layers, pointers = (
        tuple(torch.zeros(64, 2, 32, dtype=dtype) for _ in range(3)),
        torch.zeros(3, dtype=torch.uint64),
    )
    buffers = KVBuffers(
        k=layers, v=layers, k_data_ptrs=pointers, v_data_ptrs=pointers, layout=KVBufferLayout.NHD
    )
    shape = {"page_size": PAGE, "head_num": 2, "head_dim": 32, "v_head_dim": 32}
    info = MHABufferInfo(buffers=buffers, dtype=dtype, device=torch.device("cpu"), **shape)
    pool = MHATokenToKVPoolHost(
        info,
        2,
        0,
        PAGE,
        layout,
        pin_memory=False,
        device_capacity_tokens=64,
        start_layer=0,
        end_layer=3,
    )
    pool.kv_buffer.normal_()
    return pool


def backend(
    node, layout="page_first", dtype=torch.bfloat16, namespace="v1", tp_rank=0, is_mla=False
):
    extra = {
        "backend_name": "kvdock",
        "module_path": "kvdock.sglang",
        "class_name": "KvdockStorage",
        "interface_v1": 1,
        "namespace": namespace,
        "server": node.address,
        "token_file": node.token_file,
    }
    config = HiCacheStorageConfig(
        tp_rank, 2, 0, 1, 0, 1, is_mla, False, layout == "page_first", "model", extra_config=extra
    )
    pool = host_pool(layout, dtype)
    storage = StorageBackendFactory.create_backend("dynamic", config, pool)
    storage.register_mem_pool_host(pool)
    return storage


def slots(*pages):
    return torch.cat([torch.arange(page * PAGE, (page + 1) * PAGE) for page in pages])


def page(storage, number):
    return storage.mem_pool_host.get_data_page(number * PAGE)


@pytest.mark.parametrize("layout", ["page_first", "layer_first"])
def test_pages_move_straight_between_two_servers_pools(node, layout):
    writer, reader = backend(node, layout), backend(node, layout)
    assert writer.batch_set_v1(KEYS[:2], slots(3, 1)) == [True, True]
    assert reader.batch_exists(KEYS) == 2
    untouched = page(reader, 1).clone()
    assert reader.batch_get_v1(KEYS, slots(0, 4, 2)) == [True, True, False]
    assert torch.equal(page(reader, 0), page(writer, 3)) and torch.equal(
        page(reader, 4), page(writer, 1)
    )
    assert torch.equal(page(reader, 1), untouched)

    # The calls that SGLang makes without `interface_v1`.
    assert writer.batch_set(KEYS[2:], [page(writer, 5)])
    flat = [reader.mem_pool_host.get_dummy_flat_data_page() for _ in range(2)]
    got, missing = reader.batch_get(["c3", "none"], flat)
    assert torch.equal(got, page(writer, 5)) and missing is None


def test_only_like_pages_are_shared(node):
    writer = backend(node)
    writer.batch_set_v1(KEYS, slots(0, 1, 2))
    for other in (
        {"layout": "layer_first"},
        {"dtype": torch.float16},
        {"namespace": "v2"},
        {"tp_rank": 1},
    ):
        assert backend(node, **other).batch_exists(KEYS) == 0, other
    backend(node, is_mla=True).batch_set_v1(KEYS, slots(0, 1, 2))
    assert backend(node, is_mla=True, tp_rank=1).batch_exists(KEYS) == 3
    writer.clear()
    assert writer.batch_exists(KEYS) == 0


def test_a_dead_node_is_a_miss(node):
    storage = backend(node)
    node.kill()
    assert storage.batch_exists(KEYS) == 0
    assert (
        storage.batch_set_v1(KEYS, slots(0, 1, 2))
        == storage.batch_get_v1(KEYS, slots(0, 1, 2))
        == [False] * 3
    )


def test_what_cannot_be_cached_is_refused(node):
    with pytest.raises(ValueError, match="needs a 'namespace'"):
        backend(node, namespace=None)
    storage = backend(node)
    with pytest.raises(ValueError, match="'mamba' pool"):
        storage.register_mem_host_pool_v2(storage.mem_pool_host, PoolName.MAMBA)
