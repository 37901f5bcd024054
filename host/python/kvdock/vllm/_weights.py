"""Gives the weights that an engine has now a name, through updates, resets and sleep."""

import dataclasses
from typing import Any

from .. import content_id
from .._model.source import private_weights
from ._insides.engine import Engine
from ._messages import Scope
from ._settings import logger
from ._watch import watch_of


class Weights:
    """The workers audit their weights after anything that may have written to them.

    The engine's own cache may hold KV of the weights from before a change. So after a change there
    is no name until that cache has been cleared.
    """

    def __init__(self, engine: Engine, scope: Scope) -> None:
        self._engine, self._first_scope = engine, scope
        self._first_fingerprint = self._fingerprint = self._audit()
        self._version = engine.weight_version
        self._scope = scope
        self._is_in_doubt = self._is_mixed = False
        self._is_cache_clear = True
        # The encoder's cache has outputs of other weights, and vLLM clears it apart.
        self.are_media_stale = False
        self._is_encoder_clear = True
        engine.on_foreign_call(self.doubt)
        engine.on_encoder_reset(self._note_encoder_reset)

    @property
    def scope(self) -> Scope | None:
        """As of the last `check`, and `None` while the engine mixes KV of several weights."""
        return None if self._is_mixed else self._scope

    @property
    def is_in_doubt(self) -> bool:
        return self._is_in_doubt

    def doubt(self) -> None:
        self._is_in_doubt = True

    def check(self) -> None:
        """Call it before the engine computes or loads, when it is sure to be awake."""
        fingerprint, version = self._fingerprint, self._engine.weight_version
        if self._is_in_doubt:
            fingerprint, self._is_in_doubt = self._audit(), False
        if fingerprint != self._fingerprint:
            self.are_media_stale |= not self._is_encoder_clear
            self._mix()
        elif version == self._version:
            return
        self._fingerprint, self._version = fingerprint, version
        self._scope = dataclasses.replace(self._first_scope, weights=self._name())

    def note_write(self) -> None:
        """A worker's sample has changed. That is news only if no audit was due."""
        if not self._is_in_doubt:
            self._mix()
            self.doubt()

    def note_use(self) -> None:
        self._is_cache_clear = self._is_encoder_clear = False

    def note_reset(self) -> None:
        self._is_cache_clear, self._is_mixed = True, False
        self.doubt()

    def _note_encoder_reset(self) -> None:
        self._is_encoder_clear, self.are_media_stale = True, False

    def _mix(self) -> None:
        if not self._is_cache_clear and not self._is_mixed:
            self._is_mixed = True
            logger.warning("the weights have changed, so kvdock is off until reset_prefix_cache()")

    def _name(self) -> str:
        if self._fingerprint == self._first_fingerprint:
            name = self._first_scope.weights
        elif self._version:
            # With the fingerprint, a version that is given to two updates still names two things.
            name = content_id([self._first_scope.weights, self._version, self._fingerprint])
        else:
            logger.warning(
                "kvdock shares no blocks of these new weights with other engines, until "
                "update_weight_version() names them"
            )
            return private_weights()
        logger.info("kvdock now caches for weights %s", name)
        return name

    def _audit(self) -> list[str]:
        return self._engine.on_workers(_audit)


def _audit(worker: Any) -> str:
    return watch_of(worker).audit()
