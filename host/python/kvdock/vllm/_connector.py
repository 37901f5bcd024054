"""vLLM's connector interface, handed on to the scheduler's half or a worker's half."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ._insides import release
from ._insides.engine import Engine
from ._insides.interface import KVConnectorBase_V1, KVConnectorRole, SupportsHMA, register
from ._messages import Step, StepResult, Timing
from ._metrics import PrometheusMetrics, Stats, Tally
from ._scheduler import Scheduler
from ._settings import Settings, logger
from ._support import Reason, UnsupportedError
from ._worker import Worker


class KvdockConnector(KVConnectorBase_V1, SupportsHMA):
    """Loads cached prefixes from a kvdock node, and saves the blocks that the engine computes.

    Every load is asynchronous, since after a failed synchronous one vLLM computes on garbage. If
    the engine cannot be cached for, there is no scheduler's half, and workers get no jobs.
    """

    _SCHEDULER, _WORKER = Scheduler, Worker
    _read_settings = staticmethod(Settings.of)

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        given = vllm_config.kv_transfer_config.kv_connector_extra_config
        self._settings = self._read_settings(given or {})
        super().__init__(vllm_config, role, kv_cache_config)
        self._tally = Tally()
        self._scheduler: Scheduler | None = None
        self._worker: Worker | None = None
        self._engine: Engine | None = None
        self._refusal: Reason | None = None
        # What the metric last said.
        self._told: tuple[Reason | None] | None = None
        self._has_stepped = False
        if role == KVConnectorRole.SCHEDULER:
            with self._or_off():
                release.check()
                self._engine = Engine()
                self._engine.recompute_failed_loads()
        else:
            self._worker = self._WORKER(vllm_config, kv_cache_config, self._settings, self._tally)

    @contextlib.contextmanager
    def _or_off(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            refusal = UnsupportedError.of(error)
            if self._settings.require_cache:
                raise ValueError(f"kvdock is required, but {refusal}") from error
            self._refusal = refusal.reason
            logger.warning("kvdock is off: %s", refusal, exc_info=refusal.reason == "error")

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    def get_kv_connector_stats(self) -> Stats | None:
        reason = self._scheduler.why_off() if self._scheduler else self._refusal
        if not self._worker and self._told != (reason,):
            self._told = (reason,)
            self._tally.set_off(reason)
        return self._tally.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any, **keywords: Any) -> PrometheusMetrics:
        return PrometheusMetrics(*arguments, **keywords)

    def shutdown(self) -> None:
        if half := self._scheduler or self._worker:
            half.shutdown()

    # The scheduler's half.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        if self._engine and not self._refusal:
            with self._or_off():
                self._scheduler = self._SCHEDULER(
                    self._vllm_config,
                    self._kv_cache_config,
                    kv_cache_manager,
                    self._engine,
                    self._settings,
                    self._tally,
                )

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Any) -> None:
        """What arrives here is another connector's."""

    def on_new_request(self, request: Any) -> None:
        if self._scheduler:
            self._scheduler.add(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        scheduler = self._scheduler
        tokens = scheduler.loadable_tokens(request, num_computed_tokens) if scheduler else 0
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._scheduler:
            self._scheduler.admit(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        self._has_stepped = True
        if self._scheduler:
            return self._scheduler.plan_step(scheduler_output)
        return Step(Timing(0, 0), [], [])

    def update_connector_output(self, connector_output: Any) -> None:
        if self._scheduler:
            self._scheduler.end_step(connector_output)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, Any]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, Any]:
        # A save holds its own references to its blocks, so the request need not wait.
        return False, self._scheduler.finish(request, block_ids) if self._scheduler else None

    def has_pending_push_work(self) -> bool:
        # A cache that is off asks for one step, which carries the reason to the metric.
        return self._scheduler.has_pending_work() if self._scheduler else not self._has_stepped

    def has_pending_block_frees(self) -> bool:
        return bool(self._scheduler and self._scheduler.will_free_blocks())

    def reset_cache(self) -> bool:
        """Blocks are named by their weights, so none goes stale."""
        return True

    # A worker's half.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._own_worker.register(kv_caches)

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._own_worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **_: Any) -> None:
        self._own_worker.start_jobs()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its load has ended."""

    def save_kv_layer(self, *_: Any, **__: Any) -> None:
        """Blocks are saved whole."""

    def wait_for_save(self) -> None:
        """A step's blocks are saved in a later step, once vLLM has accepted its output."""

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = super().get_transfer_results(finished_req_ids)
        results.finished_recving, results.failed_recving = self._own_worker.take_loads()
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._own_worker.take_failed_blocks()

    def build_connector_worker_meta(self) -> StepResult | None:
        return self._own_worker.take_result()

    @property
    def _own_worker(self) -> Worker:
        assert self._worker, "vLLM called a worker's method on the scheduler's connector"
        return self._worker


register(KvdockConnector)
