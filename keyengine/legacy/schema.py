"""Schemas 0 and 1: computes the keys of stock LMCache, at once or as a request grows."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from keyengine._util.rope import Tape
from keyengine.config import Config
from keyengine.errors import ConfigError, IdentityError, quote
from keyengine.key import end_of
from keyengine.legacy.keys import LegacyKeys
from keyengine.legacy.lmcache_hash import ChunkHash, chunk_hasher
from keyengine.legacy.lmcache_names import LMCacheScope
from keyengine.producers.placeholder_substitution import PlaceholderSubstitution
from keyengine.request import Request
from keyengine.request.limits import is_integer
from keyengine.request.tokens import TOKEN_BYTES, find, pack

_LONGEST_MP_SALT = 128


def check_schema(schema: object) -> int:
    is_number = isinstance(schema, int | float) or is_integer(schema)
    if not is_number or schema not in (0, 1):
        raise ConfigError(f"schema is {quote(schema)}; LMCache's schemas are 0 and 1")
    return 1 if schema else 0


def is_mp_salt(salt: str) -> bool:
    """Whether an MP server accepts `salt`, which it puts into names as it is."""
    return len(salt) <= _LONGEST_MP_SALT and not set(salt) & set("@/\\\0")


class LegacySchema:
    def __init__(self, config: Config) -> None:
        profile = config.legacy
        self._is_mp = profile.path == "mp"
        self._scope = LMCacheScope.of_legacy(config)
        self.hasher = chunk_hasher(profile)
        self.chunk_size = config.chunk_size
        self.keys_tail = config.partial_chunks and not self._is_mp
        self.separator = pack(config.separator) if config.separator and not self._is_mp else b""

    def scope(self, request: Request) -> LMCacheScope:
        suffix = self._suffix(request)
        return replace(self._scope, suffix=suffix) if suffix else self._scope

    def keys(self, request: Request, schema: int) -> LegacyKeys:
        packed = PlaceholderSubstitution.rewrite(request, schema)
        if self.separator:
            state = LegacyState(self, schema, self.scope(request))
            state.append(packed)
            return state.keys()
        count = len(packed) // TOKEN_BYTES
        spans = self.chunks(0, count if self.keys_tail else count - count % self.chunk_size)
        hashes = self.link(self.hasher.root, packed, len(spans))
        return LegacyKeys(schema, self.scope(request), hashes, spans, packed)

    def chunks(self, start: int, end: int) -> list[tuple[int, int]]:
        return list(pairwise([*range(start, end, self.chunk_size), end]))

    def link(self, parent: ChunkHash, packed: bytes, count: int) -> list[ChunkHash]:
        """The hashes of the first `count` chunks of `packed`."""
        return self.hasher.chain(parent, packed, self.chunk_size, count)

    def _suffix(self, request: Request) -> str:
        if not self._is_mp:
            tags = request.tags
            return "".join([f"@{name}%{value}" for name, value in tags.items()]) if tags else ""
        if request.cache_salt and not is_mp_salt(request.cache_salt):
            raise IdentityError(
                f"an LMCache MP server rejects this cache_salt: it takes {_LONGEST_MP_SALT} "
                "characters at most, and none of @ / \\ or NUL; schema 2 takes any salt",
                reason="legacy_salt",
            )
        return f"@{request.cache_salt}" if request.cache_salt else ""


class _Deferred(Sequence[ChunkHash]):
    """One hash, computed when it is read. LMCache's hashes cannot resume as a tail grows."""

    def __init__(self, compute: Callable[[], ChunkHash]) -> None:
        self._compute = compute

    @cached_property
    def _items(self) -> list[ChunkHash]:
        return [self._compute()]

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]


class LegacyState:
    """The hashing done so far for one request's substituted tokens."""

    def __init__(self, schema: LegacySchema, number: int, scope: LMCacheScope) -> None:
        self._schema = schema
        self._number = number
        self._scope = scope
        self._width = len(schema.separator) // TOKEN_BYTES
        self._packed: Tape[int] = Tape(bytearray)
        self._hashes: Tape[ChunkHash] = Tape(list)
        self._spans: Tape[tuple[int, int]] = Tape(list)
        self._ends: list[int] = []  # of each hashed chunk, or of the separator after a segment

    @property
    def token_count(self) -> int:
        return len(self._packed) // TOKEN_BYTES

    def rewind(self, position: int) -> None:
        del self._ends[bisect_right(self._ends, position) :]
        self._hashes.cut(len(self._ends))
        self._spans.cut(len(self._ends))
        self._packed.cut(position * TOKEN_BYTES)

    def append(self, packed: bytes) -> None:
        before = self.token_count
        self._packed.append(packed)
        if self._schema.separator:
            self._hash_segments(max(before - self._width + 1, 0))
        elif self.token_count >= self._open_start + self._schema.chunk_size:
            self._hash_chunks()

    def keys(self) -> LegacyKeys:
        schema = self._schema
        hashes = self._hashes.rope()
        spans = self._spans.rope()
        packed = self._packed.rope()
        start = self._open_start
        if schema.separator or (schema.keys_tail and start < self.token_count):
            parent = self._parent()
            step = schema.hasher.step
            hashes = hashes.followed_by(
                _Deferred(lambda: step(parent, bytes(packed[start * TOKEN_BYTES :])))
            )
            reported = self._next_reported()
            spans = spans.followed_by([(reported, reported + self.token_count - start)])
        return LegacyKeys(self._number, self._scope, hashes, spans, packed)

    @property
    def _open_start(self) -> int:
        return self._ends[-1] if self._ends else 0

    def _parent(self) -> ChunkHash:
        if self._schema.separator or not self._ends:
            return self._schema.hasher.root
        parent: ChunkHash = self._hashes.readable()[-1]
        return parent

    def _next_reported(self) -> int:
        """Where LMCache says that the next chunk or segment starts."""
        return end_of(self._spans.readable()) + self._width if self._ends else 0

    def _from(self, start: int) -> bytes:
        return bytes(self._packed.readable()[start * TOKEN_BYTES :])

    def _hash_chunks(self) -> None:
        schema = self._schema
        start = self._open_start
        spans = schema.chunks(start, self.token_count - self.token_count % schema.chunk_size)
        self._hashes.append(schema.link(self._parent(), self._from(start), len(spans)))
        self._spans.append(spans)
        self._ends += [end for _, end in spans]

    def _hash_segments(self, since: int) -> None:
        """Hash the segments that end at a separator which starts at `since` or later."""
        root, step = self._schema.hasher
        packed = self._packed.readable()
        unseen = self._from(since)
        start = self._open_start
        reported = self._next_reported()
        search_from = 0
        count = len(unseen) // TOKEN_BYTES
        while (at := find(unseen, self._schema.separator, search_from, count)) is not None:
            piece = bytes(packed[start * TOKEN_BYTES : (since + at) * TOKEN_BYTES])
            reported_end = reported + len(piece) // TOKEN_BYTES
            self._hashes.append([step(root, piece)])
            self._spans.append([(reported, reported_end)])
            start = since + at + self._width
            self._ends.append(start)
            # LMCache splits at overlapping matches too, and its offsets then drift.
            search_from = at + 1
            reported = reported_end + self._width
