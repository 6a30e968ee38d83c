"""Schema 2 in segments between separators. A segment has one key wherever it stands."""

import struct
from bisect import bisect_right
from collections.abc import Sequence
from math import inf
from operator import attrgetter
from typing import NamedTuple, Self

from keyengine._util.rope import Tape
from keyengine.config import Config
from keyengine.key import Keys, Scope
from keyengine.request.extra_key import EncodedKey
from keyengine.request.limits import LEAST_REPEAT_BYTES, SEGMENT_KIB, check_repeated_bytes
from keyengine.request.tokens import TOKEN_BYTES, Packed, find, pack
from keyengine.schema.tail import CHECKPOINT_TOKENS, Resumable, TailRecords
from keyengine.schema.timeline import Timeline, start_of
from keyengine.schema.v2 import Hasher, record, record_parts

_OFFSET = struct.Struct("<q")
_weight_of = attrgetter("weight")


class Segmented:
    def __init__(self, config: Config, hasher: Hasher) -> None:
        self.config = config
        self.hasher = hasher
        self.separator = pack(config.separator)

    def keys(self, scope: Scope, packed: Packed, extras: Sequence[EncodedKey]) -> Keys:
        return self.start(Timeline(extras)).keys(scope, packed)

    def start(self, timeline: Timeline) -> "SegmentedState":
        return SegmentedState(self, timeline)


class _Running(NamedTuple):
    """An extra key that may reach into a later segment, with all of its record but the offset."""

    before: bytes
    after: bytes
    start: int
    end: float  # infinite if it is open
    weight: int

    @classmethod
    def of(cls, extra: EncodedKey) -> Self:
        before, after = record_parts(extra)
        weight = max(len(before) + _OFFSET.size + len(after), LEAST_REPEAT_BYTES)
        return cls(before, after, extra.start, inf if extra.end is None else extra.end, weight)


class _Hashed(NamedTuple):
    """What the next segment needs to know of one that has its key."""

    window_end: int
    running: Sequence[_Running]
    repeated_bytes: int  # of all segments so far


_NONE_HASHED = _Hashed(0, (), 0)


class SegmentedState:
    """The hashing done so far for one request."""

    def __init__(self, schema: Segmented, timeline: Timeline) -> None:
        self._hasher = schema.hasher
        self._separator = schema.separator
        self._width = len(schema.separator) // TOKEN_BYTES
        self._lookahead = schema.config.lookahead
        self._timeline = timeline
        self._seen = 0
        self._openings = [0]  # where the request starts, and where each separator ends
        self._closed: list[tuple[int, int]] = []
        self._hashed = [_NONE_HASHED]
        self._digests: Tape[int] = Tape(bytearray)
        self._spans: Tape[tuple[int, int]] = Tape(list)
        self._resumable = Resumable(schema.config)
        self._tail: TailRecords | None = None

    def rewind(self, position: int) -> None:
        """Forget what depends on the tokens, or the extra keys, from `position` on."""
        if position >= self._seen:
            return
        self._seen = position
        del self._openings[bisect_right(self._openings, position) :]
        del self._closed[bisect_right(self._closed, position - self._width, key=_end_of_span) :]
        del self._hashed[len(self._closed) + 1 :]
        while self._hashed[-1].window_end > position:
            self._hashed.pop()
        self._spans.cut(len(self._hashed) - 1)
        self._digests.cut(len(self._spans) * self._hasher.digest_size)
        self._resumable.rewind(position)
        if self._tail is None or position < self._tail.start:
            self._tail = None
        else:
            self._tail.rewind(position)

    def advance(self, packed: Packed) -> None:
        """Hash what more tokens can no longer change."""
        self._split(packed)
        self._hash_closed(packed)

    def keys(self, scope: Scope, packed: Packed) -> Keys:
        self.advance(packed)
        spans = self._spans.rope()
        start = self._openings[-1]
        last = b""
        end = self._hashed[-1].window_end - self._lookahead if spans else 0
        if start < self._seen and not self._lookahead:
            end = self._seen
            records = self._tail_from(start).up_to(end, self._timeline)
            last = self._resumable.digest(self._hasher.root, packed, start, end, records)
            spans = spans.followed_by([(start, end)])
        return Keys(scope, self._hasher.digest_size, self._digests.readable(), last, spans, end)

    def _split(self, packed: Packed) -> None:
        count = len(packed) // TOKEN_BYTES
        start = self._openings[-1]
        search_from = max(start, self._seen - self._width + 1)
        while (at := find(packed, self._separator, search_from, count)) is not None:
            if at > start:
                self._closed.append((start, at))
            start = search_from = at + self._width
            self._openings.append(start)
        self._seen = count

    def _hash_closed(self, packed: Packed) -> None:
        done = len(self._spans)
        ready = bisect_right(self._closed, self._seen - self._lookahead, done, key=_end_of_span)
        if ready == done:
            return
        spans = self._closed[done:ready]
        before = self._hashed[-1]
        waiting = self._timeline.between(before.window_end, self._seen)
        waiting.sort(key=start_of, reverse=True)
        hashed = []
        digests = []
        for number, (start, end) in enumerate(spans, done + 1):
            window_end = end + self._lookahead
            running, records, repeated_bytes = _carry(before, start, number)
            while waiting and waiting[-1].start < window_end:
                extra = waiting.pop()
                if extra.end is None or extra.end > start:
                    records.append(record(extra, start))
                if extra.end is None or extra.end > end:
                    running.append(_Running.of(extra))
            records.sort()
            digests.append(self._digest(packed, start, end, b"".join(records)))
            before = _Hashed(window_end, running, repeated_bytes)
            hashed.append(before)
        self._hashed += hashed
        self._spans.append(spans)
        self._digests.append(b"".join(digests))

    def _digest(self, packed: Packed, start: int, end: int, records: bytes) -> bytes:
        hasher = self._hasher
        size = end + self._lookahead - start
        if end - start >= CHECKPOINT_TOKENS:  # a cut may open it again
            return self._resumable.digest(hasher.root, packed, start, start + size, records)
        return hasher.chain(hasher.root, packed, start, size, size, 1, ((0, records),))

    def _tail_from(self, start: int) -> TailRecords:
        if self._tail is None or self._tail.start != start:
            before = self._hashed[-1]
            _, carried, _ = _carry(before, start, len(self._hashed))
            self._tail = TailRecords(start, before.window_end, carried)
        return self._tail


def _carry(earlier: _Hashed, start: int, number: int) -> tuple[list[_Running], list[bytes], int]:
    """The extra keys that reach on into segment `number`, their records, and the new total.

    A digest has the tokens before the records, so no two segments can share that work.
    """
    if not earlier.running:
        return [], [], earlier.repeated_bytes
    running = [each for each in earlier.running if each.end > start]
    repeated_bytes = earlier.repeated_bytes + sum(map(_weight_of, running))
    check_repeated_bytes(repeated_bytes, number, SEGMENT_KIB, "tags, media and other identity")
    offset = _OFFSET.pack
    # An open span that began earlier is the same thing wherever it began.
    records = [
        before + offset(0 if end is inf and first < start else first - start) + after
        for before, after, first, end, _ in running
    ]
    return running, records, repeated_bytes


def _end_of_span(span: tuple[int, int]) -> int:
    _, end = span
    return end
