"""Simulates an unbounded cache for each schema. A hit is never stored again, as in LMCache."""

import struct
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from xxhash import xxh3_128_digest

from keyengine._util.seen import SeenKeys
from keyengine.audit import truth
from keyengine.audit.report import CAUSES, SCHEMAS, Audit, DayOne, Example, SchemaResult
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError, LogError, RequestError, quote
from keyengine.legacy.losses import lost_media
from keyengine.logs import LogEntry
from keyengine.producers.loader import BUILT_IN
from keyengine.producers.runner import ProducerRunner
from keyengine.request import Request

_EXAMPLES_A_CAUSE = 3
_MOST_ERRORS = 20
_CAUSE_NAMES = (None, *CAUSES)
# Key prefixes in the one table, besides a schema's digit.
_STORED_SINCE_SWITCH = b"s"
_CONTESTED = b"c"
_LABEL = b"l"
_STORED = struct.Struct(f"<{truth.FINGERPRINT_BYTES}sQB?")


class _Stored(NamedTuple):
    fingerprint: bytes
    writer: int
    taint: int  # the cause of the wrong hit that it was computed on top of, or 0
    overlaps: bool


def audit(engine: KeyEngine, log: Iterable[LogEntry], *, deployed: int, switch_after: int) -> Audit:
    """Audit `log`, whose first `switch_after` records stand for the time before a switch."""
    if deployed not in SCHEMAS:
        raise ConfigError(f"the deployed schema is {quote(deployed)}; there are 0, 1 and 2")
    if engine.config.separator:
        raise ConfigError("audit replays chained keys only; remove 'separator' from the config")
    result = Audit(deployed, DayOne(switch_after))
    with SeenKeys(most_in_memory=1_000_000) as seen:
        replay = _Replay(engine, result, seen)
        for number, entry in enumerate(log):
            result.requests += 1
            try:
                replay.serve(number, entry)
            except (RequestError, LogError) as error:
                result.refused[error.reason] = result.refused.get(error.reason, 0) + 1
                if len(result.errors) < _MOST_ERRORS:
                    result.errors.append(f"line {entry.line}: {error}")
    return result


def recomputable(path: str) -> dict[str, object]:
    """A [legacy] profile that can always be computed. Which hash it is changes no count."""
    return {"algorithm": "blake3" if path == "mp" else "builtin", "vllm": False}


class _Replay:
    def __init__(self, engine: KeyEngine, result: Audit, seen: SeenKeys) -> None:
        self._engine = engine.derive(legacy=recomputable(engine.config.legacy.path))
        self._plugins = ProducerRunner([p for p in engine.producers if p.name not in BUILT_IN])
        self._result = result
        self._seen = seen

    def serve(self, number: int, entry: LogEntry) -> None:
        engine = self._engine
        request = entry.request
        ids = {2: [b"2" + key.digest[:16] for key in engine.keys(request)]}
        ids |= self._legacy_ids(entry)
        wanted = truth.fingerprints(engine.config, request, self._plugins.extras(request))
        overlap = truth.overlap_start(request)
        found = self._seen.get([each for chain in ids.values() for each in chain])
        name = "" if entry.request_id is None else f"{str(entry.request_id)[:200]}, "
        label = f"{name}line {entry.line}"
        new = {}
        self._result.chunks += len(ids[2])
        served: dict[int, list[_Stored]] = {}
        for schema, chain in ids.items():
            hits = [
                _Stored(*_STORED.unpack(found[i])) for i in takewhile(found.__contains__, chain)
            ]
            served[schema] = hits
            taint = self._count(self._result.schemas[schema], hits, wanted, overlap, label)
            for index in range(len(hits), len(chain)):
                overlaps = self._reaches(overlap, index)
                new[chain[index]] = _STORED.pack(wanted[index], number, taint, overlaps)
        if new:
            new[_LABEL + number.to_bytes(8)] = label.encode()
        old = engine.config.legacy.schema
        is_before = number < self._result.day_one.switch_after
        step = self._before_switch if is_before else self._after_switch
        self._seen.put(new | step(request, ids, served[old], wanted))

    def _legacy_ids(self, entry: LogEntry) -> dict[int, list[bytes]]:
        ids: dict[int, list[bytes]] = {0: [], 1: []}
        if entry.bypassed:
            return ids
        try:
            for schema in ids:
                if schema == 0 or entry.request.mm:  # text has the same keys in both
                    keys = self._engine.legacy_keys(entry.request, schema)
                    digests = [xxh3_128_digest(text.encode()) for text in keys]
                ids[schema] = [b"%d%b" % (schema, digest) for digest in digests]
        except RequestError:
            pass  # LMCache rejects the request, so it neither reads nor writes
        return ids

    def _reaches(self, position: int | None, chunk: int) -> bool:
        return position is not None and position < (chunk + 1) * self._engine.config.chunk_size

    def _count(
        self,
        result: SchemaResult,
        hits: list[_Stored],
        wanted: list[bytes],
        overlap: int | None,
        label: str,
    ) -> int:
        """Count one request's hits. Returns the taint of what it goes on to store."""
        result.hits += len(hits)
        first_cause = None
        for chunk, hit in enumerate(hits):
            cause = _CAUSE_NAMES[hit.taint]
            if hit.fingerprint != wanted[chunk]:
                overlaps = hit.overlaps or self._reaches(overlap, chunk)
                cause = truth.cause_of(
                    hit.fingerprint, wanted[chunk], schema=result.schema, overlaps=overlaps
                )
            if cause is None:
                continue
            result.wrong_hits += 1
            result.causes[cause] = result.causes.get(cause, 0) + 1
            if first_cause is None:
                first_cause = cause
                result.wrong_requests += 1
                if sum(each.cause == cause for each in result.examples) < _EXAMPLES_A_CAUSE:
                    [writer] = self._seen.get([_LABEL + hit.writer.to_bytes(8)]).values()
                    result.examples.append(Example(cause, chunk, label, writer.decode()))
        return _CAUSE_NAMES.index(first_cause)

    def _before_switch(
        self,
        request: Request,
        ids: dict[int, list[bytes]],
        hits: list[_Stored],
        wanted: list[bytes],
    ) -> dict[bytes, bytes]:
        old = ids[self._engine.config.legacy.schema]
        if old and self._engine.lost_by_legacy_key(request):
            self._result.day_one.ruled_out += 1
        chunks = zip(old, hits, wanted, strict=False)
        return {_CONTESTED + each: b"" for each, hit, own in chunks if hit.fingerprint != own}

    def _after_switch(
        self,
        request: Request,
        ids: dict[int, list[bytes]],
        hits: list[_Stored],
        wanted: list[bytes],
    ) -> dict[bytes, bytes]:
        day = self._result.day_one
        schema = self._engine.config.legacy.schema
        own = [_STORED_SINCE_SWITCH + each for each in ids[2]]
        contested = [_CONTESTED + each for each in ids[schema][: len(hits)]]
        marked = self._seen.get(own + contested)
        is_right = [
            not hit.taint and hit.fingerprint == w for hit, w in zip(hits, wanted, strict=False)
        ]
        cold = _leading(each in marked for each in own)
        inherited = min(_leading(hit.writer < day.switch_after for hit in hits), len(own))
        lost = lost_media(request, schema)
        promoted = _leading(
            is_right[chunk]
            and contested[chunk] not in marked
            and not self._reaches(lost and lost[0], chunk)
            for chunk in range(inherited)
        )
        may_read = not day.ruled_out and not self._engine.lost_by_legacy_key(request)
        day.chunks += len(own)
        day.no_switch += sum(is_right[: len(own)])
        day.cold += cold
        day.dual += max(cold, inherited if may_read else 0)
        day.rekey += max(cold, promoted)
        return dict.fromkeys(own[cold:], b"")


def _leading(flags: Iterable[bool]) -> int:
    return sum(1 for _ in takewhile(bool, flags))
