"""Names all that decides a server's KV when it starts: its files, settings and hardware."""

import json
import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from huggingface_hub import try_to_load_from_cache
from sglang.srt import runtime_context as context
from sglang.srt.environ import envs

from .. import content_id
from .._model.config import depends_on_length, plain
from .._model.files import Files
from .._model.source import content_of
from ._arguments import arguments, variables
from ._log import logger
from ._ranks import Ranks

_SAFETENSORS_LOADERS = ("auto", "safetensors", "fastsafetensors", "instanttensor")
# These read the model's own files. Another loader may get its weights from anywhere.
_FILE_LOADERS = (
    *_SAFETENSORS_LOADERS,
    *("pt", "mistral", "gguf", "bitsandbytes", "layered", "sharded_state", "flash_rl"),
)


@dataclass(frozen=True)
class Origin:
    # `None` if some rank cannot tell what it read.
    name: str | None
    # Why `name` leaves out the weights, if it does, though they are real.
    unknown: str | None
    is_random: bool


def runners(scheduler: Any) -> list[Any]:
    """The model's runner, and those of its draft models."""
    workers = filter(None, [scheduler.tp_worker, scheduler.draft_worker])
    return [runner for worker in workers for _, runner in worker.weight_update_runners()]


def origin_of(scheduler: Any, ranks: Ranks) -> Origin:
    _refuse_unsafe()
    models = runners(scheduler)
    loaders = {each for rank in ranks.gather([_loader(model) for model in models]) for each in rank}
    unknown, is_random = _why_unknown(loaders), "dummy" in loaders
    try:
        facts = _facts(models, has_files=not unknown and not is_random)
    except OSError as error:
        logger.warning("kvdock shares no pages with other servers: %s", error)
        facts = None
    facts = _with_digests(facts, ranks)
    logger.debug("kvdock names this rank by %s", json.dumps(facts, sort_keys=True))
    # A rank's KV depends on what the other ranks compute.
    names = ranks.gather(facts and content_id(facts))
    return Origin(content_id(names) if all(names) else None, unknown, is_random)


def _refuse_unsafe() -> None:
    disaggregation = context.get_disagg()
    if disaggregation.disaggregation_mode == "decode" or disaggregation.enable_pd_role_switch:
        raise ValueError(
            "kvdock cannot run on a decode server, or one that may become one, because its KV is "
            "made by weights that it cannot see; use it on the prefill servers"
        )
    if context.get_exec().moe.elastic_ep_backend is not None:
        raise ValueError(
            "kvdock cannot tell which KV was computed while experts were missing; "
            "leave out --elastic-ep-backend"
        )


def _loader(runner: Any) -> str:
    return str(plain(runner.load_config.load_format)).lower()


def _why_unknown(loaders: set[str]) -> str | None:
    model = context.get_model()
    others = sorted(loaders - {*_FILE_LOADERS, "dummy"})
    causes = {
        f"it is loaded as {', '.join(others)}": others,
        "it comes from ModelScope": envs.SGLANG_USE_MODELSCOPE.get()
        and not os.path.exists(model.model_path),
        "it comes from a weight cache": model.weight_cache_mode != "off",
        "they are deleted after loading": model.delete_ckpt_after_loading,
        "its media encoder is another server's": context.get_disagg().language_only
        or context.get_mm().enable_mm_global_cache,
    }
    return next((cause for cause, is_so in causes.items() if is_so), None)


def _facts(models: list[Any], has_files: bool) -> dict[str, Any]:
    """Plain data, except that `Files` under "files" are yet to be read."""
    settings, files = arguments(), dict[str, Any]()
    for name, value in list(settings.items()):
        is_path = name.endswith(("_path", "_file", "_config", "_location"))
        if is_path and isinstance(value, str) and os.path.exists(value):
            files[name] = _source(settings.pop(name), None)
    if has_files:
        model = context.get_model()
        for number, runner in enumerate(models):
            config = runner.model_config
            files[f"model {number}"] = _source(config.model_path, config.revision, runner)
        target, processor = models[0].model_config, context.get_serving().tokenizer_path
        if model.model_path != target.model_path:
            # SGLang merged this adapter into the base model that it names.
            files["merged"] = _source(model.model_path, model.revision)
        if target.is_multimodal and processor != model.model_path:
            files["processor"] = _source(processor, model.revision)
    is_cuda = context.get_device().device == "cuda"
    facts = {
        "arguments": settings,
        "variables": variables(),
        "models": [_effective_config(runner) for runner in models],
        "hardware": torch.cuda.get_device_capability() if is_cuda else platform.machine(),
    }
    return {**plain(facts), "files": files}


def _effective_config(runner: Any) -> list[Any]:
    config = runner.model_config
    architecture = plain(config.hf_config.to_dict())
    # SGLang copies the length limit here.
    architecture.pop("context_len")
    length = config.context_len if depends_on_length(architecture) else None
    kinds = [config.dtype, config.quantization, runner.kv_cache_dtype]
    return [type(runner.model).__name__, architecture, length, kinds]


def _source(path: str, revision: str | None, runner: Any = None) -> Files | list[str]:
    started_ns = psutil.Process().create_time() * 1e9
    if os.path.exists(path):
        is_plain = runner is not None and _reads_only_safetensors(runner)
        files = Files(path, is_plain=is_plain, runs_code=context.get_model().trust_remote_code)
        if files.changed_ns > started_ns:
            raise OSError(f"{path!r} changed after the server started")
        return files
    commit = content_of(path, revision)
    if commit is None:
        raise OSError(f"the commit of {path!r} is not known")
    # The launcher fetches the model's config first, so a later one is another process's.
    config = try_to_load_from_cache(path, "config.json", revision=revision)
    if runner and not runner.is_draft_worker and os.lstat(config).st_ctime_ns > started_ns:
        raise OSError(f"another commit of {path!r} arrived after the server started")
    # The weights in a download folder can be of another commit than the config.
    other = try_to_load_from_cache(path, "config.json", context.get_model().download_dir, revision)
    return sorted({commit, f"git:{Path(other).parent.name}" if isinstance(other, str) else commit})


def _reads_only_safetensors(runner: Any) -> bool:
    # A model class declares the files that it reads besides the usual ones.
    declared = {"secondary_weights", "allow_patterns_overrides"} & set(dir(runner.model))
    is_text = not runner.model_config.is_multimodal and not runner.is_draft_worker
    return _loader(runner) in _SAFETENSORS_LOADERS and is_text and not declared


def _with_digests(facts: dict[str, Any] | None, ranks: Ranks) -> dict[str, Any] | None:
    """Of the ranks that see the same files, only one reads them."""
    sources = facts["files"] if facts else {}
    mine = {each.signature: each for each in sources.values() if isinstance(each, Files)}
    me, readers = context.get_parallel().world_group.rank, dict[str, int]()
    for rank, signatures in ranks.gather((me, list(mine))):
        readers |= dict.fromkeys(signatures, rank)
    try:
        read = {each: files.digest() for each, files in mine.items() if readers[each] == me}
    except OSError as error:
        logger.warning("kvdock shares no pages with other servers: %s", error)
        read = {}
    digests = {each: digest for rank in ranks.gather(read) for each, digest in rank.items()}
    if facts is None or not mine.keys() <= digests.keys():
        return None
    files = {k: digests[v.signature] if isinstance(v, Files) else v for k, v in sources.items()}
    return {**facts, "files": files}
