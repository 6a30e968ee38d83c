"""Reads a stored name back, whichever target spelled it."""

import re
from functools import lru_cache
from typing import NamedTuple

from keyengine.errors import KeyFormatError
from keyengine.key import ABSENT, SCHEMA, CacheEngineKey, Scope, tenant_handle
from keyengine.legacy import lmcache_names
from keyengine.legacy.lmcache_hash import ChunkHash
from keyengine.legacy.lmcache_names import LMCacheScope

_MODEL_NAME = re.compile(r"ke2\.([0-9a-f]{16})\.([0-9a-f]{24}|_)\.([0-9a-f]{16}|_)(?:\.[0-9]+)?")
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
    parsed = lmcache_names.parse(text)
    if parsed is None:
        return None
    inner, chunk_hash = parsed
    owner = _owner(inner)
    return None if owner is None else StoredName(*owner, inner, chunk_hash)


@lru_cache(maxsize=4096)
def _owner(inner: LMCacheScope) -> tuple[int, str, str, str | None] | None:
    """The schema, spelling, namespace and tenant."""
    spelling = "lmcache-mp" if inner.is_mp else "lmcache-inprocess"
    salt = inner.salt
    if ours := _MODEL_NAME.fullmatch(inner.model):
        return SCHEMA, spelling, ours[1], salt or (None if ours[2] == ABSENT else ours[2])
    if _ANY_SCHEMA.match(inner.model):
        return None
    return 1, spelling, inner.model, tenant_handle(salt)
