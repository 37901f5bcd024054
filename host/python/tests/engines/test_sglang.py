"""The backend, made by SGLang's own factory, on SGLang's own host pools, with no server."""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from sglang.srt.mem_cache.device_pool_info import (
    IndexKeyBufferInfo,
    IndexKeyLayout,
    KVBufferLayout,
    KVBuffers,
    MambaStateBufferInfo,
    MHABufferInfo,
)
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorageConfig,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
)
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.storage.backend_factory import StorageBackendFactory
from support import PATIENCE, wait_until

from kvdock import Error
from kvdock._native import Registration
from kvdock.sglang import _memory

PAGE, KEYS = 16, ["a1", "b2", "c3"]


def host_pool(layout, dtype, width=32, **options):
    layers, pointers = (
        tuple(torch.zeros(64, 2, width, dtype=dtype) for _ in range(3)),
        torch.zeros(3, dtype=torch.uint64),
    )
    buffers = KVBuffers(
        k=layers, v=layers, k_data_ptrs=pointers, v_data_ptrs=pointers, layout=KVBufferLayout.NHD
    )
    shape = {"page_size": PAGE, "head_num": 2, "head_dim": width, "v_head_dim": width}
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
        **options,
    )
    pool.kv_buffer.normal_()
    return pool


def indexer_pool(layout="page_first"):
    kind = IndexKeyLayout.PAGED_FP8_KEYS_WITH_SCALES
    layers = tuple(torch.zeros(4, kind.page_bytes(PAGE), dtype=torch.uint8) for _ in range(2))
    info = IndexKeyBufferInfo(page_size=PAGE, buffers=layers, compress_ratio=1, key_layout=kind)
    pool = DSAIndexerPoolHost(
        info,
        layer_mapping={0: 0, 1: 1},
        target_device_layer_num=2,
        num_host_pages=8,
        transfer_page_size=PAGE,
        layout=layout,
        buffer_device="cpu",
        dtype=torch.uint8,
        pin_memory=False,
    )
    pool.index_k_with_scale_buffer.random_()
    return pool


def mamba_pool(width=8):
    temporal, conv = torch.zeros(2, 2, 1, width, width), torch.zeros(2, 2, 8, 3)
    info = MambaStateBufferInfo(temporal=temporal, conv=(conv,))
    pool = MambaPoolHost(info, 2, 0, device_capacity=1, pin_memory=False, layout="page_first")
    for buffer in (pool.temporal_buffer, *pool.conv_buffer):
        buffer.normal_()
    return pool


def backend(
    node,
    layout="page_first",
    dtype=torch.bfloat16,
    tp_rank=0,
    is_mla=False,
    pool=None,
    others=(),
    **settings,
):
    extra = {
        "backend_name": "kvdock",
        "module_path": "kvdock.sglang",
        "class_name": "KvdockStorage",
        "interface_v1": 1,
        "namespace": "v1",
        "server": node.address,
        "token_file": node.token_file,
        **settings,
    }
    config = HiCacheStorageConfig(
        tp_rank, 2, 0, 1, 0, 1, is_mla, False, layout == "page_first", "model", extra_config=extra
    )
    pool = pool or host_pool(layout, dtype)
    storage = StorageBackendFactory.create_backend("dynamic", config, pool)
    storage.register_mem_pool_host(pool)
    for name, other in {PoolName.KV: pool, **dict(others)}.items():
        storage.register_mem_host_pool_v2(other, name)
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


def test_an_ordinary_pool_is_registered_for_rdma_and_kept_from_shared_memory(node):
    storage = backend(node)
    pool = storage.mem_pool_host.kv_buffer
    assert storage.batch_set_v1(KEYS[:1], slots(0)) == [True]
    assert not node.has_mapped(pool.data_ptr())
    with pytest.raises(Error, match="registered or shared already"):
        Registration(pool)


@pytest.fixture
def shared_pool(monkeypatch):
    """What the plugin does in a server that is given `"allocator": "shm"`."""
    monkeypatch.setattr("sglang.srt.mem_cache.storage.mmap.alloc_shm", _memory.allocate)
    return host_pool("page_first", torch.bfloat16, width=1 << 15, allocator_type="shm")


def test_the_node_copies_straight_into_a_shared_pool(node, shared_pool):
    storage = backend(node, pool=shared_pool)
    assert storage.batch_set_v1(KEYS[:1], slots(3)) == [True]
    assert storage.batch_get_v1(KEYS[:2], slots(0, 1)) == [True, False]
    assert torch.equal(page(storage, 0), page(storage, 3))
    assert node.has_mapped(shared_pool.kv_buffer.data_ptr())


def test_a_load_keeps_its_pages_while_a_frozen_node_could_write_to_them(node, shared_pool, caplog):
    storage = backend(node, pool=shared_pool, timeout=0.5)
    wait_until(lambda: all(storage.batch_set_v1(KEYS, slots(0, 1, 2))))

    def load_until_a_miss():
        while all(storage.batch_get_v1(KEYS, slots(3, 4, 5))):
            pass

    deadline = time.monotonic() + PATIENCE
    with ThreadPoolExecutor(1) as thread:
        # The node must be caught in the middle of a copy, where it spends most of its time.
        while "node froze" not in caplog.text:
            assert time.monotonic() < deadline
            wait_until(lambda: storage.batch_exists(KEYS) == 3)
            loads = thread.submit(load_until_a_miss)
            wait([loads], 0.05)
            node.process.send_signal(signal.SIGSTOP)
            try:
                wait_until(lambda loads=loads: loads.done() or "node froze" in caplog.text)
                if "node froze" in caplog.text:
                    assert storage.batch_get_v1(KEYS[:1], slots(6)) == [False] and not loads.done()
            finally:
                node.process.send_signal(signal.SIGCONT)
            loads.result(PATIENCE)
    wait_until(lambda: all(storage.batch_get_v1(KEYS, slots(3, 4, 5))))


def test_pages_move_through_copies_without_interface_v1(node):
    writer, reader = (backend(node, "layer_first", interface_v1=0) for _ in range(2))
    assert writer.batch_set(KEYS[2:], [page(writer, 5)])
    flat = [reader.mem_pool_host.get_dummy_flat_data_page() for _ in range(2)]
    got, missing = reader.batch_get(["c3", "none"], flat)
    assert torch.equal(got, page(writer, 5)) and missing is None
    # A copy has all layers' keys first, where the pool's pieces alternate with the values.
    assert backend(node, "layer_first").batch_exists(["c3"]) == 0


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


def test_with_no_server_to_ask_it_needs_a_namespace(node):
    with pytest.raises(ValueError, match="needs a 'namespace'"):
        backend(node, namespace=None)


def transfer(storage, name, keys, *pages):
    size = storage.registered_pools[name].page_size
    indices = torch.cat([torch.arange(page * size, (page + 1) * size) for page in pages])
    return [PoolTransfer(name, host_indices=indices, keys=keys)]


def draft_pool():
    return host_pool("page_first", torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "make", "is_replicated"),
    [
        pytest.param(PoolName.INDEXER, indexer_pool, True, id="indexer"),
        pytest.param(PoolName.INDEXER, lambda: indexer_pool("layer_first"), True, id="by copy"),
        pytest.param(PoolName.DRAFT, draft_pool, False, id="draft"),
        pytest.param(PoolName.MAMBA, mamba_pool, False, id="mamba"),
        pytest.param(PoolName.MAMBA, lambda: mamba_pool(3000), False, id="over 64 MiB"),
    ],
)
def test_another_pools_pages_move_and_only_equal_ranks_share_them(node, name, make, is_replicated):
    writer, reader, neighbour = (
        backend(node, is_mla=True, tp_rank=rank, others={name: make()}) for rank in (0, 0, 1)
    )
    writer.batch_set_v1(KEYS, slots(0, 1, 2))
    assert writer.batch_set_v2(transfer(writer, name, KEYS[:1], 1)) == {name: [True]}
    assert reader.batch_get_v2(transfer(reader, name, KEYS[:2], 0, 1)) == {name: [True, False]}
    written, read = writer.registered_pools[name], reader.registered_pools[name]
    assert torch.equal(read.get_data_page(0), written.get_data_page(written.page_size))
    assert reader.batch_exists_v2(KEYS, [PoolTransfer(name)]).kv_hit_pages == 1
    assert neighbour.batch_exists_v2(KEYS, [PoolTransfer(name)]).kv_hit_pages == is_replicated


def test_a_prefix_is_a_hit_only_where_every_pool_can_resume(node):
    keys = list("abcdef")
    storage = backend(node, others={PoolName.SWA: draft_pool(), PoolName.MAMBA: mamba_pool()})
    storage.batch_set_v1(keys[:5], slots(*range(5)))
    storage.batch_set_v2(transfer(storage, PoolName.SWA, list("abdef"), *range(5)))
    storage.batch_set_v2(transfer(storage, PoolName.MAMBA, list("bdf"), 0, 1, 2))
    window = PoolTransfer(PoolName.SWA, keys=["", ""], hit_policy=PoolHitPolicy.TRAILING_PAGES)
    state = PoolTransfer(PoolName.MAMBA, keys=[""], hit_policy=PoolHitPolicy.TRAILING_PAGES)
    assert storage.batch_exists_v2(keys, [window]).restorable_prefix_pages == [1, 2, 5]
    assert storage.batch_exists_v2(keys, [state]).restorable_prefix_pages == [2, 4]
    assert storage.batch_exists_v2(keys, [window, state]).kv_hit_pages == 2


def test_a_later_transfer_does_not_hide_a_miss(node):
    storage = backend(node, others={PoolName.SWA: draft_pool()})
    stored, absent = (transfer(storage, PoolName.SWA, [key], 0) for key in KEYS[:2])
    storage.batch_set_v2(stored)
    assert storage.batch_get_v2(absent + stored) == {PoolName.SWA: [False]}


def test_a_main_pool_with_no_bytes_marks_the_prefix(node):
    storage = backend(node, pool=LogicalHostPool(8 * PAGE, PAGE))
    assert storage.batch_set_v1(KEYS[:2], slots(0, 1)) == [True, True]
    assert storage.batch_get_v1(KEYS, slots(0, 1, 2)) == [True, True, False]


def test_an_unknown_release_runs_with_the_cache_off(node, monkeypatch, caplog):
    backend(node).batch_set_v1(KEYS, slots(0, 1, 2))
    monkeypatch.setattr("kvdock.sglang._release.KNOWN", "0.9")
    monkeypatch.delitem(sys.modules, "kvdock.sglang")
    storage = backend(node, others={PoolName.SWA: draft_pool()})
    assert "kvdock is off" in caplog.text and "use SGLang 0.9" in caplog.text
    assert storage.batch_exists(KEYS) == storage.batch_exists_v2(KEYS).kv_hit_pages == 0
    assert storage.batch_get_v1(KEYS, slots(0, 1, 2)) == [False] * 3
    assert storage.batch_set_v2(transfer(storage, PoolName.SWA, ["d"], 0)) == {"swa": [False]}
