"""Reads a stored name back, whichever target spelled it."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from keyengine.errors import KeyFormatError
from keyengine.key import ABSENT, SCHEMA, CacheEngineKey, Scope, tenant_handle
from keyengine.legacy import lmcache_names
from keyengine.legacy.lmcache_hash import ChunkHash
from keyengine.legacy.lmcache_names import LMCacheScope

_MODEL_NAME = re.compile(
    r"ke2\.(?P<namespace>[0-9a-f]{16})\.(?P<tenant>[0-9a-f]{24}|_)\.(?:[0-9a-f]{16}|_)"
    r"(?:\.(?P<group>[0-9]{1,9}))?"
)
_AFTER_THE_DTYPE = re.compile(r"(?:[^@]*@){5}(.*)", re.DOTALL)
# With no tags, and no "@" in its model, a name can be read in only one way.
_USUAL_IN_PROCESS = re.compile(
    rf"([^@]++@[0-9]{{1,5}}+@[0-9]{{1,5}}+@)({lmcache_names.NUMBER_HASH})"
    r"(@[0-9a-z_]++(?:@[0-9]++)?)"
)
_ANY_SCHEMA = re.compile(r"ke[0-9]+\.[0-9a-f]{16}")


class StoredName(NamedTuple):
    """What a name in a store says of its entry. Schemas 0 and 1 look alike, and count as 1."""

    schema: int
    spelling: str  # one of the targets
    namespace: str  # the namespace id, or the model string of a legacy entry
    tenant: str | None
    scope: Scope | LMCacheScope
    hash: ChunkHash


def read_name(text: str) -> StoredName | None:
    """Decode a name in a store. None if it is neither ours nor LMCache's, or of a later schema."""
    if "@" not in text:
        try:
            key = CacheEngineKey.parse(text)
        except KeyFormatError:
            return None
        scope = key.scope
        return StoredName(SCHEMA, "native", scope.namespace, scope.tenant, scope, key.digest)
    # A store holds millions of names that differ only in their hash.
    if usual := _USUAL_IN_PROCESS.fullmatch(text):
        before, digits, after = usual.groups()
        if head := _head_around(before, after):
            return tuple.__new__(StoredName, (*head, int(digits, 16)))
    return _read_lmcache_name(text)


def _read_lmcache_name(text: str) -> StoredName | None:
    parsed = lmcache_names.parse(text) or _parse_behind_prefix(text)
    if parsed is None:
        return None
    inner, chunk_hash = parsed
    head = _all_but_the_hash(inner)
    return None if head is None else StoredName._make((*head, chunk_hash))


@lru_cache(maxsize=4096)
def _head_around(before: str, after: str) -> tuple[Any, ...] | None:
    sample = _read_lmcache_name(f"{before}0{after}")
    return sample and sample[:-1]


def tags_of(name: str) -> str:
    """What follows MODEL@WORLD@RANK@HASH@DTYPE@, if the name has tags."""
    match = _AFTER_THE_DTYPE.match(name) if "%" in name else None
    return match[1] if match else ""


def _parse_behind_prefix(text: str) -> tuple[LMCacheScope, ChunkHash] | None:
    """The MP server's Valkey adapter puts "KEY_PREFIX@" first. It counts as part of the model."""
    prefix, _, rest = text.partition("@")
    parsed = lmcache_names.parse(rest) if prefix and lmcache_names.is_mp_name(rest) else None
    if parsed is None:
        return None
    scope, chunk_hash = parsed
    return replace(scope, model=f"{prefix}@{scope.model}"), chunk_hash


@lru_cache(maxsize=4096)
def _all_but_the_hash(inner: LMCacheScope) -> tuple[int, str, str, str | None, LMCacheScope] | None:
    spelling = "lmcache-mp" if inner.is_mp else "lmcache-inprocess"
    model = inner.model.rpartition("@")[2] if inner.is_mp else inner.model
    if ours := _MODEL_NAME.fullmatch(model):
        tenant = inner.salt or (None if ours["tenant"] == ABSENT else ours["tenant"])
        if ours["group"] and not inner.is_mp:
            inner = replace(inner, group=int(ours["group"]))
        return SCHEMA, spelling, ours["namespace"], tenant, inner
    if _ANY_SCHEMA.match(model):
        return None
    return 1, spelling, inner.model, tenant_handle(inner.salt), inner
