"""Names a request's blocks. vLLM's own hashes depend on the process, and ignore the model."""

import hashlib
import json
import struct
from typing import Any

import torch

from ._insides.request import Request


class BlockNames:
    """A name holds all of one block's input: tokens, media and embeddings.

    With a draft, that includes the `lookahead` positions after the block.
    """

    def __init__(self, request: Request, lookahead: int) -> None:
        self._request, self._lookahead = request, lookahead
        self._by_size: dict[int, list[bytes]] = {}

    def first(self, count: int, tokens_per_block: int) -> list[bytes]:
        names = self._by_size.get(tokens_per_block, [])
        if len(names) < count:
            starts = range(
                len(names) * tokens_per_block, count * tokens_per_block, tokens_per_block
            )
            names = names + self._names(starts, tokens_per_block + self._lookahead)
            self._by_size[tokens_per_block] = names
        return names[:count]

    def up_to(self, tokens: int, tokens_per_block: int) -> list[bytes]:
        """With a partial last block, whose name is no full block's."""
        count, rest = divmod(tokens, tokens_per_block)
        names = self.first(count, tokens_per_block)
        if rest:
            start, end = tokens - rest, tokens + self._lookahead
            names.append(self._tokens(start, end) + self._extras(start, end, ["partial", rest]))
        return names

    def _names(self, starts: range, reach: int) -> list[bytes]:
        tokens = self._tokens(starts[0], starts[-1] + reach)
        offsets = range(0, 4 * starts.step * len(starts), 4 * starts.step)
        names = [tokens[at : at + 4 * reach] for at in offsets]
        if not self._request.media and self._request.embeddings is None:
            return names
        return [name + self._extras(at, at + reach) for name, at in zip(names, starts, strict=True)]

    def _tokens(self, start: int, end: int) -> bytes:
        return struct.pack(f"<{end - start}i", *self._request.tokens(start, end))

    def _extras(self, start: int, end: int, *marks: Any) -> bytes:
        request, extras = self._request, list(marks)
        extras += [one for one in request.media if start - one.length < one.offset < end]
        if request.embeddings is not None and start < len(request.embeddings):
            rows = request.embeddings[start:end].detach().cpu().contiguous()
            digest = hashlib.sha256(rows.view(torch.uint8).numpy()).hexdigest()
            extras.append(["embeddings", str(rows.dtype), digest, request.is_token[start:end]])
        return json.dumps(extras).encode() if extras else b""
