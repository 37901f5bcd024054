"""Names a request's blocks. vLLM's own hashes depend on the process, and ignore the model."""

import hashlib
import json
import struct
from typing import Any

import torch


class BlockNames:
    """A name holds all of one block's input: tokens, salt, media and embeddings."""

    def __init__(self, request: Any) -> None:
        self._request = request
        self._by_size: dict[int, list[bytes]] = {}

    def first(self, count: int, tokens_per_block: int) -> list[bytes]:
        names = self._by_size.get(tokens_per_block, [])
        if len(names) < count:
            starts = range(
                len(names) * tokens_per_block, count * tokens_per_block, tokens_per_block
            )
            names = names + [self._name(start, start + tokens_per_block) for start in starts]
            self._by_size[tokens_per_block] = names
        return names[:count]

    def _name(self, start: int, end: int) -> bytes:
        request = self._request
        extras: list[Any] = []
        if start == 0 and request.cache_salt:
            extras.append(["salt", request.cache_salt])
        for media in request.mm_features:
            place = media.mm_position
            if place.offset < end and start < place.offset + place.length:
                extras.append([media.modality, media.identifier, place.offset, place.length])
        if request.prompt_embeds is not None and start < len(request.prompt_embeds):
            rows = request.prompt_embeds[start:end].detach().cpu().contiguous()
            digest = hashlib.sha256(rows.view(torch.uint8).numpy()).hexdigest()
            is_token = (request.prompt_is_token_ids or [])[start:end]
            extras.append(["embeddings", str(rows.dtype), digest, is_token])
        tokens = struct.pack(f"<{end - start}i", *request.all_token_ids[start:end])
        return tokens + json.dumps(extras).encode() if extras else tokens
