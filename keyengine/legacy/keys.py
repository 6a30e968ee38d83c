"""Schemas 0 and 1: the keys that stock LMCache computes. They differ only in substitution."""

from collections.abc import Iterator, Sequence
from typing import overload

from msgspec.structs import replace

from keyengine.config import Config
from keyengine.errors import IdentityError
from keyengine.key import end_of
from keyengine.legacy.lmcache_hash import ChunkHash, chunk_hasher
from keyengine.legacy.lmcache_names import LMCacheScope
from keyengine.request import Request
from keyengine.request.limits import check_position
from keyengine.request.tokens import TOKEN_BYTES, find, pack

_LONGEST_MP_SALT = 128


class LegacyKeys(Sequence[str]):
    """LMCache's key strings for a request, with the hashes and substituted tokens behind them."""

    def __init__(
        self,
        schema: int,
        scope: LMCacheScope,
        hashes: list[ChunkHash],
        spans: list[tuple[int, int]],
        packed_tokens: bytes,
    ) -> None:
        self.schema = schema
        self.scope = scope
        self.hashes = hashes
        self.spans = spans
        self.packed_tokens = packed_tokens

    def texts(self) -> list[str]:
        return list(map(self.scope.spell, self.hashes))

    def for_shard(
        self, worker_id: int | None = None, layer: int | None = None, group: int | None = None
    ) -> "LegacyKeys":
        """The same chunks on another rank, layer or KV group. Nothing is hashed again."""
        scope = self.scope.for_shard(worker_id, layer, group)
        return LegacyKeys(self.schema, scope, self.hashes, self.spans, self.packed_tokens)

    def prefix(self, count: int) -> "LegacyKeys":
        """The first `count` keys, or all if there are fewer."""
        spans = self.spans[: check_position("the count of keys", count)]
        packed = self.packed_tokens[: end_of(spans) * TOKEN_BYTES]
        return LegacyKeys(self.schema, self.scope, self.hashes[: len(spans)], spans, packed)

    def __len__(self) -> int:
        return len(self.hashes)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return list(map(self.scope.spell, self.hashes[index]))
        return self.scope.spell(self.hashes[index])

    def __iter__(self) -> Iterator[str]:
        return map(self.scope.spell, self.hashes)

    def __repr__(self) -> str:
        return f"<{len(self)} schema {self.schema} keys>"


def is_mp_salt(salt: str) -> bool:
    """Whether an MP server accepts `salt`, which it puts into names as it is."""
    return len(salt) <= _LONGEST_MP_SALT and not set(salt) & set("@/\\\0")


class LegacySchema:
    def __init__(self, config: Config) -> None:
        profile = config.legacy
        self._hasher = chunk_hasher(profile)
        self._is_mp = profile.path == "mp"
        self._chunk_size = config.chunk_size
        self._keys_tail = config.partial_chunks and not self._is_mp
        self._separator = pack(config.separator) if config.separator and not self._is_mp else None
        self._scope = LMCacheScope.of_legacy(config)

    def scope(self, request: Request) -> LMCacheScope:
        return replace(self._scope, suffix=self._suffix(request))

    def keys(
        self, request: Request, packed: bytes, schema: int, earlier: LegacyKeys | None = None
    ) -> LegacyKeys:
        """Hash `packed`, the request's substituted tokens, reusing `earlier` if they extend it."""
        root, step = self._hasher
        if self._separator is not None:
            pieces = list(self._segments(packed, self._separator))
            spans = [span for span, _ in pieces]
            hashes = [step(root, piece) for _, piece in pieces]
            return LegacyKeys(schema, self.scope(request), hashes, spans, packed)
        count = len(packed) // TOKEN_BYTES
        size = self._chunk_size
        end = count if self._keys_tail else count - count % size
        spans = [(start, min(start + size, end)) for start in range(0, end, size)]
        hashes = []
        if earlier is not None and packed.startswith(earlier.packed_tokens):
            hashes = earlier.hashes[: len(earlier.packed_tokens) // TOKEN_BYTES // size]
        parent = hashes[-1] if hashes else root
        for start, stop in spans[len(hashes) :]:
            parent = step(parent, packed[start * TOKEN_BYTES : stop * TOKEN_BYTES])
            hashes.append(parent)
        return LegacyKeys(schema, self.scope(request), hashes, spans, packed)

    def _suffix(self, request: Request) -> str:
        if not self._is_mp:
            return "".join([f"@{name}%{value}" for name, value in request.tags.items()])
        if request.cache_salt and not is_mp_salt(request.cache_salt):
            raise IdentityError(
                f"an LMCache MP server rejects this cache_salt: it takes {_LONGEST_MP_SALT} "
                "characters at most, and none of @ / \\ or NUL; schema 2 takes any salt",
                reason="legacy_salt",
            )
        return f"@{request.cache_salt}" if request.cache_salt else ""

    @staticmethod
    def _segments(packed: bytes, separator: bytes) -> Iterator[tuple[tuple[int, int], bytes]]:
        count = len(packed) // TOKEN_BYTES
        width = len(separator) // TOKEN_BYTES
        start = reported = search_from = 0
        while True:
            # LMCache splits at overlapping matches too, and its offsets then drift.
            at = find(packed, separator, search_from, count)
            piece = packed[start * TOKEN_BYTES : (count if at is None else at) * TOKEN_BYTES]
            reported_end = reported + len(piece) // TOKEN_BYTES
            yield (reported, reported_end), piece
            if at is None:
                return
            start = at + width
            search_from = at + 1
            reported = reported_end + width
