"""Reads what a request says should become of its blocks. All of it is the caller's own text."""

import itertools
import math
import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ._insides.request import Request
from ._metrics import HINTS, Tally
from ._settings import RareWarning

# The key in `kv_transfer_params`, and the prefix of an action in `kv_hints`.
_OURS = "kvdock"
_MOST_HINTS = 32
_MOST_SESSION_CHARACTERS = 256
# The node keeps a time in 32 bits of milliseconds.
_MOST_SECONDS = 49 * 86_400
_FIELDS = {
    "retain": {"seconds", "session_id"},
    "pin": {"tokens", "session_id"},
    "release": {"session_id"},
    "handoff": {"tokens", "id"},
}


class Retain(NamedTuple):
    seconds: float
    session_id: str


class Pin(NamedTuple):
    tokens: int
    session_id: str


class Release(NamedTuple):
    session_id: str


class Handoff(NamedTuple):
    """What a prefill engine has saved of a prompt. It decides only what is worth waiting for."""

    tokens: int
    id: str

    def reply(self, is_alone: bool) -> dict[str, Any]:
        """The `kv_transfer_params` for the decode engine. The flags may be a neighbour's to set."""
        flags = {"do_remote_prefill": True, "do_remote_decode": False} if is_alone else {}
        return {**flags, _OURS: {"handoff": self._asdict()}}


@dataclass
class Hints:
    skip_save: bool = False
    skip_load: bool = False
    prefetch: bool = False
    retain: Retain | None = None
    pin: Pin | None = None
    release: Release | None = None
    # The request is a prefill for another engine, or the decode that follows one.
    hands_off: bool = False
    handoff: Handoff | None = None

    @property
    def is_worth_saving(self) -> bool:
        is_kept = self.retain or self.pin or self.hands_off
        return not self.skip_save and bool(is_kept or not self.release)


class HintReader:
    def __init__(self, tally: Tally, *, has_a_node: bool, has_handoffs: bool) -> None:
        self._tally, self._has_a_node, self._has_handoffs = tally, has_a_node, has_handoffs
        self._warn = RareWarning("kvdock ignores a request's hint %s")

    def read(self, request: Request) -> Hints:
        hints = Hints()
        for name, version, payload in itertools.islice(_given(request), _MOST_HINTS):
            try:
                if payload is not None and payload is not False:
                    setattr(hints, name, self._value(request, name, version, payload))
            except ValueError as error:
                self._warn(f"{reprlib.repr(name)}: {error}")
                self._count(request, name if name in HINTS else "unknown", "ignored")
        for name in ("skip_save", "skip_load"):
            if getattr(hints, name):
                self._count(request, name, "applied")
        wants_handoff = request.transfer_params.get("do_remote_decode") is True
        hints.hands_off = self._has_handoffs and wants_handoff and not hints.skip_save
        if hints.hands_off and hints.release:
            # The blocks would be the first to go while the decode engine needs them.
            hints.release = None
            self._count(request, "release", "ignored")
        if request.preemptions or not self._has_handoffs:
            hints.handoff = None
        return hints

    def _count(self, request: Request, name: str, outcome: str) -> None:
        # A request is read again after each preemption.
        if not request.preemptions:
            self._tally.count("hints", name, outcome)

    def _value(self, request: Request, name: Any, version: Any, payload: Any) -> Any:
        if name not in HINTS:
            raise ValueError(f"the hints are {', '.join(HINTS)}, in an object under {_OURS!r}")
        if str(version).partition(".")[0] != "1":
            raise ValueError("its action_version must be 1")
        fields, known = {} if payload is True else payload, _FIELDS.get(name, set())
        if not isinstance(fields, dict) or not fields.keys() <= known:
            raise ValueError(f"it must be true, or an object with no fields but {sorted(known)}")
        if name in ("skip_save", "skip_load"):
            return True
        if not self._has_a_node:
            raise ValueError("it needs KvdockConnector, which reaches the node itself")
        match name:
            case "retain":
                return Retain(_seconds(fields), _session_id(fields, request.session_id))
            case "pin":
                # With the request's session id, it would end with whichever conversation made it.
                return Pin(_tokens(fields, request.prompt_length), _session_id(fields, ""))
            case "release":
                return Release(_session_id(fields, request.session_id))
            case "handoff":
                if not isinstance(given := fields.get("id"), str):
                    raise ValueError("pass on the prefill's kv_transfer_params unchanged")
                return Handoff(_tokens(fields, None), given)
        return True


def _given(request: Request) -> Iterator[tuple[Any, Any, Any]]:
    """Each hint's name, version and payload. Those for other connectors are left out."""
    for name, version, payload in request.actions:
        owner, dot, own_name = str(name).partition(".")
        if owner == _OURS or not dot:
            yield own_name if dot else f"{name} with no prefix", version, payload
    for key, value in request.transfer_params.items():
        if key == _OURS and isinstance(value, dict):
            yield from ((name, 1, payload) for name, payload in value.items())
        elif str(key).startswith(_OURS):
            yield key, 1, value


def _seconds(fields: dict[str, Any]) -> float:
    seconds: Any = fields.get("seconds")
    if type(seconds) not in (int, float) or not 0 < seconds < math.inf:
        raise ValueError("'seconds' must be a number above zero")
    return float(min(seconds, _MOST_SECONDS))


def _tokens(fields: dict[str, Any], default: int | None) -> int:
    tokens: Any = fields.get("tokens", default)
    # A gateway that speaks protobuf turns every number into a float.
    if type(tokens) not in (int, float) or not 0 < tokens < 1 << 32 or tokens % 1:
        raise ValueError("'tokens' must be a whole number above zero")
    return int(tokens)


def _session_id(fields: dict[str, Any], default: Any) -> str:
    given = fields.get("session_id", default or "")
    is_text = isinstance(given, str) and len(given) <= _MOST_SESSION_CHARACTERS
    if not is_text or re.search("[\ud800-\udfff]", given):
        raise ValueError(
            f"'session_id' must be text of up to {_MOST_SESSION_CHARACTERS} characters"
        )
    return str(given)
