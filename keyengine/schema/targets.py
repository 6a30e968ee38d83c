"""How a schema 2 key is spelled in a store. Connectors, lookups and migration share this mapping.

LMCache builds storage names from its own key classes, so two targets spell keys in its terms.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from keyengine.config import Config, LegacyConfig
from keyengine.errors import KeyFormatError
from keyengine.key import ABSENT, SCHEMA, CacheEngineKey, Keys, Scope, tenant_handle
from keyengine.schema import lmcache_names
from keyengine.schema.lmcache_hash import ChunkHash, chunk_hasher
from keyengine.schema.lmcache_names import LMCacheScope, dtype_spelling
from keyengine.tokens import TOKEN_BYTES

_MODEL_NAME = re.compile(r"ke2\.([0-9a-f]{16})\.([0-9a-f]{24}|_)\.([0-9a-f]{16}|_)(?:\.[0-9]+)?")
_ANY_SCHEMA = re.compile(r"ke[0-9]+\.[0-9a-f]{16}")


def model_name(scope: Scope, *, mp: bool) -> str:
    """What LMCache is told the model is.

    An MP server knows only the model names that its workers registered at start-up, so there the
    tenant travels as the salt. In-process keys have no KV group, so there it joins the name.
    """
    tenant = ABSENT if mp else scope.tenant or ABSENT
    group = f".{scope.group}" if scope.group and not mp else ""
    return f"ke{SCHEMA}.{scope.namespace}.{tenant}.{scope.layout or ABSENT}{group}"


def carrier_tokens(keys: Keys, chunk_size: int) -> bytes:
    """Packed tokens in which each chunk repeats its own digest, for a server that hashes tokens."""
    size = chunk_size * TOKEN_BYTES
    return b"".join([(key.digest * -(-size // len(key.digest)))[:size] for key in keys])


class Target:
    """Splits a stored name into a hash, the same on all shards, and the scope that spells it."""

    def __init__(self, config: Config) -> None:
        self.name = config.target
        self._chunk_size = config.chunk_size
        self._dtype = dtype_spelling(config.kv_dtype)
        if self.name == "lmcache-mp":
            server = config.legacy if config.legacy.path == "mp" else LegacyConfig(path="mp")
            self._server_hasher = chunk_hasher(server)

    def hashes(self, keys: Keys) -> list[bytes]:
        if self.name != "lmcache-mp":
            return [key.digest for key in keys]
        tokens, size = carrier_tokens(keys, self._chunk_size), self._chunk_size * TOKEN_BYTES
        parent, step = self._server_hasher
        hashes = []
        for at in range(0, len(tokens), size):
            parent = step(parent, tokens[at : at + size])
            assert isinstance(parent, bytes)
            hashes.append(parent)
        return hashes

    def speller(self, scope: Scope) -> Callable[[bytes], str]:
        """The function from one of `hashes` to its name in `scope`."""
        if self.name == "native":
            prefix = scope.prefix
            return lambda digest: prefix + digest.hex()
        ranks = scope.world_size, scope.worker_id
        if self.name == "lmcache-mp":
            salt = f"@{scope.tenant}" if scope.tenant else ""
            mp = LMCacheScope(model_name(scope, mp=True), *ranks, None, None, scope.group, salt)
            return mp.spell
        in_process = LMCacheScope(model_name(scope, mp=False), *ranks, self._dtype, scope.layer)
        return lambda digest: in_process.spell(int.from_bytes(digest))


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
    salt = inner.suffix[1:] if inner.is_mp else ""
    if ours := _MODEL_NAME.fullmatch(inner.model):
        return SCHEMA, spelling, ours[1], salt or (None if ours[2] == ABSENT else ours[2])
    if _ANY_SCHEMA.match(inner.model):
        return None
    return 1, spelling, inner.model, tenant_handle(salt)
