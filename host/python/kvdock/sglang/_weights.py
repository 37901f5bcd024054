"""Follows a scheduler's weights through updates, and says under which name its pages go.

The name changes only while SGLang holds no KV of other weights, in any tier or queue. So a backup
or a prefetch, whenever it runs, has the name of the weights that made its pages, or has none.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_exec, get_lora, get_serving

from .. import content_id
from .._model.fingerprint import fingerprint, memory_of, tensors_of
from ._adapters import Adapters
from ._log import logger
from ._origin import origin_of, runners
from ._ranks import ranks_in_step
from ._requests import Effect, effect_of


class Weights:
    """Other threads may read `name`. All else runs on the scheduler's thread."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        ranks = ranks_in_step(scheduler)
        self.origin = origin_of(scheduler, ranks)
        # `None` while pages must be neither loaded nor stored.
        self.name: str | None = None
        # What is in memory. `None` in the middle of an update.
        self._weights: str | None = None
        # SGLang's `weight_version` from before the last update, if there was one.
        self._old_version: str | None = None
        # Attached at run time, the backend has not seen what made the KV that SGLang holds.
        self._is_stale = not scheduler.is_initializing
        self._steps_at_flush, self._may_have_loaded = scheduler.forward_ct, False
        self._sees_flushes = False
        self._adapters = None
        if get_lora().enable_lora:
            self._adapters = Adapters(scheduler.tp_worker.model_runner.lora_manager)
            self._adapters.refresh(ranks)
        self._name_first_weights()
        self._process: Callable[[Any], None] = scheduler._process_input_request
        scheduler._process_input_request = self._watch

    def make_private(self) -> None:
        private = ranks_in_step(self._scheduler).private_name()
        if self._weights is not None:
            self._old_version = None
            self._set_weights(private)

    def _watch(self, request: Any) -> None:
        if not self._sees_flushes:
            self._watch_flushes()
        effect = effect_of(request)
        if effect is Effect.PROMPT:
            self._may_have_loaded |= self.name is not None
        elif effect is Effect.WEIGHTS:
            self._begin_update()
        self._process(request)
        if effect is Effect.ADAPTERS and self._adapters:
            self._adapters.refresh(ranks_in_step(self._scheduler))
        elif effect in (Effect.WEIGHTS, Effect.RESUME) and self._weights is None:
            self._name_updated_weights()
            if self._weights is not None and self._is_stale:
                logger.warning("kvdock is off until you flush the cache, which has older KV")
        elif effect is Effect.VERSION and self._old_version is not None:
            self._name_updated_weights()

    def _watch_flushes(self) -> None:
        """Waits for the first request, since the backend is made before the tree is."""
        self._sees_flushes = True
        scheduler = self._scheduler
        reset = scheduler.tree_cache.reset

        def reset_and_resume() -> None:
            reset()
            self._is_stale, self._may_have_loaded = False, False
            self._steps_at_flush = scheduler.forward_ct
            self._publish()

        scheduler.tree_cache.reset = reset_and_resume
        if self._is_stale:
            # SGLang attaches a backend only when idle, and nothing has arrived since.
            scheduler.flush_cache(empty_cache=False)

    def _begin_update(self) -> None:
        if self._weights is not None:
            self._old_version = get_serving().weight_version
        self._weights = self.name = None
        has_computed = self._scheduler.forward_ct != self._steps_at_flush
        self._is_stale |= has_computed or self._may_have_loaded

    def _name_first_weights(self) -> None:
        if self.origin.is_random:
            self._name_weights(None)
        elif not self._scheduler.is_initializing:
            self._name_updated_weights()
        elif self.origin.unknown:
            self._name_weights(self._fingerprint)
        else:
            self._name_weights(lambda: "as loaded")

    def _name_updated_weights(self) -> None:
        updater = self._scheduler.weight_updater
        if updater._session is not None or "weights" in updater.offload_tags:
            return
        version = get_serving().weight_version
        # Versions are often step numbers, which two training runs have in common.
        is_named = version != self._old_version
        self._name_weights((lambda: self._fingerprint(version)) if is_named else None)

    def _name_weights(self, describe: Callable[[], object] | None) -> None:
        """`describe` tells this rank's weights from any others of the same origin."""
        ranks = ranks_in_step(self._scheduler)
        parts = ranks.gather(describe() if describe and ranks.are_all else None)
        if self.origin.name and all(parts):
            self._set_weights(content_id([self.origin.name, parts]))
        else:
            self._set_weights(ranks.private_name())

    def _fingerprint(self, version: str = "") -> list[str] | None:
        """`None` if some of this rank's weights cannot be read."""
        modules = [each for runner in runners(self._scheduler) for each in runner.model.modules()]
        tensors = [tensor for module in modules for tensor in tensors_of(module)]
        moe = get_exec().moe
        if moe.enable_paged_experts or moe.kt_weight_path or any(t.is_meta for t in tensors):
            return None
        try:
            return [version, fingerprint(each for tensor in tensors for each in memory_of(tensor))]
        except RuntimeError as error:
            logger.warning("kvdock could not read the weights: %s", error)
            return None

    def _set_weights(self, weights: str) -> None:
        is_private = weights.startswith("private:")
        logger.info("kvdock %s pages as %s", "keeps" if is_private else "shares", weights)
        self._weights = weights
        self._publish()

    def _publish(self) -> None:
        self.name = None if self._is_stale else self._weights
        if self.name is not None and self._sees_flushes:
            # A request that waits may prefetch without any step.
            self._may_have_loaded |= any(self._scheduler.request_lists().values())
