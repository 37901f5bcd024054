"""The connector's figures in vLLM's log and on its /metrics page."""

import itertools
import statistics
import threading
from dataclasses import dataclass
from typing import Any

from ._insides.interface import KVConnectorPromMetrics, KVConnectorStats
from ._support import REASONS, Reason

_COUNTERS = {
    "hit_tokens": "Prompt tokens that were found in kvdock, beyond the engine's own cache.",
    "missed_tokens": "Prompt tokens in full blocks that neither cache could supply.",
    "skipped_loads": "Hits that were computed, because a load would have been slower.",
    "failed_loads": "Loads that ended short, on each rank. The rest was computed.",
    "loaded_bytes": "Bytes that were loaded and verified.",
    "saved_blocks": "Blocks that were stored, on each rank.",
    "unsaved_blocks": "Blocks that the node did not take, on each rank.",
}
HINTS = ("skip_save", "skip_load", "retain", "pin", "release", "prefetch", "handoff")
# Each has its text, and the values of each label. No caller's text becomes a label.
_LABELLED: dict[str, tuple[str, dict[str, tuple[str, ...]]]] = {
    "hints": (
        "Hints of requests, by what became of them.",
        {"hint": (*HINTS, "unknown"), "outcome": ("applied", "ignored", "failed")},
    ),
    "handoffs": (
        "Prompts that were handed from prefill to decode, by what became of them.",
        {"outcome": ("sent", "unsent", "received", "missed", "mismatched")},
    ),
}
_LOAD_SECONDS = "load_seconds"
_OFF = "off"
_BUCKETS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10]


@dataclass
class Stats(KVConnectorStats):
    """`data` has a number for each counter that has moved, and a list of load times.

    A counter with labels has their values after its name, with spaces between.
    Whenever the cache goes off or on, a list gets the reason, or an empty one.
    """

    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> "Stats":
        for name, value in other.data.items():
            self.data[name] = self.data[name] + value if name in self.data else value
        return self

    def reduce(self) -> dict[str, int | float]:
        figures = {f"kvdock {name}": self.data[name] for name in _COUNTERS if name in self.data}
        if times := self.data.get(_LOAD_SECONDS):
            figures["kvdock mean load ms"] = round(1000 * statistics.fmean(times), 1)
        return figures


class Tally:
    """Collects figures from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stats = Stats({})

    def add(self, **counts: int) -> None:
        with self._lock:
            self._stats.aggregate(Stats({name: int(n) for name, n in counts.items() if n}))

    def count(self, name: str, *labels: str) -> None:
        self.add(**{" ".join([name, *labels]): 1})

    def add_load_time(self, seconds: float) -> None:
        with self._lock:
            self._stats.aggregate(Stats({_LOAD_SECONDS: [seconds]}))

    def set_off(self, reason: Reason | None) -> None:
        with self._lock:
            self._stats.aggregate(Stats({_OFF: [reason or ""]}))

    def take(self) -> Stats | None:
        with self._lock:
            stats, self._stats = self._stats, Stats({})
        return stats if stats.data else None


class PrometheusMetrics(KVConnectorPromMetrics):
    def __init__(self, vllm_config: Any, types: Any, labelnames: Any, labelvalues: Any) -> None:
        super().__init__(vllm_config, types, labelnames, labelvalues)
        metrics = {
            name: self._counter_cls(
                name=f"vllm:kvdock_{name}", documentation=text, labelnames=labelnames
            )
            for name, text in _COUNTERS.items()
        }
        metrics[_LOAD_SECONDS] = self._histogram_cls(
            name=f"vllm:kvdock_{_LOAD_SECONDS}",
            documentation="How long a load took, on each rank.",
            buckets=_BUCKETS,
            labelnames=labelnames,
        )
        off = self._gauge_cls(
            name=f"vllm:kvdock_{_OFF}",
            documentation="1 while the cache is off for this reason. The log has the details.",
            multiprocess_mode="mostrecent",
            labelnames=[*labelnames, "reason"],
        )
        self._off = {
            engine: {reason: off.labels(*values, reason) for reason in REASONS}
            for engine, values in labelvalues.items()
        }
        self._by_engine = {
            engine: {name: metric.labels(*values) for name, metric in metrics.items()}
            for engine, values in labelvalues.items()
        }
        for name, (text, labels) in _LABELLED.items():
            counter = self._counter_cls(
                name=f"vllm:kvdock_{name}", documentation=text, labelnames=[*labelnames, *labels]
            )
            for engine, values in labelvalues.items():
                for own in itertools.product(*labels.values()):
                    self._by_engine[engine][" ".join([name, *own])] = counter.labels(*values, *own)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        metrics = self._by_engine[engine_idx]
        for name in transfer_stats_data.keys() - {_LOAD_SECONDS, _OFF}:
            metrics[name].inc(transfer_stats_data[name])
        for seconds in transfer_stats_data.get(_LOAD_SECONDS, []):
            metrics[_LOAD_SECONDS].observe(seconds)
        for latest in transfer_stats_data.get(_OFF, [])[-1:]:
            for reason, gauge in self._off[engine_idx].items():
                gauge.set(reason == latest)
