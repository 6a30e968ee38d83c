"""Schemas 0 and 1: the keys that stock LMCache computes. They differ only in substitution."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, overload

from keyengine.key import end_of
from keyengine.legacy.lmcache_hash import ChunkHash
from keyengine.legacy.lmcache_names import LMCacheScope
from keyengine.request.limits import LEGACY_KEY_KIB, check_position, check_repeated_bytes
from keyengine.request.tokens import TOKEN_BYTES

_FIELDS = ("schema", "scope", "hashes", "spans", "packed_tokens")


class LegacyKeys(Sequence[str]):
    """LMCache's key strings for a request, with the hashes and substituted tokens behind them."""

    def __init__(
        self,
        schema: int,
        scope: LMCacheScope,
        hashes: Sequence[ChunkHash],
        spans: Sequence[tuple[int, int]],
        packed_tokens: Sequence[int],
    ) -> None:
        # These may be a tracker's ropes, so taking its keys copies nothing.
        self.schema = schema
        self.scope = scope
        self._hashes = hashes
        self._spans = spans
        self._packed = packed_tokens
        # Before Python 3.12, the first read of a cached property costs more than these copies.
        if isinstance(hashes, list) and isinstance(spans, list):
            self.hashes = hashes.copy()
            self.spans = spans.copy()

    @cached_property
    def hashes(self) -> list[ChunkHash]:
        return list(self._hashes)

    @cached_property
    def spans(self) -> list[tuple[int, int]]:
        return list(self._spans)

    @cached_property
    def packed_tokens(self) -> bytes:
        return bytes(self._packed[:])

    def texts(self) -> list[str]:
        count = len(self)
        check_repeated_bytes(len(self.scope.suffix) * count, count, LEGACY_KEY_KIB, "tags")
        return list(self)

    def for_shard(
        self, worker_id: int | None = None, layer: int | None = None, group: int | None = None
    ) -> "LegacyKeys":
        """The same chunks on another rank, layer or KV group. Nothing is hashed again."""
        scope = self.scope.for_shard(worker_id, layer, group)
        return LegacyKeys(self.schema, scope, self._hashes, self._spans, self._packed)

    def prefix(self, count: int) -> "LegacyKeys":
        """The first `count` keys, or all if there are fewer."""
        spans = self._spans[: check_position("the count of keys", count)]
        packed = self._packed[: end_of(spans) * TOKEN_BYTES]
        return LegacyKeys(self.schema, self.scope, self._hashes[: len(spans)], spans, packed)

    def __len__(self) -> int:
        return len(self._hashes)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return list(map(self.scope.spell, self._hashes[index]))
        return self.scope.spell(self._hashes[index])

    def __iter__(self) -> Iterator[str]:
        return map(self.scope.spell, self._hashes)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FIELDS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        LegacyKeys.__init__(self, *(state[name] for name in _FIELDS))

    def __repr__(self) -> str:
        return f"<{len(self)} schema {self.schema} keys>"


def overruns(keys: LegacyKeys) -> bool:
    """Whether overlapping matches of a separator have moved LMCache's spans past the tokens."""
    return end_of(keys._spans) * TOKEN_BYTES > len(keys._packed)
