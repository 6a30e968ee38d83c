"""A server's counts, for Prometheus and for the `stats` operation. No label holds a user's text."""

import logging
import re
import threading
from collections import Counter as Tally
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    start_http_server,
)

from keyengine._util.repeats import is_worth_logging
from keyengine.errors import ConfigError
from keyengine.key import SCHEMA
from keyengine.stores import Hit
from keyengine.wire.messages import Stats

_OPERATIONS = ("hello", "keys", "lookup", "lookup_batch", "stats", "invalid")
_BUCKETS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)
_REASON = re.compile(r"[a-z_]{1,40}")
_MOST_REASONS = 64

_logger = logging.getLogger("keyengine.wire")


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"keyengine_{name}", meaning, labels, registry=registry)

        self._lookups = counter("lookups", "Lookups answered, hit or miss.")
        hits = counter("hits", "Lookups that hit, by the schema of the longest chain.", "schema")
        tokens = counter("hit_tokens", "Tokens that hit, by schema.", "schema")
        # Every schema has a series from the start, so that "no legacy hits" reads 0, not absent.
        self._by_schema = {n: (hits.labels(n), tokens.labels(n)) for n in range(SCHEMA + 1)}
        self._refusals = counter("refusals", "Calls and queries refused, by reason.", "reason")
        self.dropped_replies = counter("dropped_replies", "Replies to a slow or vanished client.")
        self.waiting = Gauge(
            "keyengine_waiting_calls", "Calls queued for the store or in it.", registry=registry
        )
        seconds = Histogram(
            "keyengine_call_seconds",
            "From reading a call to having its reply, by operation.",
            ["op"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self._seconds = {op: seconds.labels(op) for op in _OPERATIONS}
        self._reasons: Tally[str] = Tally()
        self._lock = threading.Lock()

    @contextmanager
    def served(self, host: str, port: int) -> Iterator[None]:
        try:
            server, _ = start_http_server(port, host, self.registry)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", error)
            raise ConfigError(f"cannot serve metrics on {host}:{port}: {cause}") from None
        with server:
            try:
                yield
            finally:
                server.shutdown()

    def called(self, op: str, seconds: float) -> None:
        self._seconds[op].observe(seconds)

    def looked_up(self, hit: Hit) -> None:
        self._lookups.inc()
        if hit.schema is not None:
            hits, tokens = self._by_schema[hit.schema]
            hits.inc()
            tokens.inc(hit.tokens)

    def refused(self, reason: str, detail: str | None = None) -> None:
        """`detail` is logged, so it must hold nothing that a client or a plugin wrote."""
        with self._lock:
            has_room = reason in self._reasons or len(self._reasons) < _MOST_REASONS
            label = reason if has_room and _REASON.fullmatch(reason) else "other"
            self._reasons[label] += 1
            count = self._reasons[label]
        self._refusals.labels(label).inc()
        if is_worth_logging(count):
            _logger.warning("refusal %d for %s%s", count, label, f": {detail}" if detail else "")

    def stats(self) -> Stats:
        samples = [sample for metric in self.registry.collect() for sample in metric.samples]

        def counts(name: str) -> dict[str, int]:
            found = [each for each in samples if each.name == f"keyengine_{name}" and each.value]
            return {"".join(each.labels.values()): int(each.value) for each in found}

        return Stats(
            calls=counts("call_seconds_count"),
            lookups=counts("lookups_total").get("", 0),
            hits=counts("hits_total"),
            hit_tokens=counts("hit_tokens_total"),
            refusals=counts("refusals_total"),
            dropped_replies=counts("dropped_replies_total").get("", 0),
        )
