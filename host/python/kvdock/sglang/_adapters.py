"""Puts a LoRA adapter's content in the keys of its pages, where SGLang puts its name and path."""

import hashlib
from typing import Any

import torch
from sglang.srt.runtime_context import get_lora

from .. import content_id
from .._model.config import plain
from .._model.source import private_weights
from ._ranks import Ranks

_ID_LENGTH = 32


class Adapters:
    def __init__(self, manager: Any) -> None:
        from sglang.srt.managers.req import Req

        self._manager, self._secret = manager, private_weights()
        self._names: dict[str, str] = {}
        init = Req.__init__

        # A request makes its cache key from `lora_id` here, and finds its adapter by it later.
        def init_by_content(req: Any, *args: Any, lora_id: str | None = None, **kw: Any) -> None:
            init(req, *args, lora_id=lora_id and self._name(lora_id), **kw)
            req.lora_id = lora_id

        Req.__init__ = init_by_content

    def refresh(self, ranks: Ranks) -> None:
        """Names what was loaded since the last call, and forgets what was unloaded."""
        loaded, known = self._manager.loras, self._names
        new = ranks.gather({id: _digest(loaded[id]) for id in loaded if id not in known})
        self._names = {
            id: known.get(id) or content_id([digests.get(id) for digests in new]) for id in loaded
        }

    def _name(self, lora_id: str) -> str:
        return (self._names.get(lora_id) or content_id([self._secret, lora_id]))[-_ID_LENGTH:]


def _digest(adapter: Any) -> str:
    """Of the tensors in memory, since the files may have changed, or there may be none."""
    groups = [layer.weights for layer in adapter.layers]
    groups += [adapter.embedding_layers, adapter.added_tokens_embeddings]
    tensors = []
    for group in groups:
        for name in sorted(group):
            # The loaded tensor can be a mapping of its file, which a later write would change.
            group[name] = tensor = group[name].detach().clone()
            raw = tensor.reshape(-1).contiguous().view(torch.uint8).numpy()
            tensors.append([name, tensor.shape, tensor.dtype, hashlib.sha256(raw).hexdigest()])
    lora = get_lora()
    settings = [lora.lora_backend, lora.lora_target_modules]
    settings += [lora.experts_shared_outer_loras, lora.lora_use_virtual_experts]
    config = [adapter.config.hf_config, adapter.config.added_tokens_config]
    return content_id(plain([tensors, config, settings]))
