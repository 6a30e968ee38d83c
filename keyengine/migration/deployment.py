"""One config's share of a store. Other models, dtypes and world sizes may live beside it."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from hashlib import sha256
from itertools import compress
from typing import NamedTuple

from keyengine.engine import KeyEngine
from keyengine.key import Scope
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


def entry_ids(hashes: Iterable[ChunkHash], suffixes: Iterable[str]) -> list[bytes]:
    """The same for all ranks and layers of a chunk. A suffix is hidden. Stores keep these ids."""
    return [
        chunk_hash.to_bytes(9, signed=True)  # the usual case needs no second hash
        if not suffix and isinstance(chunk_hash, int) and abs(chunk_hash) < _SMALL
        else sha256(f"{chunk_hash!r}{suffix}".encode()).digest()[:16]
        for chunk_hash, suffix in zip(hashes, suffixes, strict=False)
    ]


class Selection(NamedTuple):
    """One deployment's part of a batch."""

    is_own: list[bool]  # for each entry of the batch
    entries: list[tuple[Entry, StoredName]]
    ids: list[bytes]


class LegacyShare:
    """Tells this deployment's legacy entries from all others."""

    def __init__(self, engine: KeyEngine, flatten: Flatten) -> None:
        own = self._own = LMCacheScope.of_legacy(engine.config)
        self._model_by_form = flatten(own.model)
        # Every namespace and target that re-keys these entries has the same id.
        self.id = sha256(values.encode([own.model, own.dtype, own.world_size])).hexdigest()[:16]
        self._suffix = lru_cache(maxsize=4096)(self._find_suffix)  # many entries have few scopes

    def holds(self, entry: Entry, name: StoredName) -> bool:
        return self._suffix(name.scope, entry.form) is not None

    def select(self, batch: Sequence[tuple[Entry, StoredName]]) -> Selection:
        suffix_of = self._suffix
        found = [suffix_of(name.scope, entry.form) for entry, name in batch]
        is_own = [suffix is not None for suffix in found]
        own = list(compress(batch, is_own))
        suffixes = [suffix for suffix in found if suffix is not None]
        return Selection(is_own, own, entry_ids([name.hash for _, name in own], suffixes))

    def _find_suffix(self, scope: Scope | LMCacheScope, form: str) -> str | None:
        own = self._own
        if (
            isinstance(scope, LMCacheScope)
            and scope.model == self._model_by_form.get(form, own.model)
            and scope.dtype == own.dtype
            and scope.worker_id < scope.world_size == own.world_size
        ):
            return hidden_suffix(scope.suffix)
        return None
