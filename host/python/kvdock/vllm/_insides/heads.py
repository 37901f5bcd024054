"""Which KV heads a tensor-parallel rank holds, and whether any other size lays them out alike."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ... import Share
from ..._model.config import plain

_PLAIN_SPECS = (
    *("AttentionSpec", "FullAttentionSpec"),
    *("SlidingWindowSpec", "ChunkedLocalAttentionSpec"),
)
# In these a page's second axis is the heads, and a head's bytes do not depend on its neighbours.
_PLAIN_KERNELS = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "CPU_ATTN")


@dataclass(frozen=True)
class Layer:
    name: str
    spec: Any
    tensor: Any
    module: Any
    # The modules beside it in the model.
    siblings: list[Any]

    @property
    def kernel(self) -> str:
        return str(self.module.get_attn_backend().get_name())


@dataclass(frozen=True)
class Heads:
    """A rank's share of a cache group."""

    # In equal runs of each layer's heads. A page can be cut between any two runs.
    share: Share
    # Which of how many ranks with these very bytes this is.
    replica: tuple[int, int]
    # A run's bytes are the same under every tensor-parallel size.
    is_portable: bool
    # What those bytes mean.
    packing: Any


def heads_of(layers: list[Layer], rank: int, ranks: int) -> Heads:
    totals = [_total_heads(layer, ranks) for layer in layers]
    runs, shards = math.gcd(*totals), min(ranks, max(totals))
    is_portable = all(totals) and runs % shards == 0
    if is_portable:
        packing = [_describe(layer, total) for layer, total in zip(layers, totals, strict=True)]
    else:
        runs = shards = ranks // _replicas((layer.spec for layer in layers), ranks)
        packing = [ranks, *([one.name, one.kernel, plain(one.spec)] for one in layers)]
    replicas, held = ranks // shards, runs // shards
    share = Share(rank // replicas * held, held, runs)
    return Heads(share, (rank % replicas, replicas), is_portable, packing)


def _is_latent(spec: Any) -> bool:
    """Every rank has all of such a layer, as with MLA."""
    return type(spec).__name__ != "MambaSpec" and spec.max_tp_shards == 1


def _total_heads(layer: Layer, ranks: int) -> int:
    """The layer's KV heads over all ranks. Zero unless it is certain which bytes are whose."""
    from vllm.model_executor.layers.linear import QKVParallelLinear

    spec = layer.spec
    if _is_latent(spec):
        return 1
    if type(spec).__name__ not in _PLAIN_SPECS or layer.kernel not in _PLAIN_KERNELS:
        return 0
    is_packed = spec.num_head_slots is not None or spec.state_content_bytes is not None
    if is_packed or layer.tensor.dim() != 4 or layer.tensor.shape[1] != spec.num_kv_heads:
        return 0
    if _scales(layer) is None:
        return 0
    # This very class gives ranks the heads in order. LoRA wraps it in a module of its own.
    inner = (one for sibling in layer.siblings for one in sibling.modules())
    projections = [one for one in inner if type(one) is QKVParallelLinear]
    if len(projections) != 1:
        return 0
    [qkv] = projections
    has_these_heads = (qkv.num_kv_heads, qkv.head_size) == (spec.num_kv_heads, spec.head_size)
    return int(qkv.total_num_kv_heads) if has_these_heads and qkv.tp_size == ranks else 0


def _scales(layer: Layer) -> list[float] | None:
    """`None` unless all heads have the same. Some kernels take the largest among a rank's own."""
    mode = layer.spec.kv_quant_mode.name
    if mode != "FP8_PER_TENSOR":
        return [] if mode == "NONE" else None
    scales = (layer.module._k_scale, layer.module._v_scale)
    return [float(one) for one in scales] if all(one.numel() == 1 for one in scales) else None


def _describe(layer: Layer, total: int) -> Any:
    spec = plain(layer.spec)
    if not _is_latent(layer.spec):
        # Padding follows the number of heads on a rank, and is not stored.
        spec |= {"num_kv_heads": total, "page_size_padded": None, "scales": _scales(layer)}
    return [layer.name, layer.kernel, spec]


def _replicas(specs: Iterable[Any], ranks: int) -> int:
    """How many ranks in a row hold the same bytes of all these layers, by vLLM's own word."""

    def replicas(spec: Any) -> int:
        if type(spec).__name__ == "MambaSpec":
            return ranks if spec.tp_replicated else 1
        return max(1, ranks // spec.max_tp_shards) if spec.max_tp_shards else 1

    return math.gcd(ranks, *map(replicas, specs))
