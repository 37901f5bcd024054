"""An engine's config as plain data, which is the same in every process."""

import dataclasses
import enum
from collections.abc import Iterator
from typing import Any

# These say where a config came from, and not what it does.
_PROVENANCE = ("_name_or_path", "_commit_hash", "transformers_version")
# Any other kind of RoPE may depend on the longest sequence that the engine allows.
_LENGTH_BLIND_ROPE = {"default", "linear", "llama3"}


def plain(value: Any) -> Any:
    """`value` as JSON's types."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): plain(inner) for key, inner in value.items() if key not in _PROVENANCE}
    if isinstance(value, list | tuple):
        return [plain(inner) for inner in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, enum.Enum):
        return value.name
    return value if value is None or isinstance(value, int | float) else str(value)


def depends_on_length(architecture: dict[str, Any]) -> bool:
    """Whether the KV of a model with this Hugging Face config depends on the length limit."""
    return bool(set(_rope_kinds(architecture)) - _LENGTH_BLIND_ROPE)


def _rope_kinds(value: Any, is_rope: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            if is_rope and key in ("rope_type", "type"):
                yield str(inner)
            yield from _rope_kinds(inner, is_rope or "rope" in str(key))
