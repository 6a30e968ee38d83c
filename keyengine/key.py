"""A schema 2 key, its text, and the keys of one request."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Protocol, Self, overload

from msgspec import Struct
from msgspec.structs import replace

from keyengine._util.digests import last_words, spell, split
from keyengine.errors import KeyFormatError, quote
from keyengine.request import values
from keyengine.request.limits import check_position, check_text

SCHEMA = 2
MAX_SHARD_NUMBER = 65_535
ABSENT = "_"

_TENANT_HEAD = values.pair_head("keyengine/2/tenant")
_NUMBER = "0|[1-9][0-9]{0,4}"
_TEXT = re.compile(
    rf"ke2\.([0-9a-f]{{16}})\.([0-9a-f]{{24}}|_)\.([0-9a-f]{{16}}|_)"
    rf"\.({_NUMBER})-({_NUMBER})-({_NUMBER}|_)-({_NUMBER})\.([0-9a-f]{{64}}|[0-9a-f]{{32}})"
)


def end_of(spans: Sequence[tuple[int, int]]) -> int:
    """The token at which the last of a chain's spans ends."""
    if not spans:
        return 0
    _, end = spans[-1]
    return end


def tenant_handle(cache_salt: str | None) -> str | None:
    """The one-way name of a salt in key texts, the same in every namespace."""
    if cache_salt is None or not check_text("cache_salt", cache_salt, allow_empty=True):
        return None
    preimage = _TENANT_HEAD + values.encode(cache_salt)
    return hashlib.sha256(preimage).hexdigest()[:24]


class Scope(Struct, frozen=True, dict=True):
    """All of a key but its digest: whose KV it names, and which piece of it."""

    namespace: str
    tenant: str | None = None
    layout: str | None = None
    world_size: int = 1
    worker_id: int = 0
    layer: int | None = None
    group: int = 0

    def __post_init__(self) -> None:
        for part in (self.namespace, self.tenant, self.layout):
            if part is not None and not isinstance(part, str):
                raise KeyFormatError(f"a scope's id is {quote(part)}; pass its hex digits as text")
        _check_shard_number("world_size", self.world_size, 1, MAX_SHARD_NUMBER)
        _check_shard_number("worker_id", self.worker_id, 0, self.world_size - 1)
        _check_shard_number("group", self.group, 0, MAX_SHARD_NUMBER)
        if self.layer is not None:
            _check_shard_number("layer", self.layer, 0, MAX_SHARD_NUMBER)

    @cached_property
    def prefix(self) -> str:
        """A key's text up to its digest."""
        layer = ABSENT if self.layer is None else self.layer
        return (
            f"ke{SCHEMA}.{self.namespace}.{self.tenant or ABSENT}.{self.layout or ABSENT}"
            f".{self.world_size}-{self.worker_id}-{layer}-{self.group}."
        )

    def for_shard(
        self, worker_id: int | None = None, layer: int | None = None, group: int | None = None
    ) -> Self:
        """The scope of another rank, layer or KV group. What is left out stays as it is."""
        shard = {"worker_id": worker_id, "layer": layer, "group": group}
        scope = replace(self, **{name: part for name, part in shard.items() if part is not None})
        scope.__post_init__()  # older msgspec releases skip it in replace()
        return scope


def _check_shard_number(name: str, value: object, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise KeyFormatError(f"{name} is {quote(value)}; pass an integer from {least} to {most}")


class CacheEngineKey(Struct, frozen=True, gc=False):
    """The name of one chunk's KV on one shard. `str(key)` is its text."""

    scope: Scope
    digest: bytes

    @classmethod
    def parse(cls, text: str) -> Self:
        """The key whose text is exactly `text`."""
        if not isinstance(text, str):
            raise KeyFormatError(f"a key is text, not {quote(text)}")
        match = _TEXT.fullmatch(text)
        if match is None:
            version = re.match(r"ke([0-9]{1,9})\.", text)
            if version and int(version[1]) != SCHEMA:
                raise KeyFormatError(
                    f"{quote(text)} is a key of unknown schema {version[1]}; this release "
                    f"reads schema {SCHEMA}, so upgrade keyengine"
                )
            raise KeyFormatError(
                f"{quote(text)} is not a schema {SCHEMA} key; expected "
                "ke2.NAMESPACE.TENANT.LAYOUT.WORLD-RANK-LAYER-GROUP.DIGEST"
            )
        namespace, tenant, layout, world_size, worker_id, layer, group, digest = match.groups()
        scope = Scope(
            namespace,
            None if tenant == ABSENT else tenant,
            None if layout == ABSENT else layout,
            int(world_size),
            int(worker_id),
            None if layer == ABSENT else int(layer),
            int(group),
        )
        return cls(scope, bytes.fromhex(digest))

    @property
    def schema(self) -> int:
        return SCHEMA

    def for_shard(
        self, worker_id: int | None = None, layer: int | None = None, group: int | None = None
    ) -> "CacheEngineKey":
        """The same chunk on another rank, layer or KV group."""
        return CacheEngineKey(self.scope.for_shard(worker_id, layer, group), self.digest)

    def __str__(self) -> str:
        return self.scope.prefix + self.digest.hex()

    def __repr__(self) -> str:
        return f"CacheEngineKey.parse({str(self)!r})"


class _Sharded(Protocol):
    @property
    def world_size(self) -> int: ...


class KeyChain(Protocol):
    """The keys of one request under one schema: `Keys`, or `LegacyKeys`."""

    @property
    def schema(self) -> int: ...

    @property
    def scope(self) -> _Sharded:
        """What all its keys have in common."""

    @property
    def spans(self) -> list[tuple[int, int]]:
        """(start, end) in tokens, for each key."""

    def texts(self) -> list[str]:
        """The text of every key."""

    def for_shard(
        self, worker_id: int | None = None, layer: int | None = None, group: int | None = None
    ) -> "KeyChain":
        """The same chunks on another rank, layer or KV group."""

    def prefix(self, count: int) -> "KeyChain":
        """The first `count` keys, or all if there are fewer."""

    def __len__(self) -> int: ...


class Keys(Sequence[CacheEngineKey]):
    """The keys of a request, in order. The hashing is done; key objects are made on demand.

    Made by `KeyEngine.keys` and `Tracker.keys`, and never changes afterwards.
    """

    __slots__ = ("_count", "_cuts", "_end", "_last", "_settled", "_size", "scope")
    schema = SCHEMA

    def __init__(
        self,
        scope: Scope,
        digest_size: int,
        settled: bytes | bytearray,
        last: bytes,
        cuts: int | Sequence[tuple[int, int]],
        end: int,
    ) -> None:
        # `settled` may be a tracker's own buffer, which only ever grows, so taking the keys
        # copies nothing. `last` is the digest of a tail that more tokens would change.
        # `cuts` is the chunk size or each segment's span, and `end` is where the last key ends.
        self.scope = scope
        self._size = digest_size
        self._settled = settled
        self._count = len(settled) // digest_size
        self._last = last
        self._cuts = cuts
        self._end = end

    @property
    def digests(self) -> bytes:
        """All digests, back to back."""
        return bytes(self._settled[: self._count * self._size]) + self._last

    @property
    def spans(self) -> list[tuple[int, int]]:
        """(start, end) in tokens, for each key."""
        if not isinstance(self._cuts, int):
            return list(self._cuts)
        return list(pairwise([*range(0, self._end, self._cuts), self._end]))

    def digest_list(self, start: int = 0) -> list[bytes]:
        """The digest of every key from number `start` on."""
        first = check_position("start", start)
        return split(self._digests_of(first, len(self)) if first else self.digests, self._size)

    def event_hashes(self) -> list[int]:
        """For every key, the integer that names its block in vLLM's KV events.

        It is the digest's last 8 bytes, unsigned and big-endian.
        """
        return last_words(self.digests, self._size)

    def texts(self) -> list[str]:
        """The text of every key; quicker than `str` on each."""
        return spell(self.digests, self._size, self.scope.prefix)

    def for_shard(
        self, worker_id: int | None = None, layer: int | None = None, group: int | None = None
    ) -> "Keys":
        """The same chunks on another rank, layer or KV group. Nothing is hashed again."""
        scope = self.scope.for_shard(worker_id, layer, group)
        keys = Keys(scope, self._size, self._settled, self._last, self._cuts, self._end)
        keys._count = self._count  # a tracker's buffer may have grown since
        return keys

    def prefix(self, count: int) -> "Keys":
        """The first `count` keys, or all if there are fewer."""
        count = min(check_position("the count of keys", count), len(self))
        digests = self._digests_of(0, count)
        cuts = self._cuts
        if isinstance(cuts, int):
            return Keys(self.scope, self._size, digests, b"", cuts, min(count * cuts, self._end))
        spans = cuts[:count]
        return Keys(self.scope, self._size, digests, b"", spans, end_of(spans))

    def _digests_of(self, start: int, stop: int) -> bytes:
        """Those of the keys [start, stop), at a cost that the other keys do not add to."""
        settled = bytes(self._settled[start * self._size : min(stop, self._count) * self._size])
        return settled + self._last if start <= self._count < stop else settled

    def __len__(self) -> int:
        return self._count + bool(self._last)

    @overload
    def __getitem__(self, index: int) -> CacheEngineKey: ...
    @overload
    def __getitem__(self, index: slice) -> list[CacheEngineKey]: ...
    def __getitem__(self, index: int | slice) -> CacheEngineKey | list[CacheEngineKey]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        position = range(len(self))[index]
        if position == self._count:
            return CacheEngineKey(self.scope, self._last)
        start = position * self._size
        return CacheEngineKey(self.scope, bytes(self._settled[start : start + self._size]))

    def __iter__(self) -> Iterator[CacheEngineKey]:
        scope = self.scope
        size = self._size
        digests = self.digests
        for start in range(0, len(digests), size):
            yield CacheEngineKey(scope, digests[start : start + size])

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Keys):
            return self.spans == other.spans and list(self) == list(other)
        return list(self) == list(other) if isinstance(other, list | tuple) else NotImplemented

    def __reduce__(self) -> tuple[object, ...]:
        return Keys, (self.scope, self._size, self.digests, b"", self._cuts, self._end)

    def __repr__(self) -> str:
        return f"<{len(self)} keys under {self.scope.prefix}>"


def no_keys(scope: Scope) -> Keys:
    return Keys(scope, hashlib.sha256().digest_size, b"", b"", (), 0)
