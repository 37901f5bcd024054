"""Derives, from the engine's config, everything about the model that changes its KV."""

import json
import os

from .. import content_id
from .._model.files import Files
from .._model.source import content_of, private_weights
from ._insides.config import Model, Source
from ._messages import Scope
from ._settings import Settings, logger
from ._support import UnsupportedError


def scope_of(model: Model, settings: Settings) -> Scope:
    target = settings.weights or _weights(model.weights, model.started)
    weights = target
    # An MTP draft comes from the model's own files.
    if (draft := model.draft) and (draft.path, draft.revision, draft.loader) != (
        model.weights.path,
        model.weights.revision,
        model.weights.loader,
    ):
        weights = content_id([target, _weights(draft, model.started)])
    logger.debug("kvdock's identity covers %s", json.dumps(model.settings, sort_keys=True))
    return Scope(
        trust_domain=settings.trust_domain,
        weights=weights,
        model_config=content_id(model.settings),
        tokenizer=(model.tokenizer and _content(model.tokenizer)) or target,
        quantization=model.quantization,
    )


def _weights(source: Source, started: int) -> str:
    if source.loader == "dummy":
        return private_weights()
    content = _content(source) if source.reads_files else None
    if not content:
        raise UnsupportedError(
            "unnamed_weights",
            f"it cannot name weights by content ({source.path!r}, loaded as {source.loader}); "
            "give the setting 'weights' a content id, such as 'sha256:' and their digest",
        )
    if os.path.exists(source.path):
        files = Files(source.path, is_plain=source.is_plain, runs_code=source.runs_code)
        if files.changed_ns > started:
            logger.warning(
                "%r changed while the engine started, so it shares no blocks", source.path
            )
            return private_weights()
    return content


def _content(source: Source) -> str | None:
    if source.commit and not os.path.exists(source.path):
        return f"git:{source.commit}"
    return content_of(
        source.path, source.revision, is_plain=source.is_plain, runs_code=source.runs_code
    )
