"""Everything that changes a block's bytes, apart from its tokens."""

import hashlib
import json
from dataclasses import dataclass
from typing import NamedTuple


class Share(NamedTuple):
    """Which of a model's layers or KV heads a part holds: `length` of `total`, from `first` on."""

    first: int
    length: int
    total: int


@dataclass(frozen=True, kw_only=True)
class CacheIdentity:
    """Names a family of blocks. Blocks are shared only where every field is equal.

    `weights`, `adapter`, `model_config` and `tokenizer` are content ids: `scheme:digest` with 32 or
    more hex digits, such as `git:<commit>` or what `content_id` gives. The token names the tenant.
    """

    weights: str
    model_config: str
    tokenizer: str
    dtype: str
    layout: str
    tokens_per_block: int
    layers: Share
    heads: Share
    adapter: str | None = None
    quantization: str | None = None
    cache_group: int = 0
    trust_domain: str = "default"


def content_id(content: object) -> str:
    """The content id of bytes, or of anything that JSON can hold."""
    if not isinstance(content, bytes):
        content = json.dumps(content, sort_keys=True).encode()
    return f"sha256:{hashlib.sha256(content).hexdigest()}"
