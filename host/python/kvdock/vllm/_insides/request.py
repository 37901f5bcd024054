"""vLLM's requests, and what it says of a step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import release

_STOPPED = ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED", "FINISHED_REPETITION")
_CHANGING = (
    *("num_tokens", "num_computed_tokens", "num_in_flight_tokens", "num_preemptions"),
    *("num_nans_in_logits", "status", "all_token_ids", "block_hashes"),
)


class Media(NamedTuple):
    modality: str
    identifier: str
    offset: int
    length: int


class Lora(NamedTuple):
    id: int
    path: str
    is_3d: bool

    @classmethod
    def of(cls, lora: Any) -> "Lora":
        return cls(lora.lora_int_id, lora.lora_path, lora.is_3d_lora_weight)


class Action(NamedTuple):
    """One of a request's `kv_hints`."""

    name: str
    version: str
    payload: Any


def resolve_lora(path: str) -> str:
    """The local folder of an adapter. That may download it."""
    from vllm.lora.utils import get_adapter_absolute_path

    return str(get_adapter_absolute_path(path))


def id_of(request: Any) -> str:
    return str(request.request_id)


class Request:
    """A live view of a request. Making it reads every name, so no later read can fail."""

    def __init__(self, request: Any) -> None:
        self._request = request
        for name in _CHANGING:
            getattr(request, name)
        self.id = id_of(request)
        self.prompt_length: int = request.num_prompt_tokens
        self.cache_salt: str = request.cache_salt or ""
        self.lora = Lora.of(request.lora_request) if request.lora_request else None
        self.media = [
            Media(one.modality, one.identifier, one.mm_position.offset, one.mm_position.length)
            for one in request.mm_features
        ]
        self.embeddings: Any = request.prompt_embeds
        # Where a prompt mixes embeddings and tokens.
        self.is_token: list[bool] = request.prompt_is_token_ids or []
        # A streaming session rewrites its tokens.
        self.is_session: bool = request.resumable
        # The API server matches these, so the client can have its reply before the engine stops.
        self.has_stop_strings = bool(request.sampling_params and request.sampling_params.stop)
        self.may_load = not (
            request.skip_reading_external_kv
            if release.is_at_least("0.34")
            else request.skip_reading_prefix_cache
        )
        # The caller chooses these three, and vLLM does not check what is in them.
        self.session_id: Any = request.session_id
        given = request.kv_transfer_params
        self.transfer_params: dict[Any, Any] = given if isinstance(given, dict) else {}
        self.actions = [
            Action(one.action_type, one.action_version, one.payload)
            for one in (request.kv_hints.actions if request.kv_hints else [])
        ]
        # vLLM then computes the text at other positions, so the KV is not that of these tokens.
        self.is_shifted = bool(self.transfer_params.get("mrope_position_delta")) and all(
            one.modality == "prompt_embeds" for one in self.media
        )

    def tokens(self, start: int, end: int) -> Sequence[int]:
        return self._request.all_token_ids[start:end]  # type: ignore[no-any-return]

    @property
    def block_hashes(self) -> list[bytes]:
        return self._request.block_hashes  # type: ignore[no-any-return]

    @property
    def length(self) -> int:
        """With the tokens that it has generated."""
        return int(self._request.num_tokens)

    @property
    def scheduled(self) -> int:
        """The tokens that are cached, computed, or in a step that has been sent to the workers."""
        return int(self._request.num_computed_tokens)

    @property
    def processed(self) -> int:
        """Those, less the steps whose output vLLM has not read."""
        return self.scheduled - int(self._request.num_in_flight_tokens)

    @property
    def preemptions(self) -> int:
        return int(self._request.num_preemptions)

    @property
    def has_nans(self) -> bool:
        return bool(self._request.num_nans_in_logits)

    @property
    def is_loading(self) -> bool:
        """Until this ends, vLLM's own cache does not have the loaded blocks."""
        return bool(self._request.status.name == "WAITING_FOR_REMOTE_KVS")

    @property
    def has_stopped(self) -> bool:
        """It has ended on a token that vLLM accepted, and not by an abort or an error."""
        return self._request.status.name in _STOPPED


class Checkpoint(NamedTuple):
    """A block that holds a recurrent group's state after so many tokens."""

    group: int
    block_id: int
    tokens: int


@dataclass(frozen=True)
class Schedule:
    """A step that is about to be sent to the workers."""

    tokens: dict[str, int]
    preempted: set[str]
    checkpoints: dict[str, list[Checkpoint]]

    @classmethod
    def of(cls, output: Any) -> "Schedule":
        offers = output.kv_connector_block_state.boundary_state_offloads
        checkpoints = {name: [Checkpoint(*one) for one in own] for name, own in offers.items()}
        return cls(output.num_scheduled_tokens, output.preempted_req_ids or set(), checkpoints)


def read_output(output: Any) -> tuple[Any, set[int]]:
    """What our workers say of a step, and the blocks that any connector has failed to load."""
    return output.kv_connector_worker_meta, output.invalid_block_ids
