"""Gather and scatter, over the tensor layouts that vLLM can choose."""

import itertools

import pytest
import torch

from kvdock.vllm._pages import Pages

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


def gathered(pages, block_ids):
    rows = torch.zeros(len(block_ids), pages.row_bytes, dtype=torch.uint8, device=pages.device)
    pages.gather(block_ids, pages.cut(rows))
    return rows


def move(sources, targets, from_ids, to_ids):
    pages = Pages(targets, BLOCKS)
    pages.scatter(to_ids, pages.cut(gathered(Pages(sources, BLOCKS), from_ids)))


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
    rows = gathered(whole, [5, 1])
    for number, own in enumerate(ranks):
        half = Pages(own, BLOCKS)
        assert half.layout == whole.layout
        half.scatter([0, 3], half.cut(rows.chunk(2, dim=1)[number].contiguous()))
    back.scatter([2, 4], back.cut(rows))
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
