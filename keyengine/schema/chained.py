"""Schema 2 in chunks of one size, each key built on the one before."""

from collections.abc import Sequence
from typing import TypeAlias

from keyengine.config import Config
from keyengine.key import Keys, Scope
from keyengine.request.extra_key import EncodedKey
from keyengine.request.tokens import TOKEN_BYTES
from keyengine.schema.v2 import Hasher, Packed, record

# For each chunk at which extra keys bind: their records in order, each with its first token.
_Bound: TypeAlias = dict[int, list[tuple[bytes, int]]]


class Chained:
    def __init__(self, config: Config, hasher: Hasher) -> None:
        self.hasher = hasher
        self._size = config.chunk_size
        self._lookahead = config.lookahead
        # The tokens after a short tail do not exist, so lookahead always withholds its key.
        self._keys_tail = config.partial_chunks and not config.lookahead

    def keys(self, scope: Scope, packed: Packed, extras: Sequence[EncodedKey]) -> Keys:
        bound = self.bind(extras) if extras else {}
        return self.finish(scope, packed, bound, self.hash_from(0, self.hasher.root, packed, bound))

    def start(self) -> "ChainedState":
        return ChainedState(self)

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
        extras: tuple[tuple[int, bytes], ...] = ()
        if bound:
            # Walking the shorter of the two keeps one decode step independent of the media count.
            candidates = chunks if len(chunks) < len(bound) else sorted(bound)
            extras = tuple(
                (chunk - first, b"".join([encoded for encoded, _ in bound[chunk]]))
                for chunk in candidates
                if chunk in bound and chunk in chunks
            )
        window = size + self._lookahead
        return self.hasher.chain(parent, packed, first * size, size, window, len(chunks), extras)

    def finish(self, scope: Scope, packed: Packed, bound: _Bound, settled: Packed) -> Keys:
        """The keys of the full chunks in `settled`, and of the tail if it gets one."""
        hasher = self.hasher
        last = b""
        chunk = len(settled) // hasher.digest_size
        end = chunk * self._size
        if self._keys_tail and (rest := len(packed) // TOKEN_BYTES - end):
            touching = [encoded for encoded, start in bound.get(chunk, ()) if start < end + rest]
            extras = ((0, b"".join(touching)),)
            last = hasher.chain(self.parent(settled), packed, end, rest, rest, 1, extras)
            end += rest
        return Keys(scope, hasher.digest_size, settled, last, self._size, end)

    def parent(self, settled: Packed) -> bytes:
        return bytes(settled[-self.hasher.digest_size :]) or self.hasher.root


class ChainedState:
    def __init__(self, schema: Chained) -> None:
        self._schema = schema
        self._digest_size = schema.hasher.digest_size
        self._bound: _Bound = {}
        self._settled = bytearray()

    def rewind(self, token_count: int, extras: Sequence[EncodedKey]) -> None:
        old = self._bound
        new = self._schema.bind(extras)
        changed = [chunk for chunk in old.keys() | new.keys() if old.get(chunk) != new.get(chunk)]
        kept = min([self._schema.full_chunks(token_count), *changed]) * self._digest_size
        self._bound = new
        if kept < len(self._settled):
            # A new buffer, since keys that were handed out still read the old one.
            self._settled = self._settled[:kept]

    def advance(self, packed: Packed) -> None:
        schema = self._schema
        done = len(self._settled) // self._digest_size
        if schema.full_chunks(len(packed) // TOKEN_BYTES) > done:
            parent = schema.parent(self._settled)
            self._settled += schema.hash_from(done, parent, packed, self._bound)

    def keys(self, scope: Scope, packed: Packed) -> Keys:
        return self._schema.finish(scope, packed, self._bound, self._settled)
