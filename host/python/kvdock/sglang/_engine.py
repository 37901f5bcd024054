"""Finds the scheduler that makes a backend, of which SGLang tells the backend nothing."""

import inspect
from typing import Any

from sglang.srt.runtime_context import get_context

from .._model.source import private_weights
from ._salts import follow_cache_salts
from ._weights import Weights

# A backend can be detached and attached again, and the weights can change in between.
_watched: dict[Any, Weights] = {}


class NoWeights:
    """In a process that serves no model, such as a benchmark, only the caller's names count."""

    def __init__(self, name: str) -> None:
        self.name = name

    def make_private(self) -> None:
        self.name = private_weights()


def weights_of_this_process(model_name: str, *, has_namespace: bool) -> Weights | NoWeights:
    scheduler = _calling_scheduler()
    if scheduler is None:
        if get_context().is_config_namespace_published("model"):
            raise ValueError(
                "kvdock cannot find this server's scheduler, so it would miss weight updates; "
                "use SGLang 1.0"
            )
        if not has_namespace:
            raise ValueError("outside an SGLang server, kvdock needs a 'namespace'")
        return NoWeights(str(model_name))
    if scheduler not in _watched:
        follow_cache_salts()
        _watched[scheduler] = Weights(scheduler)
    weights = _watched[scheduler]
    if weights.origin.unknown and not has_namespace:
        raise ValueError(
            f"kvdock cannot name this model by its files, because {weights.origin.unknown}; give "
            "the backend's extra config a 'namespace', and change it whenever the model changes"
        )
    return weights


def _calling_scheduler() -> Any:
    frame = inspect.currentframe()
    while frame:
        caller = frame.f_locals.get("self")
        # By name, since its module needs all of the engine's libraries.
        if any(kind.__name__ == "Scheduler" for kind in type(caller).__mro__):
            return caller
        frame = frame.f_back
    return None
