"""vLLM's connector interface, handed on to the scheduler's half or a worker's half."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)

from ._messages import Handshake, Step, StepResult
from ._metrics import PrometheusMetrics, Stats
from ._scheduler import Scheduler
from ._settings import Settings
from ._support import check_engine
from ._worker import Worker


class KvdockConnector(KVConnectorBase_V1, SupportsHMA):
    """Loads cached prefixes from a kvdock node, and saves the blocks that the engine computes.

    Every load is asynchronous. After a failed synchronous one vLLM would compute on garbage, and
    that would be saved under valid keys.
    """

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        settings = Settings.of(vllm_config.kv_transfer_config)
        check_engine(vllm_config, kv_cache_config)
        # By default vLLM fails a request whose load fails.
        vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"
        self._half: Scheduler | Worker
        if role == KVConnectorRole.SCHEDULER:
            self._half = self._scheduler = Scheduler(vllm_config, kv_cache_config, settings)
        else:
            self._half = self._worker = Worker(vllm_config, kv_cache_config, settings)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def get_kv_connector_stats(self) -> Stats | None:
        return self._half.tally.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> PrometheusMetrics:
        return PrometheusMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def shutdown(self) -> None:
        self._half.shutdown()

    # The scheduler's half.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler.bind(kv_cache_manager)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Handshake]) -> None:
        self._scheduler.meet_workers(list(metadata.values()))

    def on_new_request(self, request: Any) -> None:
        self._scheduler.track(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.loadable_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduler.plan_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.end_step(connector_output.kv_connector_worker_meta)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, None]:
        # A save holds its own references to its blocks, so the request need not wait.
        self._scheduler.finish(request, block_ids)
        return False, None

    def has_pending_push_work(self) -> bool:
        return self._scheduler.saves.are_pending()

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.saves.will_free_blocks()

    def reset_cache(self) -> bool:
        return self._scheduler.start_private_epoch()

    # A worker's half.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._worker.register(kv_caches)

    def get_handshake_metadata(self) -> Handshake:
        return self._worker.handshake()

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """Blocks are saved whole, once the step has computed every layer."""

    def wait_for_save(self) -> None:
        self._worker.start_saves()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        finished, failed = self._worker.take_loads()
        return KVConnectorTransferResults(finished_recving=finished, failed_recving=failed)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_failed_blocks()

    def build_connector_worker_meta(self) -> StepResult | None:
        return self._worker.take_result()
