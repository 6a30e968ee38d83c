"""Finds the logged request that another came nearest to hitting."""

from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from keyengine.engine import KeyEngine
from keyengine.errors import LogError, RequestError
from keyengine.explain.explanation import Explanation
from keyengine.explain.keys_only import common_ids, shared_chunks
from keyengine.explain.records import RecordExplainer, is_whole, settings_of
from keyengine.key import CacheEngineKey
from keyengine.logs import LogEntry
from keyengine.logs.footprint import Footprint, Settings
from keyengine.request import Request
from keyengine.request.tokens import TOKEN_BYTES

NOTHING_TO_COMPARE = "there is no logged request with keys to compare with, so all would miss"


class _Nearness(NamedTuple):
    shared_keys: int
    has_stored: bool  # where the request could find them
    common_tokens: int


def explain_against(
    engine: KeyEngine, request: Request, log: Iterable[LogEntry]
) -> tuple[LogEntry, Explanation]:
    """Compare `request` with the nearest logged one: by shared keys, then by shared tokens."""
    explainer = RecordExplainer(engine)
    own = LogEntry(0, known=request)
    nearest = find_nearest(explainer, own, log)
    if nearest is None:
        raise LogError(NOTHING_TO_COMPARE)
    return nearest, explainer.explain(own, nearest)


def find_nearest(
    explainer: RecordExplainer, own: LogEntry, log: Iterable[LogEntry]
) -> LogEntry | None:
    measure = _Measure(explainer, own)
    nearest = None
    best = _Nearness(-1, False, -1)
    for entry in log:
        try:
            nearness = measure.of(entry, least=best.shared_keys)
        except (RequestError, LogError):
            continue  # it stored nothing
        if nearness is not None and nearness > best:
            nearest = entry
            best = nearness
    return nearest


class _Measure:
    def __init__(self, explainer: RecordExplainer, own: LogEntry) -> None:
        self._explainer = explainer
        self._own = own
        self._keys: set[CacheEngineKey] = set()
        self._footprints: dict[Settings | None, Footprint | None] = {}
        with suppress(RequestError, LogError):
            self._keys = set(explainer.engine.keys(own.request))

    def of(self, entry: LogEntry, *, least: int) -> _Nearness | None:
        """None if it shares fewer keys than `least`."""
        explainer = self._explainer
        own = self._own
        if own.known is not None and is_whole(entry):
            shared = len(self._keys.intersection(explainer.engine.keys(entry.request)))
            if shared < least:
                return None
            common = _common_bytes(own.known.packed_tokens, entry.request.packed_tokens)
            common //= TOKEN_BYTES
        else:
            like = settings_of(own) or settings_of(entry)
            theirs = explainer.footprint(entry, like)
            ours = self._own_footprint(like)
            shared = shared_chunks(ours, theirs) if ours else 0
            common = common_ids(ours.tokens, theirs.tokens) if ours else 0
            common *= theirs.settings.chunk_size
        is_apart = explainer.bypass("B", entry) or explainer.node_causes(own, entry)
        return _Nearness(shared, bool(shared) and not is_apart, common)

    def _own_footprint(self, like: Settings | None) -> Footprint | None:
        if like not in self._footprints:
            try:
                self._footprints[like] = self._explainer.footprint(self._own, like)
            except (RequestError, LogError):
                self._footprints[like] = None
        return self._footprints[like]


def _common_bytes(a: bytes, b: bytes) -> int:
    return bisect_left(range(min(len(a), len(b))), True, key=lambda at: a[: at + 1] != b[: at + 1])
