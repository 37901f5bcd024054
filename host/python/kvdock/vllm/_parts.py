"""Describes the KV that one worker holds, from its real tensors and kernels."""

import dataclasses
import platform
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.platforms import current_platform

from .. import Share, content_id
from ._messages import Part
from ._pages import Pages
from ._scope import plain
from ._support import UnsupportedError


def replica_of(kv_cache_config: Any) -> tuple[int, int]:
    """Which of how many ranks with the very same KV this is, as under MLA."""
    replicas = kv_cache_config.kv_tp_replicas
    return get_tp_group().rank_in_group % replicas, replicas


def parts_of(
    config: Any, kv_cache_config: Any, tensors: dict[str, Any]
) -> dict[int, tuple[Part, Pages]]:
    groups = kv_cache_config.kv_cache_groups
    # A layer that shares another's KV has that very tensor.
    grouped = {
        id(tensors[name]) for group in groups for name in group.layer_names if name in tensors
    }
    for name, tensor in tensors.items():
        if id(tensor) not in grouped:
            raise UnsupportedError(
                f"the state of layer {name}, which is in no cache group; serve another model"
            )
    parts = {}
    for number, group in enumerate(groups):
        names = {id(tensors[name]): name for name in reversed(group.layer_names)}
        if own := list(reversed(names.values())):
            pages = Pages([tensors[name] for name in own], kv_cache_config.num_blocks)
            layers = config.compilation_config.static_forward_context
            layout = {
                "hardware": _hardware(pages.device),
                "pages": pages.layout,
                "layers": [[name, *_kernel(layers[name])] for name in own],
                "spec": dataclasses.asdict(group.kv_cache_spec),
            }
            replicas, ranks, stages = kv_cache_config.kv_tp_replicas, get_tp_group(), get_pp_group()
            part = Part(
                group=number,
                tokens_per_block=group.kv_cache_spec.block_size,
                block_bytes=pages.block_bytes,
                dtype=str(tensors[own[0]].dtype),
                layout=f"vllm {content_id(plain(layout))}",
                # In stages and ranks; the layout names the layers and counts the heads.
                layers=Share(stages.rank_in_group, 1, stages.world_size),
                heads=Share(ranks.rank_in_group // replicas, 1, ranks.world_size // replicas),
            )
            parts[number] = (part, pages)
    return parts


def _kernel(layer: Any) -> list[Any]:
    scales = [getattr(layer, f"_{kind}_scale_float", None) for kind in "kv"]
    return [layer.get_attn_backend().get_name(), *scales]


def _hardware(device: Any) -> Any:
    """Kernels pack a page to suit the instruction set, behind the same shape."""
    if device.type != "cpu":
        return [device.type, str(current_platform.get_device_capability())]
    features = sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True)
    packing = [
        name for name in features if name.startswith(("amx", "avx512", "sve", "bf16", "i8mm"))
    ]
    return [platform.machine(), packing]
