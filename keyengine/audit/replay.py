"""Replays a log into an unbounded cache for each schema."""

from collections.abc import Iterable

from keyengine._util.seen import SeenKeys
from keyengine.audit.cache import ChainCache, Writer
from keyengine.audit.day_one import Switch
from keyengine.audit.intake import Intake
from keyengine.audit.lane import Lane, Served
from keyengine.audit.report import SCHEMAS, Audit, DayOne
from keyengine.audit.truth import Truth
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError, quote
from keyengine.key import SCHEMA
from keyengine.logs import LogEntry
from keyengine.logs.footprint import ID_BYTES, Footprint

_LONGEST_ID = 200
_MOST_REASONS = 50


def audit(
    engine: KeyEngine,
    log: Iterable[LogEntry],
    *,
    deployed: int,
    switch_after: int,
    any_namespace: bool = False,
) -> Audit:
    """Audit `log`, whose first `switch_after` records stand for the time before a switch.

    A record of another namespace than the engine's is refused. With `any_namespace`, the log's
    first stands in for the engine's.
    """
    if deployed not in SCHEMAS:
        raise ConfigError(f"the deployed schema is {quote(deployed)}; there are 0, 1 and 2")
    result = Audit(deployed, DayOne(switch_after))
    intake = Intake(engine, result, any_namespace=any_namespace)
    with SeenKeys() as seen:
        replay = _Replay(result, seen, engine.config.legacy.schema)
        for entry in log:
            number = result.requests
            if (footprint := intake.footprint(entry)) is not None:
                replay.serve(number, entry, footprint)
        replay.finish(result.requests)
    if result.bypassed:
        result.warnings.append(
            f"{_listed(result.bypassed)} bypassed the legacy cache, since its keys do not carry "
            "them. Stock nodes stored such requests under the keys of plain ones, so if the store "
            "is older than the upgrade, neither legacy.clean_for nor --trust-log is true of it"
        )
    if replay.stored_unsafely and (engine.clean_for_matches or not result.day_one.ruled_out):
        result.warnings.append(
            f"{_listed(replay.stored_unsafely)} used legacy keys that do not carry them, so "
            "legacy.clean_for is untrue of this store, and phase 'dual' could serve their KV to "
            "others"
        )
    if intake.earlier:
        result.warnings.append(
            f"{intake.earlier:,} earlier record(s) of these nodes are in files that were not given"
        )
    return result


def _listed(counts: dict[str, int]) -> str:
    reasons = ", ".join(f"{reason} {count:,}" for reason, count in sorted(counts.items()))
    return f"{sum(counts.values()):,} request(s) ({reasons})"


class _Replay:
    """A lane is forked at the first request that it would treat differently.

    That is the first with media for schema 0, and the first that bypassed for stock nodes.
    """

    def __init__(self, result: Audit, seen: SeenKeys, legacy_schema: int) -> None:
        self._result = result
        self._legacy_schema = legacy_schema
        self._stock_schema = legacy_schema if result.deployed == SCHEMA else result.deployed
        self._current = Lane(ChainCache(seen, b"2"), SCHEMA)
        self._legacy = {1: Lane(ChainCache(seen, b"1"), 1)}
        self._stock: Lane | None = None
        self._switch = Switch(seen, result.day_one)
        self.stored_unsafely: dict[str, int] = {}

    def serve(self, number: int, entry: LogEntry, footprint: Footprint) -> None:
        name = "" if entry.request_id is None else f"{str(entry.request_id)[:_LONGEST_ID]}, "
        label = (name + entry.where).encode(errors="backslashreplace")
        truth = Truth(footprint, Writer(number, label))
        current = self._current.serve(truth)
        old = None
        if entry.bypassed:
            self._fork_stock(number)
            lost = footprint.lost or _hidden_identity(entry)
        else:
            old = self._serve_legacy(number, truth)
            lost = footprint.lost
        if self._stock is not None:
            self._stock.serve(truth)
        is_unsafe = bool(lost and footprint.legacy_chunks)
        if is_unsafe:
            _tally(self._result.bypassed if entry.bypassed else self.stored_unsafely, str(lost))
        self._switch.count(truth, current, old, is_unsafe=is_unsafe)
        self._result.chunks += len(current.ids) // ID_BYTES

    def _serve_legacy(self, number: int, truth: Truth) -> Served:
        """Returns what the configured legacy schema served."""
        if truth.footprint.substituted:
            self._fork_16_bit(number)
        served = self._legacy[1].serve(truth)
        if 0 not in self._legacy:
            return served
        with_16_bits = self._legacy[0].serve(truth)
        return served if self._legacy_schema else with_16_bits

    def _fork_16_bit(self, number: int) -> None:
        if 0 not in self._legacy:
            self._legacy[0] = self._legacy[1].fork(b"0", number, 0)

    def _fork_stock(self, number: int) -> None:
        if self._stock is None:
            origin = self._legacy.get(self._stock_schema, self._legacy[1])
            self._stock = origin.fork(b"k", number, self._stock_schema)

    def finish(self, count: int) -> None:
        self._fork_16_bit(count)
        self._switch.finish()
        lanes = (self._legacy[0], self._legacy[1], self._current)
        self._result.schemas = [lane.result for lane in lanes]
        self._result.as_stock = None if self._stock is None else self._stock.result


def _hidden_identity(entry: LogEntry) -> str | None:
    """A pooler that needs the whole prompt takes no hit, but its KV is a plain request's."""
    reason = entry.outcome.bypass_reason if entry.outcome else None
    return None if reason == "whole_prompt" else reason


def _tally(counts: dict[str, int], reason: str) -> None:
    if reason not in counts and len(counts) >= _MOST_REASONS:
        reason = "other"
    counts[reason] = counts.get(reason, 0) + 1
