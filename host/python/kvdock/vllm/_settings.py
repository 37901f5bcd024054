"""What `kv_connector_extra_config` can say, and the client that follows from it."""

import contextlib
import functools
import logging
import time
from dataclasses import dataclass, fields
from typing import Any

from .. import CacheIdentity, Client, Error, Namespace

# vLLM shows only the loggers under its own name.
logger = logging.getLogger("vllm.kvdock")


@dataclass(frozen=True)
class Settings:
    server: str | None = None
    token_file: str | None = None
    link: str | None = None
    trust_domain: str = "default"
    weights: str | None = None
    store_tp_size: int | None = None
    timeout: float = 5.0
    lookup_timeout: float = 0.5
    handoff_timeout: float = 5.0
    skip_slow_loads: bool = True
    gpu_direct: bool = True
    require_cache: bool = False
    trace_file: str | None = None

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Settings":
        kinds = {field.name: field.type for field in fields(cls)}
        for name, value in given.items():
            if name not in kinds:
                raise ValueError(f"kvdock has no setting {name!r}; it has {', '.join(kinds)}")
            kind: Any = kinds[name]
            if kind is float and not (type(value) in (int, float) and value > 0):
                raise ValueError(f"kvdock's setting {name!r} must be seconds, above zero")
            if kind == int | None and not (value is None or (type(value) is int and value > 0)):
                raise ValueError(f"kvdock's setting {name!r} must be a whole number, above zero")
            if kind is not float and not isinstance(value, kind):
                wanted = "true or false" if kind is bool else "a string"
                raise ValueError(f"kvdock's setting {name!r} must be {wanted}")
        return cls(**given)


class RareWarning:
    """One that traffic can cause without end. `template` has a place for the cause."""

    _EVERY_SECONDS = 60

    def __init__(self, template: str) -> None:
        self._template, self._quiet_until = template, 0.0

    def __call__(self, cause: str | None) -> None:
        if cause and time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + self._EVERY_SECONDS
            logger.warning(self._template, cause)


class Connection:
    """The client, made once the token file exists, so that an engine can start before its node."""

    MISSING = "kvdock is missing blocks, which are computed instead: %s"

    def __init__(self, settings: Settings, timeout: float, model_name: str | None) -> None:
        self._open = functools.cache(
            lambda: Client(
                settings.server, settings.token_file, timeout=timeout, link=settings.link
            )
        )
        self._namespace = functools.lru_cache(1024)(
            lambda of: self._open().namespace(of, model_name=model_name)
        )
        self.warn, self._has_told_link = RareWarning(self.MISSING), False
        try:
            self._open()
        except Error as error:
            self.warn(str(error))

    def namespace(self, identity: CacheIdentity) -> Namespace | None:
        try:
            return self._namespace(identity)
        except Error as error:
            self.warn(str(error))
            return None

    def tell_link(self) -> None:
        if not self._has_told_link:
            self._has_told_link = True
            with contextlib.suppress(Error):
                logger.info("kvdock moves blocks over %s", self._open().link())
