"""Derives, from the engine's config, everything about the model that changes its KV."""

import dataclasses
import enum
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import vllm
from huggingface_hub import try_to_load_from_cache

from .. import content_id
from .._model.files import Files
from ._messages import Scope
from ._settings import Settings, logger
from ._support import UnsupportedError

# These say where a config came from, and not what it does.
_PROVENANCE = ("_name_or_path", "_commit_hash", "transformers_version")
# Any other kind of RoPE may depend on the longest sequence that the engine allows.
_LENGTH_BLIND_ROPE = {"default", "linear", "llama3"}
# These read the model's own files. Another loader may get its weights from anywhere.
_PLAIN_LOADERS = ("auto", "hf", "safetensors", "fastsafetensors", "pt", "mistral", "runai_streamer")
_MODEL_FIELDS = (
    "dtype",
    "quantization_config",
    "disable_sliding_window",
    "model_impl",
    "code_revision",
    "model_class_overrides",
)
_CACHE_FIELDS = ("cache_dtype", "kv_cache_dtype_skip_layers", "kv_sharing_fast_prefill")
_MEDIA_FIELDS = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "video_pruning_rate",
    "video_pruning_method",
    "mm_device_do_normalize",
    "mm_encoder_attn_dtype",
)


def private_weights() -> str:
    """An id for weights that cannot be named. No other engine has it."""
    return f"private:{secrets.token_hex(16)}"


def scope_of(config: Any, settings: Settings) -> Scope:
    model = config.model_config
    weights = settings.weights or _weights(config)
    tokenizer = weights
    if model.tokenizer != model.model and not model.skip_tokenizer_init:
        tokenizer = _content(model.tokenizer, model.tokenizer_revision) or weights
    return Scope(
        trust_domain=settings.trust_domain,
        weights=weights,
        model_config=content_id(_effective_config(config)),
        tokenizer=tokenizer,
        quantization=model.quantization and str(model.quantization),
    )


def _weights(config: Any) -> str:
    model = config.model_config
    loader, source = config.load_config.load_format, model.model_weights or model.model
    if loader == "dummy":
        return private_weights()
    # The id is the time, in nanoseconds, from before any worker opened a file.
    if os.path.exists(source) and Files(source).changed_ns > int(config.instance_id):
        logger.warning("%r changed while the engine started, so it shares no blocks", source)
        return private_weights()
    revision = model.revision if source == model.model else None
    if loader in _PLAIN_LOADERS and (content := _content(source, revision)):
        return content
    raise UnsupportedError(
        f"weights that it cannot name by content ({source!r}, loaded as {loader}); give the "
        "setting 'weights' a content id, such as 'sha256:' and their digest"
    )


def _content(source: str, revision: Any) -> str | None:
    if os.path.exists(source):
        return Files(source).digest()
    # As text, a revision is still the branch that was asked for.
    commit = getattr(revision, "resolved", None)
    if not commit and "://" not in source:
        cached = try_to_load_from_cache(source, "config.json", revision=revision)
        commit = Path(cached).parent.name if isinstance(cached, str) else None
    return f"git:{commit}" if commit else None


def _effective_config(config: Any) -> Any:
    model, parallel, load = config.model_config, config.parallel_config, config.load_config
    architecture = plain(model.hf_config.to_dict())
    needs_length = set(_rope_kinds(architecture)) - _LENGTH_BLIND_ROPE
    effective = {
        # A release may pack or compute KV differently, with the same shapes.
        "vllm": vllm.__version__,
        "architecture": architecture,
        "max_model_len": model.max_model_len if needs_length else None,
        "model": _pick(model, _MODEL_FIELDS),
        "cache": _pick(config.cache_config, _CACHE_FIELDS),
        "media": _pick(model.multimodal_config, _MEDIA_FIELDS),
        "lora": _pick(
            config.lora_config, ("lora_dtype", "target_modules", "enable_tower_connector_lora")
        ),
        # One repository can hold several sets of weights.
        "files": _pick(load, ("load_format", "ignore_patterns", "model_loader_extra_config")),
        "attention": config.attention_config,
        "ranks": (parallel.tensor_parallel_size, parallel.pipeline_parallel_size),
    }
    return plain(effective)


def _pick(config: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """Leaves out what is unset, so that a feature that is merely enabled still shares blocks."""
    return {name: value for name in names if (value := getattr(config, name, None))}


def _rope_kinds(value: Any, is_rope: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            if is_rope and key in ("rope_type", "type"):
                yield str(inner)
            yield from _rope_kinds(inner, is_rope or "rope" in key)


def plain(value: Any) -> Any:
    """`value` as JSON's types, the same in every process."""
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
