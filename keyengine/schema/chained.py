"""Schema 2 in chunks of one size, each key built on the one before."""

from collections.abc import Sequence
from typing import TypeAlias

from keyengine._util.rope import Tape
from keyengine.config import Config
from keyengine.key import Keys, Scope
from keyengine.request.extra_key import EncodedKey
from keyengine.request.tokens import TOKEN_BYTES, Packed
from keyengine.schema.tail import Resumable, TailRecords
from keyengine.schema.timeline import Timeline
from keyengine.schema.v2 import Hasher, record

# For each chunk at which extra keys bind: their records in order, each with its first token.
_Bound: TypeAlias = dict[int, list[tuple[bytes, int]]]


class Chained:
    def __init__(self, config: Config, hasher: Hasher) -> None:
        self.config = config
        self.hasher = hasher
        self._size = config.chunk_size
        self._lookahead = config.lookahead
        # The tokens after a short tail do not exist, so lookahead always withholds its key.
        self.keys_tail = config.partial_chunks and not config.lookahead

    def keys(self, scope: Scope, packed: Packed, extras: Sequence[EncodedKey]) -> Keys:
        hasher = self.hasher
        size = self._size
        digests = hasher.chunks(packed, size, self._lookahead, extras)
        end = len(digests) // hasher.digest_size * size
        if self.keys_tail:
            bound = self.bind([extra for extra in extras if extra.start >= end])
            return self.finish(scope, packed, bound, digests)
        return Keys(scope, hasher.digest_size, digests, b"", size, end)

    def start(self, timeline: Timeline) -> "ChainedState":
        return ChainedState(self, timeline)

    def full_chunks(self, token_count: int) -> int:
        """How many chunks, with their lookahead, end within `token_count` tokens."""
        return max(token_count - self._lookahead, 0) // self._size

    def bind(self, extras: Sequence[EncodedKey]) -> _Bound:
        bound: _Bound = {}
        for extra in extras:
            chunk = self.full_chunks(extra.start)
            bound.setdefault(chunk, []).append((record(extra, chunk * self._size), extra.start))
        for records in bound.values():
            records.sort()
        return bound

    def hash_from(self, first: int, parent: bytes, packed: Packed, bound: _Bound) -> bytes:
        """The digests of the full chunks from number `first` on."""
        size = self._size
        chunks = range(first, self.full_chunks(len(packed) // TOKEN_BYTES))
        if not chunks:
            return b""
        extras = tuple(
            (chunk - first, b"".join([encoded for encoded, _ in bound[chunk]]))
            for chunk in sorted(bound)
            if chunk in chunks
        )
        window = size + self._lookahead
        return self.hasher.chain(parent, packed, first * size, size, window, len(chunks), extras)

    def finish(self, scope: Scope, packed: Packed, bound: _Bound, settled: Packed) -> Keys:
        """The keys of the full chunks in `settled`, and of the tail if it gets one."""
        hasher = self.hasher
        last = b""
        chunk = len(settled) // hasher.digest_size
        end = chunk * self._size
        if self.keys_tail and (rest := len(packed) // TOKEN_BYTES - end):
            touching = [encoded for encoded, start in bound.get(chunk, ()) if start < end + rest]
            extras = ((0, b"".join(touching)),)
            last = hasher.chain(self.parent(settled), packed, end, rest, rest, 1, extras)
            end += rest
        return Keys(scope, hasher.digest_size, settled, last, self._size, end)

    def parent(self, settled: Packed) -> bytes:
        return bytes(settled[-self.hasher.digest_size :]) or self.hasher.root


class ChainedState:
    """The hashing done so far for one request."""

    __slots__ = ("_digests", "_done", "_parent", "_resumable", "_schema", "_tail", "_timeline")

    def __init__(self, schema: Chained, timeline: Timeline) -> None:
        self._schema = schema
        self._timeline = timeline
        self._digests: Tape[int] = Tape(bytearray)
        self._done = 0  # chunks
        self._parent = schema.hasher.root
        self._resumable = Resumable(schema.config) if schema.keys_tail else None
        self._tail: TailRecords | None = None

    def rewind(self, position: int) -> None:
        """Forget what depends on the tokens, or the extra keys, from `position` on."""
        hasher = self._schema.hasher
        kept = self._schema.full_chunks(position)
        if kept < self._done:
            self._digests.cut(kept * hasher.digest_size)
            self._done = kept
            self._parent = self._schema.parent(self._digests.readable())
        if self._resumable is not None:
            self._resumable.rewind(position)
        if self._tail is None or position < self._tail.start:
            self._tail = None
        else:
            self._tail.rewind(position)

    def advance(self, packed: Packed) -> None:
        """Hash what more tokens can no longer change."""
        config = self._schema.config
        ready = len(packed) // TOKEN_BYTES - config.lookahead
        if ready >= (self._done + 1) * config.chunk_size:
            self._hash_chunks(packed, ready // config.chunk_size)

    def keys(self, scope: Scope, packed: Packed) -> Keys:
        self.advance(packed)
        schema = self._schema
        size = schema.config.chunk_size
        count = len(packed) // TOKEN_BYTES
        end = self._done * size
        last = b""
        if self._resumable is not None and end < count:
            if self._tail is None or self._tail.start != end:
                self._tail = TailRecords(end, end)
            records = self._tail.up_to(count, self._timeline)
            last = self._resumable.digest(self._parent, packed, end, count, records)
            end = count
        return Keys(scope, schema.hasher.digest_size, self._digests.readable(), last, size, end)

    def _hash_chunks(self, packed: Packed, total: int) -> None:
        schema = self._schema
        size = schema.config.chunk_size
        lookahead = schema.config.lookahead
        reach = total * size + lookahead
        if self._done:
            extras = self._timeline.between(self._done * size + lookahead, reach)
            digests = schema.hash_from(self._done, self._parent, packed, schema.bind(extras))
        else:
            digests = schema.hasher.chunks(packed, size, lookahead, self._timeline.up_to(reach))
        self._digests.append(digests)
        self._done = total
        self._parent = digests[-schema.hasher.digest_size :]
