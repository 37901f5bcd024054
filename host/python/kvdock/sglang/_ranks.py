"""Lets a server's ranks agree. Each call is a collective, so all ranks must make it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sglang.srt import runtime_context

from .._model.source import private_weights


@dataclass(frozen=True)
class Ranks:
    """The ranks that are at the same point now. `are_all` says that the model has no others."""

    gather: Callable[[Any], list[Any]]
    are_all: bool

    def private_name(self) -> str:
        """Under MLA one rank stores what all load, so they need the same name."""
        return str(self.gather(private_weights())[0])


def ranks_in_step(scheduler: Any) -> Ranks:
    """For use while the scheduler starts, or handles a control request."""
    from sglang.srt.distributed.communication_op import control_request_all_gather_object

    parallel = runtime_context.get_parallel()
    if scheduler.is_initializing:
        return Ranks(parallel.world_group.all_gather_object, are_all=True)
    are_all = parallel.pp_size == 1 and not runtime_context.is_control_broadcast_local()
    return Ranks(control_request_all_gather_object, are_all)
