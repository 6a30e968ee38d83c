"""Schema 2 in segments between separators. A segment has one key wherever it stands."""

from collections.abc import Sequence

from keyengine.config import Config
from keyengine.key import Keys, Scope, end_of
from keyengine.request.extra_key import EncodedKey
from keyengine.request.tokens import TOKEN_BYTES, find, pack
from keyengine.schema.v2 import Hasher, Packed, record


class Segmented:
    def __init__(self, config: Config, hasher: Hasher) -> None:
        self.hasher = hasher
        self.separator = pack(config.separator)
        self.lookahead = config.lookahead

    def keys(self, scope: Scope, packed: Packed, extras: Sequence[EncodedKey]) -> Keys:
        state = self.start()
        state.rewind(0, extras)
        state.advance(packed)
        return state.keys(scope, packed)

    def start(self) -> "SegmentedState":
        return SegmentedState(self)


class SegmentedState:
    def __init__(self, schema: Segmented) -> None:
        self._schema = schema
        self._restart(())

    def _restart(self, extras: Sequence[EncodedKey]) -> None:
        self._extras = list(extras)
        self._by_start = sorted(extras, key=lambda extra: extra.start)
        self._begun = 0  # how many of `_by_start` start before the last hashed segment's end
        self._running: list[EncodedKey] = []  # those of them that reach that segment
        self._closed: list[tuple[int, int]] = []
        self._open_start = self._seen = 0
        self._settled = bytearray()

    def rewind(self, token_count: int, extras: Sequence[EncodedKey]) -> None:
        if token_count < self._seen or list(extras) != self._extras:
            self._restart(extras)

    def advance(self, packed: Packed) -> None:
        schema = self._schema
        count = len(packed) // TOKEN_BYTES
        width = len(schema.separator) // TOKEN_BYTES
        search_from = max(self._open_start, self._seen - width + 1)
        while (at := find(packed, schema.separator, search_from, count)) is not None:
            if at > self._open_start:
                self._closed.append((self._open_start, at))
            self._open_start = search_from = at + width
        self._seen = count
        for start, end in self._closed[len(self._settled) // schema.hasher.digest_size :]:
            if end + schema.lookahead > count:
                break
            self._begun, self._running = self._touching(start, end + schema.lookahead)
            self._settled += self._digest(packed, start, end + schema.lookahead, self._running)

    def keys(self, scope: Scope, packed: Packed) -> Keys:
        size = self._schema.hasher.digest_size
        last = b""
        spans = self._closed[: len(self._settled) // size]
        start = self._open_start
        end = self._seen
        if start < end and not self._schema.lookahead:
            last = self._digest(packed, start, end, self._touching(start, end)[1])
            spans.append((start, end))
        return Keys(scope, size, self._settled, last, spans, end_of(spans))

    def _touching(self, start: int, end: int) -> tuple[int, list[EncodedKey]]:
        begun = self._begun
        while begun < len(self._by_start) and self._by_start[begun].start < end:
            begun += 1
        candidates = self._running + self._by_start[self._begun : begun]
        return begun, [extra for extra in candidates if extra.end is None or extra.end > start]

    def _digest(self, packed: Packed, start: int, end: int, touching: list[EncodedKey]) -> bytes:
        hasher = self._schema.hasher
        extras = ((0, b"".join(sorted(record(extra, start) for extra in touching))),)
        return hasher.chain(hasher.root, packed, start, end - start, end - start, 1, extras)
