"""One config's share of a store. Other models, dtypes and world sizes may live beside it."""

from collections.abc import Callable, Iterable
from hashlib import sha256

from keyengine.engine import KeyEngine
from keyengine.legacy.lmcache_hash import ChunkHash
from keyengine.legacy.lmcache_names import LMCacheScope
from keyengine.logs.keyed import hidden_suffix
from keyengine.request import values
from keyengine.stores import Entry
from keyengine.targets import StoredName

Flatten = Callable[[str], dict[str, str]]  # as `Store.flatten`
_SMALL = 2**64


def deployment_id(engine: KeyEngine) -> str:
    scope = engine.scope
    return f"{scope.namespace}-{scope.layout or '_'}-{scope.world_size}-{engine.config.target}"


def entry_id(chunk_hash: ChunkHash, suffix: str) -> bytes:
    """The same for all ranks and layers of a chunk. `suffix` is hidden. Stores keep these ids."""
    if not suffix and isinstance(chunk_hash, int) and -_SMALL < chunk_hash < _SMALL:
        return chunk_hash.to_bytes(9, signed=True)  # the usual case needs no second hash
    return sha256(f"{chunk_hash!r}{suffix}".encode()).digest()[:16]


class LegacyShare:
    """Tells this deployment's legacy entries from all others."""

    def __init__(self, engine: KeyEngine, flatten: Flatten) -> None:
        own = self._own = LMCacheScope.of_legacy(engine.config)
        self._model_by_form = flatten(own.model)
        # Every namespace and target that re-keys these entries has the same id.
        self.id = sha256(values.encode([own.model, own.dtype, own.world_size])).hexdigest()[:16]

    def holds(self, entry: Entry, name: StoredName) -> bool:
        own = self._own
        scope = name.scope
        return (
            isinstance(scope, LMCacheScope)
            and scope.model == self._model_by_form.get(entry.form, own.model)
            and scope.dtype == own.dtype
            and scope.worker_id < scope.world_size == own.world_size
        )

    def ids_of(self, batch: Iterable[tuple[Entry, StoredName]]) -> list[bytes | None]:
        """None for another deployment's entry."""
        suffixes: dict[tuple[object, str], str | None] = {}  # many entries have few scopes
        ids = []
        for entry, name in batch:
            kind = (name.scope, entry.form)
            try:
                suffix = suffixes[kind]
            except KeyError:
                suffix = suffixes[kind] = self._suffix(entry, name)
            ids.append(None if suffix is None else entry_id(name.hash, suffix))
        return ids

    def _suffix(self, entry: Entry, name: StoredName) -> str | None:
        if isinstance(name.scope, LMCacheScope) and self.holds(entry, name):
            return hidden_suffix(name.scope.suffix)
        return None
