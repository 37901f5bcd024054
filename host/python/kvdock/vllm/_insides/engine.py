"""The engine core that owns the scheduler."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .._settings import logger
from .._support import UnsupportedError
from .hooks import wrap

T = TypeVar("T")

# These move a prompt's KV from prefill to decode by themselves.
_DIRECT_CONNECTORS = ("Nixl", "MooncakeConnector", "MooncakePull", "MoRIIO")


class Engine:
    """Make it while the engine makes its scheduler: a connector is given no reference to either."""

    def __init__(self) -> None:
        from vllm.v1.engine.core import EngineCore, EngineCoreProc

        frame = inspect.currentframe()
        while frame and not isinstance(frame.f_locals.get("self"), EngineCore):
            frame = frame.f_back
        if not frame:
            raise UnsupportedError(
                "release", "it cannot watch the weights without vLLM's own engine core; use that"
            )
        self._core = frame.f_locals["self"]
        # The caller's code then shares the process, can touch the model, and alone runs steps.
        self.is_in_process = not isinstance(self._core, EngineCoreProc)

    def recompute_failed_loads(self) -> None:
        """By default vLLM fails the request. In a `MultiConnector` only the top level counts."""
        self._core.vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"

    @property
    def has_one_connector(self) -> bool:
        return bool(self._core.vllm_config.kv_transfer_config.kv_connector != "MultiConnector")

    def claim_handoffs(self) -> bool:
        """Whether they fall to this connector. vLLM stops if two put the same key in a reply."""
        top = self._core.vllm_config.kv_transfer_config
        names = _names(top.kv_connector, top.kv_connector_extra_config)
        if any(name.startswith(_DIRECT_CONNECTORS) for name in names):
            return False
        return bool(vars(self._core).setdefault("_kvdock_handoffs", id(self)) == id(self))

    @property
    def weight_version(self) -> str | None:
        """What the caller last gave to `update_weight_version` or `finish_weight_update`."""
        version = str(self._core.get_weight_version())
        return None if version == "default" else version

    def on_workers(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """Calls `function(worker, *arguments)` on each, after every step that has been sent."""
        answers = self._core.model_executor.collective_rpc(_call, args=(function, *arguments))
        for _, refusal in answers:
            if refusal:
                raise refusal
        return [result for result, _ in answers]

    def on_foreign_call(self, notice: Callable[[], None]) -> None:
        """Every update of the weights from outside the engine's processes passes here."""
        for name in ("collective_rpc", "wake_up"):
            wrap(self._core, name, before=notice)

    def on_encoder_reset(self, notice: Callable[[], None]) -> None:
        wrap(self._core, "reset_encoder_cache", after=lambda _: notice())


def _names(connector: str, extra: Any) -> Iterator[str]:
    yield connector
    for child in extra["connectors"] if connector == "MultiConnector" else []:
        yield from _names(child["kv_connector"], child.get("kv_connector_extra_config"))


def _call(worker: Any, function: Any, *arguments: Any) -> tuple[Any, UnsupportedError | None]:
    """vLLM takes an error for the worker's failure, even one that is returned."""
    try:
        return function(worker, *arguments), None
    except UnsupportedError as refusal:
        return None, refusal
    except Exception as error:
        logger.exception("kvdock failed on a worker")
        return None, UnsupportedError.of(error)
