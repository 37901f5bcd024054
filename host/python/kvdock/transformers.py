"""Saves and restores `past_key_values` for Hugging Face transformers."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicCache, DynamicLayer

from . import CacheIdentity, Client, Report, Share, SharedBuffer, content_id
from ._buffers import as_bytes
from ._model.source import name_of


class PrefixCache:
    """One model's prompts, one sequence at a time. The model is named by its weights in memory."""

    def __init__(self, model: Any, client: Client, *, tokens_per_block: int = 64) -> None:
        config = model.config.to_dict()
        config.pop("_name_or_path", None)
        if any(f'"{kind}"' in json.dumps(config, default=str) for kind in ("dynamic", "longrope")):
            raise ValueError("kvdock cannot cache KV whose RoPE depends on the sequence's length")
        if model.config.get_text_config() is not model.config:
            raise ValueError(
                "kvdock cannot name images or sounds by their tokens; use a text model"
            )
        if getattr(model, "peft_config", None):
            raise ValueError("kvdock cannot tell which adapters are active; merge them first")
        with torch.no_grad():
            probe = model(torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=True)
        layers = getattr(getattr(probe, "past_key_values", None), "layers", [None])
        if other := {type(layer).__name__ for layer in layers if type(layer) is not DynamicLayer}:
            raise ValueError(f"kvdock cannot cache state of the kind {', '.join(sorted(other))}")
        self._model, self._tokens_per_block = model, tokens_per_block
        self._probes = _tensors(probe.past_key_values)
        self._versions = self._weight_versions()
        weights, heads = _weights_id(model), self._probes[0].shape[1]
        kernels = [transformers.__version__, model.config._attn_implementation]
        identity = CacheIdentity(
            weights=weights,
            model_config=content_id(json.loads(json.dumps([config, kernels], default=str))),
            # Keys are made of token ids, so the weights settle what those mean.
            tokenizer=weights,
            dtype=str(self._probes[0].dtype),
            layout="layer,kv,head,token,dim",
            tokens_per_block=tokens_per_block,
            layers=Share(0, len(layers), len(layers)),
            heads=Share(0, heads, heads),
        )
        self._cache = client.namespace(identity, model_name=name_of(model.name_or_path))
        self._spare_buffers: list[SharedBuffer] = []

    def save(self, tokens: Sequence[int], past_key_values: Any) -> Report:
        """Stores the full blocks of `tokens` that `past_key_values` has computed."""
        self._check_weights()
        computed = _tensors(past_key_values)
        if any(len(tensor) != 1 for tensor in computed):
            raise ValueError("save one sequence at a time, with no padding")
        ids = self._cache.chain(_one_sequence(tokens)[: past_key_values.get_seq_length()])
        with self._staged(len(ids)) as (blocks, tensors), torch.no_grad():
            for staged, tensor in zip(tensors, computed, strict=True):
                whole = tensor[0, :, : len(ids) * self._tokens_per_block]
                staged.copy_(whole.unflatten(1, (len(ids), self._tokens_per_block)))
            return self._cache.store(ids, blocks)

    def restore(self, tokens: Sequence[int]) -> Any:
        """The KV of the longest cached prefix, which may be empty, as a `DynamicCache`."""
        self._check_weights()
        # The model needs at least one token to compute.
        ids = self._cache.chain(_one_sequence(tokens)[:-1])
        ids = ids[: self._cache.lookup(ids).prefix]
        restored = DynamicCache(config=self._model.config)
        with self._staged(len(ids)) as (blocks, tensors):
            if count := self._cache.load(ids, blocks).prefix:
                moved = [
                    tensor[None, :, :count].to(probe.device, copy=True).flatten(2, 3)
                    for tensor, probe in zip(tensors, self._probes, strict=True)
                ]
                for layer in range(len(moved) // 2):
                    restored.update(moved[2 * layer], moved[2 * layer + 1], layer)
        return restored

    @contextlib.contextmanager
    def _staged(self, count: int) -> Iterator[tuple[Any, list[Any]]]:
        """Blocks in shared memory, and each tensor's part of them as [head, block, token, dim]."""
        sizes = [probe.nbytes * self._tokens_per_block for probe in self._probes]
        size, buffer = count * sum(sizes), None
        with contextlib.suppress(IndexError):
            buffer = self._spare_buffers.pop()
        if not (buffer and len(buffer) >= size and buffer.reclaim()):
            buffer = SharedBuffer(max(size, sum(sizes)))
        blocks = torch.frombuffer(buffer, dtype=torch.uint8)[:size].view(count, sum(sizes))
        tensors = [
            part.view(probe.dtype)
            .unflatten(1, (probe.shape[1], -1, probe.shape[3]))
            .transpose(0, 1)
            for part, probe in zip(blocks.split(sizes, dim=1), self._probes, strict=True)
        ]
        yield blocks, tensors
        self._spare_buffers.append(buffer)

    def _weight_versions(self) -> list[tuple[int, int]]:
        return [
            (p.data_ptr(), 0 if p.is_inference() else p._version) for p in self._model.parameters()
        ]

    def _check_weights(self) -> None:
        if self._weight_versions() != self._versions:
            raise RuntimeError("the model's weights have changed; make a new PrefixCache")


def _one_sequence(tokens: Any) -> list[int]:
    ids = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if isinstance(ids, list) and len(ids) == 1 and isinstance(ids[0], list):
        ids = ids[0]
    if not isinstance(ids, list | tuple) or not all(isinstance(token, int) for token in ids):
        raise TypeError("give the token ids of one sequence, such as tokenizer(text).input_ids")
    return list(ids)


def _tensors(cache: Any) -> list[Any]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def _weights_id(model: Any) -> str:
    digest = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}\0".encode())
        digest.update(as_bytes(tensor.cpu().contiguous()))
    return f"sha256:{digest.hexdigest()}"
