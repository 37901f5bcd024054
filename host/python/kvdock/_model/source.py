"""Names weights by where they come from: a folder's content, or a hub repository's commit."""

import os
import re
import secrets
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from .files import Files


def private_weights() -> str:
    """An id for weights that cannot be named. No other engine has it."""
    return f"private:{secrets.token_hex(16)}"


def content_of(
    source: str, revision: str | None, *, is_plain: bool = False, runs_code: bool = False
) -> str | None:
    """`None` for a source with no content to read, such as an object store. See `Files`."""
    if os.path.exists(source):
        return Files(source, is_plain=is_plain, runs_code=runs_code).digest()
    if "://" in source:
        return None
    cached = try_to_load_from_cache(source, "config.json", revision=revision)
    return f"git:{Path(cached).parent.name}" if isinstance(cached, str) else None


def name_of(path: str) -> str | None:
    """What people call the model there: its name on the hub, or else the path."""
    snapshot = re.search(r"/models--([^/]+)/snapshots/", path)
    name = snapshot[1].replace("--", "/") if snapshot else path.rstrip("/")
    # A node takes 256 bytes of printable text.
    return "".join(filter(str.isprintable, name)).encode()[-256:].decode(errors="ignore") or None
