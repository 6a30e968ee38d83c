"""The `keyengine_*` series on vLLM's /metrics.

The scheduler and the API server are different processes. `Tally` says what is new since the last
step, vLLM carries that over as a plain table, and `Series` adds it up.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import prometheus_client as prometheus
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from keyengine.adapters.common.checks import Verdict
from keyengine.adapters.vllm.adapter import VLLMAdapter
from keyengine.engine import KeyEngine

# The table's fields. Each holds a list, so that two tables add up by joining their lists.
_HITS = "hit_tokens"  # [schema, tokens]
_BYPASSES = "bypasses"  # [reason, requests]
_LOOKUPS = "lookup_seconds"
_LOG_DROPS = "log_drops"  # requests
_NAMES = "names"  # [phase, namespace, 1 if in use]
_CHECKS = "checks"  # [schema, result, distance or None]
_STOPS = "stops"  # [schema, namespace]

_LOOKUP_BUCKETS = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0]
_DISTANCE_BUCKETS = [
    1e-5,
    1e-4,
    0.001,
    0.003,
    0.01,
    0.02,
    0.03,
    0.05,
    0.1,
    0.15,
    0.2,
    0.3,
    0.5,
    1.0,
]
_FARTHEST = 10.0  # KV that is not finite would leave the histogram's sum so for good
_registered: list[Any] = []


@dataclass
class Stats(KVConnectorStats):
    def reset(self) -> None:
        self.data: dict[str, Any] = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> Self:
        joined = dict(self.data)  # vLLM hands the same table to each of its loggers
        for field, rows in other.data.items():
            joined[field] = [*joined.get(field, ()), *rows]
        self.data = joined
        return self

    def reduce(self) -> dict[str, int | float]:
        """For vLLM's periodic log line."""
        totals: Counter[str] = Counter()
        for schema, tokens in self.data.get(_HITS, ()):
            totals[f"keyengine hit tokens, schema {schema}"] += tokens
        for reason, requests in self.data.get(_BYPASSES, ()):
            totals[f"keyengine bypasses, {reason}"] += requests
        for schema, result, _ in self.data.get(_CHECKS, ()):
            totals[f"keyengine checks {result}, schema {schema}"] += 1
        summary: dict[str, int | float] = dict(totals)
        if seconds := self.data.get(_LOOKUPS):
            summary["keyengine lookups"] = len(seconds)
            summary["keyengine mean lookup (ms)"] = round(1000 * sum(seconds) / len(seconds), 2)
        return summary


class Tally:
    """On the scheduler's side."""

    def __init__(self, adapter: VLLMAdapter) -> None:
        self._shared = adapter.shared
        self._rows: dict[str, list[Any]] = {}
        self._reported_bypasses: dict[str, int] = {}
        self._reported_total = 0
        self._reported_drops = 0
        self._reported_engine: KeyEngine | None = None

    def count_hit(self, schema: int, tokens: int) -> None:
        self._add(_HITS, [schema, tokens])

    def count_lookup(self, seconds: float) -> None:
        self._add(_LOOKUPS, seconds)

    def count_check(self, schema: int, result: str, distance: float | None) -> None:
        self._add(_CHECKS, [schema, result, distance and min(distance, _FARTHEST)])

    def note_stop(self, schema: int, namespace: str) -> None:
        self._add(_STOPS, [schema, namespace])

    def take(self) -> Stats | None:
        """It runs in every step, and most have nothing new."""
        if self._shared.bypasses.total != self._reported_total:
            self._add_new_bypasses()
        self._add_new_drops()
        self._add_new_name()
        if not self._rows:
            return None
        stats = Stats(self._rows)
        self._rows = {}
        return stats

    def _add_new_bypasses(self) -> None:
        counts = self._shared.bypasses.counts
        for reason, count in counts.items():
            if added := count - self._reported_bypasses.get(reason, 0):
                self._add(_BYPASSES, [reason, added])
        self._reported_bypasses = counts
        self._reported_total = sum(counts.values())

    def _add_new_drops(self) -> None:
        log = self._shared.log
        if log is not None and (added := log.dropped - self._reported_drops):
            self._add(_LOG_DROPS, added)
            self._reported_drops += added

    def _add_new_name(self) -> None:
        engine = self._shared.weights.last_engine
        before = self._reported_engine
        if engine is before:
            return
        if before is not None:
            self._add(_NAMES, [before.config.phase, before.namespace_id, 0])
        self._add(_NAMES, [engine.config.phase, engine.namespace_id, 1])
        self._reported_engine = engine

    def _add(self, field: str, row: Any) -> None:
        self._rows.setdefault(field, []).append(row)


class Series(KVConnectorPromMetrics):
    """In the API server."""

    def __init__(
        self,
        vllm_config: Any,
        metric_types: Any,
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        self._engine_labels = per_engine_labelvalues
        _unregister_earlier_series()
        self._hits = self._counter_cls(
            name="keyengine_hit_tokens",
            documentation="Prompt tokens whose KV was loaded, by the schema of their keys.",
            labelnames=[*labelnames, "schema"],
        )
        self._bypasses = self._counter_cls(
            name="keyengine_bypasses",
            documentation="Requests that were kept from the cache, by the first reason.",
            labelnames=[*labelnames, "reason"],
        )
        self._lookups = self._histogram_cls(
            name="keyengine_lookup_seconds",
            documentation="Time from a request's first lookup to its last answer.",
            labelnames=labelnames,
            buckets=_LOOKUP_BUCKETS,
        )
        self._drops = self._counter_cls(
            name="keyengine_request_log_dropped",
            documentation="Requests that the request log has lost.",
            labelnames=labelnames,
        )
        self._names = self._gauge_cls(
            name="keyengine_info",
            documentation="1 for the phase and the namespace in use.",
            labelnames=[*labelnames, "phase", "namespace"],
            multiprocess_mode="mostrecent",
        )
        _registered.extend([self._hits, self._bypasses, self._lookups, self._drops, self._names])
        self._add_check_series(labelnames)
        for labels in per_engine_labelvalues.values():
            # A rate over a series that is absent would not read as zero.
            for schema in ("1", "2"):
                self._hits.labels(*labels, schema)
                for result in Verdict:
                    self._checks.labels(*labels, schema, result.value)

    def _add_check_series(self, labelnames: list[str]) -> None:
        self._checks = self._counter_cls(
            name="keyengine_checks",
            documentation="Hits that were sampled for a check, by schema and result.",
            labelnames=[*labelnames, "schema", "result"],
        )
        self._distances = self._histogram_cls(
            name="keyengine_check_distance",
            documentation="How far a stored token's KV lay from the recomputed one's.",
            labelnames=[*labelnames, "schema"],
            buckets=_DISTANCE_BUCKETS,
        )
        self._stops = self._gauge_cls(
            name="keyengine_check_stopped",
            documentation="1 for entries that are out of use, since their checks kept failing.",
            labelnames=[*labelnames, "schema", "namespace"],
            multiprocess_mode="mostrecent",
        )
        _registered.extend([self._checks, self._distances, self._stops])

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        labels = self._engine_labels[engine_idx]
        for schema, tokens in transfer_stats_data.get(_HITS, ()):
            self._hits.labels(*labels, str(schema)).inc(tokens)
        for reason, requests in transfer_stats_data.get(_BYPASSES, ()):
            self._bypasses.labels(*labels, reason).inc(requests)
        for seconds in transfer_stats_data.get(_LOOKUPS, ()):
            self._lookups.labels(*labels).observe(seconds)
        for requests in transfer_stats_data.get(_LOG_DROPS, ()):
            self._drops.labels(*labels).inc(requests)
        for phase, namespace, is_in_use in transfer_stats_data.get(_NAMES, ()):
            self._names.labels(*labels, phase, namespace).set(is_in_use)
        for schema, result, distance in transfer_stats_data.get(_CHECKS, ()):
            self._checks.labels(*labels, str(schema), result).inc()
            if distance is not None:
                self._distances.labels(*labels, str(schema)).observe(distance)
        for schema, namespace in transfer_stats_data.get(_STOPS, ()):
            self._stops.labels(*labels, str(schema), namespace).set(1)


def _unregister_earlier_series() -> None:
    """Before it makes its series anew, vLLM drops only those that have "vllm" in their names."""
    while _registered:
        with suppress(KeyError):
            prometheus.REGISTRY.unregister(_registered.pop())
