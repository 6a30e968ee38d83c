"""The right hits after a switch to schema 2, for each way of making it."""

from keyengine._util.seen import SeenKeys
from keyengine.audit.cache import LONGEST_RUN, ChainCache, Run
from keyengine.audit.lane import Served
from keyengine.audit.report import DayOne
from keyengine.audit.truth import Truth
from keyengine.logs.footprint import ID_BYTES

_SINCE_SWITCH = b"s"
_CONTESTED = b"c"
_RUN_BYTES = LONGEST_RUN * ID_BYTES


class Switch:
    def __init__(self, seen: SeenKeys, day: DayOne) -> None:
        self._seen = seen
        self._day = day
        self._since = ChainCache(seen, _SINCE_SWITCH)

    def count(self, truth: Truth, current: Served, old: Served | None, *, is_unsafe: bool) -> None:
        """`old` is None if the request bypassed the legacy schema, whose key `is_unsafe`."""
        is_before = truth.writer.number < self._day.switch_after
        # The store is older than any request that bypassed it, wherever that stands in the log.
        if is_unsafe and (is_before or old is None):
            self._day.ruled_out += 1
        if not is_before:
            self._count_after(truth, current, old)
        elif old is not None and old.first_foreign is not None:
            # No promotion gets past this chunk, so those after it need no mark.
            key = _contested(old, old.first_foreign)
            if self._seen.find(key) is None:
                self._seen.add(key, b"")

    def finish(self) -> None:
        if self._day.ruled_out:
            self._day.dual = self._day.cold

    def _count_after(self, truth: Truth, current: Served, old: Served | None) -> None:
        day = self._day
        count = len(current.ids) // ID_BYTES
        cold = self._cold(truth, current)
        inherited = promoted = 0
        if old is not None:
            day.no_switch += old.causes[:count].count(None)
            inherited = min(self._inherited(old), count)
            promoted = self._promoted(truth, old, inherited) if inherited > cold else 0
        day.chunks += count
        day.cold += cold
        day.dual += cold if truth.footprint.lost else max(cold, inherited)
        day.rekey += max(cold, promoted)

    def _cold(self, truth: Truth, current: Served) -> int:
        """How many of its schema 2 hits some request since the switch has stored or hit."""
        if not current.hits or current.hits[-1].run.writer.number >= self._day.switch_after:
            return len(current.causes)
        ids = current.ids[: len(current.causes) * ID_BYTES]
        hits = self._since.hits(current.scope, ids)
        cold = hits[-1].end if hits else 0
        for at in range(cold * ID_BYTES, len(ids), _RUN_BYTES):
            self._since.store(current.scope, Run(ids[at : at + _RUN_BYTES], truth.writer))
        return cold

    def _inherited(self, old: Served) -> int:
        """How many of its first chunks were stored before the switch."""
        for hit in old.hits:
            if hit.run.writer.number >= self._day.switch_after:
                return hit.start
        return len(old.causes)

    def _promoted(self, truth: Truth, old: Served, inherited: int) -> int:
        lost_at = truth.footprint.lost_media_at
        limit = inherited if lost_at is None else min(inherited, truth.chunk_of(lost_at))
        for chunk in range(limit):
            if old.causes[chunk] or self._seen.find(_contested(old, chunk)) is not None:
                return chunk
        return limit


def _contested(old: Served, chunk: int) -> bytes:
    return _CONTESTED + old.scope + old.ids[chunk * ID_BYTES : (chunk + 1) * ID_BYTES]
