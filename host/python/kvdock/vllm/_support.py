"""Refuses, at start and by name, an engine with state that the connector cannot account for."""

from collections.abc import Iterator
from typing import Any

import vllm
from vllm.v1 import kv_cache_interface as specs

from ._settings import logger

TESTED_VERSION = "0.32"
# A subclass may hold more than its base, so only these very classes will do.
_ATTENTION = (
    "FullAttentionSpec",
    "MLAAttentionSpec",
    "SlidingWindowSpec",
    "ChunkedLocalAttentionSpec",
)
# These draft from the tokens alone, and keep no state of their own.
_STATELESS_DRAFTING = ("ngram", "ngram_gpu", "suffix")


class UnsupportedError(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(f"kvdock cannot cache {what}, or run without the connector")


def check_engine(config: Any, kv_cache_config: Any) -> None:
    if not vllm.__version__.startswith(f"{TESTED_VERSION}."):
        logger.warning("kvdock is tested with vLLM %s, not %s", TESTED_VERSION, vllm.__version__)
    if obstacle := next(_obstacles(config, kv_cache_config), None):
        raise UnsupportedError(obstacle)


def is_recurrent(group: Any) -> bool:
    return isinstance(next(_layer_specs(group)), specs.MambaSpec)


def can_resume_anywhere(kv_cache_config: Any) -> bool:
    """Whether vLLM can keep the part of a failed load that did arrive.

    It would also try under a sliding window, where the blocks before that point were never loaded.
    """
    first, *others = kv_cache_config.kv_cache_groups
    return not others and all(isinstance(s, specs.FullAttentionSpec) for s in _layer_specs(first))


def _layer_specs(group: Any) -> Iterator[Any]:
    spec = group.kv_cache_spec
    return iter(getattr(spec, "kv_cache_specs", {"": spec}).values())


def _obstacles(config: Any, kv_cache_config: Any) -> Iterator[str]:
    model, parallel, drafting = (
        config.model_config,
        config.parallel_config,
        config.speculative_config,
    )
    if model.runner_type != "generate" or not kv_cache_config.kv_cache_groups:
        yield f"a {model.runner_type} model with no causal KV; serve a generating model"
    if drafting and drafting.method not in _STATELESS_DRAFTING:
        yield f"the state of a draft model ({drafting.method}); use ngram drafting"
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        yield "blocks that context parallelism has split; turn that off"
    if parallel.enable_eplb:
        yield "a model whose experts move, which looks like a weight update; turn EPLB off"
    if getattr(model.hf_text_config, "index_topk", None):
        yield "the state of a sparse-attention indexer; serve another model"
    if getattr(config.cache_config, "use_replayssm", False):
        yield "the replay buffers of ReplaySSM; turn that off"
    for number, group in enumerate(kv_cache_config.kv_cache_groups):
        for spec in _layer_specs(group):
            kind = type(spec).__name__
            if kind == "MambaSpec":
                if spec.mamba_cache_mode != "align":
                    yield "Mamba state without checkpoints; pass --enable-prefix-caching"
            elif kind not in _ATTENTION or spec.tokens_per_state != 1:
                yield f"state of the kind {kind}; serve another model"
            elif getattr(spec, "non_causal", False):
                yield "non-causal attention, whose KV depends on later tokens; serve another model"
        if number not in kv_cache_config.prefix_cacheable_group_ids or group.host_resident:
            yield f"cache group {number}, which vLLM keeps to itself; serve another model"
