"""Gather and scatter through staging, over the tensor layouts that vLLM can choose."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvdock.vllm import _staging
from kvdock.vllm._pages import Pages
from kvdock.vllm._staging import Staging

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=NO_GPU)]
BLOCKS = 6


def layers(order, device, blocks=BLOCKS, width=8, dtype=torch.bfloat16, heads=2):
    """Three layers of [block, head, token, width], laid out in memory in `order`."""
    sizes = {"L": 3, "B": blocks, "H": heads, "N": 4}
    memory = torch.randn(*(sizes[dim] for dim in order), width, device=device).to(dtype)
    return list(memory.permute(*(order.index(dim) for dim in "LBHN"), 4))


def same_bits(one, other):
    return torch.equal(one.view(torch.uint8), other.view(torch.uint8))


def move(sources, targets, from_ids, to_ids):
    source, target = Pages(sources, BLOCKS), Pages(targets, BLOCKS)
    out, back = Staging([source]), Staging([target])
    out.mark().synchronize()
    out.copy_out(source, from_ids, 1)
    back.buffers(target, 2, len(to_ids))[:] = out.buffers(source, 1, len(from_ids))
    back.copy_in(target, to_ids, 2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("order", ["LBHN", "LBNH", "BLHN", "BLNH", "LHBN", "BHLN"])
def test_blocks_move_whole_and_others_stay(device, order):
    for width, dtype in [(8, torch.bfloat16), (3, torch.float8_e4m3fn), (1 << 14, torch.float32)]:
        sources, targets = (layers(order, device, width=width, dtype=dtype) for _ in range(2))
        before = [layer.clone() for layer in targets]
        move(sources, targets, [5, 1], [0, 3])
        for source, target, old in zip(sources, targets, before, strict=True):
            assert same_bits(target[0], source[5]) and same_bits(target[3], source[1])
            assert all(same_bits(target[block], old[block]) for block in (1, 2, 4, 5))


@pytest.mark.parametrize("device", DEVICES)
def test_unlike_layers_and_blocks_that_the_kernel_cuts_up(device):
    def mixed():
        odd = layers("LBHN", device, width=3, dtype=torch.float8_e4m3fn)[0][:, :1, :1]
        return [odd, *layers("LBNH", device, blocks=2 * BLOCKS)[::-1]]

    sources, targets = mixed(), mixed()
    move(sources, targets, [2], [4])
    assert same_bits(targets[0][4], sources[0][2])
    assert all(
        same_bits(target[8:10], source[4:6])
        for source, target in zip(sources[1:], targets[1:], strict=True)
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("order", ["LBHN", "LBNH", "BLNH", "LHBN"])
@pytest.mark.parametrize("width", [3, 8])
def test_a_piece_is_what_a_rank_with_only_its_heads_holds(device, order, width):
    sources, targets = (layers(order, device, width=width, heads=4) for _ in range(2))
    ranks = [layers(order, device, width=width, heads=2) for _ in range(2)]
    whole, back = Pages(sources, BLOCKS, 2), Pages(targets, BLOCKS, 2)
    out, other = Staging([whole]), Staging([whole])
    out.mark().synchronize()
    out.copy_out(whole, [5, 1], 0)
    for number, own in enumerate(ranks):
        half = Pages(own, BLOCKS)
        assert half.layout == whole.layout
        other.buffers(half, 0, 2)[:] = out.buffers(whole, 0, 2)[number::2]
        other.copy_in(half, [0, 3], 0)
    out.copy_in(back, [2, 4], 0)
    for source, target, *halves in zip(sources, targets, *ranks, strict=True):
        assert same_bits(torch.cat(halves, 1)[[0, 3]], source[[5, 1]])
        assert same_bits(target[[2, 4]], source[[5, 1]])


def test_another_packing_is_another_layout_and_another_pool_size_is_not():
    def layout(order, blocks=BLOCKS, **shape):
        return str(Pages(layers(order, "cpu", blocks, **shape), blocks).layout)

    assert layout("LBHN") == layout("LBHN", blocks=50)
    different = [
        layout("LBHN"),
        layout("LBNH"),
        layout("LBHN", width=16),
        layout("LBHN", dtype=torch.float16),
    ]
    assert all(one != other for one, other in itertools.combinations(different, 2))


@NO_GPU
def test_a_save_waits_for_the_compute_stream():
    sources = layers("LBHN", "cuda")
    pages = Pages(sources, BLOCKS)
    staging = Staging([pages])
    torch.cuda._sleep(1 << 30)
    for layer in sources:
        layer.zero_()
    staging.mark().synchronize()
    staging.copy_out(pages, [1], 0)
    assert not staging.buffers(pages, 0, 1).any()


def test_a_mover_takes_one_core_and_leaves_the_engine_its_own():
    staging, engines = Staging([Pages(layers("LBHN", "cpu"), BLOCKS)]), torch.get_num_threads()
    with ThreadPoolExecutor(1, initializer=staging.enter_thread) as mover:
        assert mover.submit(torch.get_num_threads).result() == 1
    assert torch.get_num_threads() == engines


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_blocks_go_through_a_node_from_shared_memory(node, device, link):
    sources, targets = (layers("LBHN", device, width=1 << 14) for _ in range(2))
    source, target = Pages(sources, BLOCKS), Pages(targets, BLOCKS)
    out, back = Staging([source]), Staging([target])
    assert out._slots.shared and (device == "cpu" or out._slots.memory.is_pinned())
    cache = node.client(link=link).namespace("model")
    out.mark().synchronize()
    out.copy_out(source, [5, 1], 3)
    assert cache.store(["a", "b"], out.buffers(source, 3, 2))
    assert cache.load(["b", "a"], back.buffers(target, 0, 2))
    back.copy_in(target, [2, 4], 0)
    for one, other in zip(sources, targets, strict=True):
        assert same_bits(other[2], one[1]) and same_bits(other[4], one[5])


@NO_GPU
def test_memory_that_cuda_will_not_pin_is_replaced(monkeypatch):
    pin = _staging._pin
    # The second registration fails.
    monkeypatch.setattr(_staging, "_pin", lambda *of: pin(*of) and pin(*of))
    sources, targets = (layers("LBHN", "cuda") for _ in range(2))
    slots = Staging([Pages(sources, BLOCKS)])._slots
    assert slots.shared is None and slots.memory.is_pinned()
    move(sources, targets, [5], [0])
    assert same_bits(targets[0][0], sources[0][5])
