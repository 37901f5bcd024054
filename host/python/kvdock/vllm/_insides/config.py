"""vLLM's config: what it says of the KV, and where the weights come from."""

import dataclasses
import enum
import functools
import os
import re
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any

import torch

from ..._model.config import depends_on_length, plain
from ..._model.source import name_of
from .._support import cannot_cache
from . import release
from .inert import INERT

# These draft from the tokens or the last hidden state alone, and keep no state of their own.
_STATELESS_DRAFTS = ("ngram", "ngram_gpu", "suffix", "medusa", "mlp_speculator")
_DRAFTS_WITH_KV = ("eagle", "eagle3", "mtp", "draft_model", "dflash", "dspark")
_SAFETENSORS_LOADERS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor")
# These read the model's own files too. Another loader may get its weights from anywhere.
_OTHER_FILE_LOADERS = ("pt", "mistral", "runai_streamer")
# The variables that choose a precision, or a packing behind the same shape.
_SWAYING_VARIABLES = re.compile(
    r"VLLM_.*(QUANT|LAYOUT|DTYPE|PRECISION|INVARIANT|SIMULATION|FP[48]|INT4|AITER|VIDEO_LOADER)"
)


def check(config: Any) -> None:
    """Raises if the config asks for state that the connector cannot account for."""
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    model, parallel = config.model_config, config.parallel_config
    scheduler, cache = config.scheduler_config, config.cache_config
    if model.runner_type != "generate" or model.is_diffusion:
        raise cannot_cache("a pooling or diffusion model")
    # That is how a model's own settings keep vLLM from reusing or cutting a prompt.
    is_unsplittable = not (cache.enable_prefix_caching or scheduler.enable_chunked_prefill)
    if (
        (is_unsplittable and model.architecture in MODELS_CONFIG_MAP and not model.use_mla)
        or config.attention_config.use_non_causal
        or "PrefixLM" in str(scheduler.scheduler_cls)
    ):
        raise cannot_cache(
            "attention that may be non-causal", "turn prefix caching on, if the model allows it"
        )
    if (draft := _draft(config)) and draft.method not in _DRAFTS_WITH_KV:
        raise cannot_cache(f"the state of {draft.method} drafting", "draft in another way")
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise cannot_cache("blocks that context parallelism has split", "turn that off")
    ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    if parallel.distributed_executor_backend == "external_launcher" and ranks > 1:
        raise cannot_cache("for ranks that each run a scheduler", "use another executor")
    if cache.use_replayssm:
        raise cannot_cache("the replay buffers of ReplaySSM", "turn that off")
    if config.offload_config.prefetch.offload_group_size:
        raise cannot_cache("for weights that move in each step", "offload with --cpu-offload-gb")


def roles_of(config: Any) -> tuple[bool, bool]:
    """Whether the connector may load, and whether it may save."""
    return config.kv_transfer_config.is_kv_consumer, config.kv_transfer_config.is_kv_producer


def _draft(config: Any) -> Any | None:
    draft = config.speculative_config
    return draft if draft and draft.method not in _STATELESS_DRAFTS else None


@dataclass(frozen=True)
class Source:
    """Where weights or a tokenizer come from."""

    path: str
    revision: str | None = None
    # The commit that the revision stood for when the engine started.
    commit: str | None = None
    loader: str = "auto"
    is_multimodal: bool = False
    runs_code: bool = False

    @property
    def reads_files(self) -> bool:
        return self.loader in _SAFETENSORS_LOADERS + _OTHER_FILE_LOADERS

    @property
    def is_plain(self) -> bool:
        return self.loader in _SAFETENSORS_LOADERS and not (self.is_multimodal or self.runs_code)


@dataclass(frozen=True)
class Model:
    name: str | None
    weights: Source
    draft: Source | None
    tokenizer: Source | None
    # In nanoseconds, and from before any worker opened a file.
    started: int
    quantization: str | None
    # Every setting that may change the KV, and those that may do so under an adapter.
    settings: Any
    lora_settings: Any
    # With both of its caches off, vLLM numbers media instead of hashing them.
    are_media_hashed: bool


def model_name(config: Any) -> str | None:
    return name_of(config.model_config.model)


def model_of(config: Any) -> Model:
    model, draft = config.model_config, _draft(config)
    has_own_tokenizer = model.tokenizer != model.model and not model.skip_tokenizer_init
    media = model.multimodal_config
    return Model(
        name=model_name(config),
        weights=_source(model, config.load_config),
        draft=draft
        and _source(draft.draft_model_config, draft.draft_load_config or config.load_config),
        tokenizer=Source(model.tokenizer, model.tokenizer_revision) if has_own_tokenizer else None,
        # Ray's data parallelism appends the rank.
        started=int(config.instance_id.partition("_")[0]),
        quantization=model.quantization and str(model.quantization),
        settings={
            # A release may pack or compute KV differently, with the same shapes.
            "vllm": release.version(),
            "config": _describe(config),
            "draft": draft and [_describe(draft), config.num_prefill_lookahead_tokens],
            "environment": {
                name: value for name, value in os.environ.items() if _SWAYING_VARIABLES.match(name)
            },
        },
        lora_settings=_describe(config.lora_config),
        are_media_hashed=bool(
            config.cache_config.enable_prefix_caching or (media and media.mm_processor_cache_gb)
        ),
    )


def _source(model: Any, load: Any) -> Source:
    path = model.model_weights or model.model
    revision = model.revision if path == model.model else None
    return Source(
        path=path,
        revision=revision,
        # As text, a revision is still the branch that was asked for.
        commit=None if revision is None or type(revision) is str else revision.resolved,
        loader=str(load.load_format),
        is_multimodal=model.is_multimodal_model,
        runs_code=model.trust_remote_code and "auto_map" in model.hf_config.to_dict(),
    )


def _describe(value: Any, outer: tuple[int, ...] = ()) -> Any:
    """`value` as JSON's types, the same in every process, less the fields that are inert."""
    from transformers import PretrainedConfig

    describe = functools.partial(_describe, outer=(*outer, id(value)))
    if id(value) in outer:
        return "a loop"
    if isinstance(value, PretrainedConfig):
        return plain(value.to_dict())
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, dict):
        return {str(key): describe(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [describe(inner) for inner in value]
    if callable(value) and hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    is_record = dataclasses.is_dataclass(value) or hasattr(value, "__dict__")
    if not is_record or isinstance(value, str | enum.Enum):
        return plain(value)
    kinds = [kind.__name__ for kind in type(value).__mro__]
    inert = [pattern for kind in kinds for pattern in INERT.get(kind, "").split()]
    fields = {
        name: describe(getattr(value, name))
        for name in _fields(value)
        if not any(fnmatch(name, pattern) for pattern in inert)
    }
    if "ModelConfig" in kinds and depends_on_length(fields["hf_config"]):
        fields["max_model_len"] = value.max_model_len
    return [kinds[0], fields]


def _fields(record: Any) -> set[str]:
    """The declared ones, and what was added later. A cached property may or may not be there."""
    added = {
        name
        for name in getattr(record, "__dict__", ())
        if not name.startswith("_") and not hasattr(type(record), name)
    }
    is_declared = dataclasses.is_dataclass(record)
    return added | {field.name for field in dataclasses.fields(record)} if is_declared else added
