"""What an in-process LMCache holds in its memory and on its local disk.

LMCache reports no evictions, and its controller's hook misses those of layerwise mode. So each
worker watches the two back ends' own tables.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorWorkerMetadata

from keyengine.adapters.lmcache.tier import DISK, MEMORY, Changes, Placed, Tier
from keyengine.key import KeyChain, Keys
from keyengine.targets.lmcache_inprocess import address_of


class InProcessTier(Tier):
    def chunks_of(self, keys: KeyChain, numbers: slice) -> Sequence[Hashable]:
        if isinstance(keys, Keys):  # its address would list every chunk
            return [int.from_bytes(key.digest) for key in keys[numbers]]
        return address_of(keys).hashes[numbers]


@dataclass
class Moves(KVConnectorWorkerMetadata):
    """From each rank to the scheduler."""

    gained: list[tuple[Placed, int]]

    def aggregate(self, other: "Moves") -> "Moves":
        return Moves(self.gained + other.gained)


def watch_back_ends(engine: Any, changes: Changes) -> None:
    """`engine` is a worker's `LMCacheEngine`, once it has its KV caches."""
    if engine.storage_manager is None:
        return  # under MLA, only the first rank stores
    back_ends = engine.storage_manager.storage_backends
    layers = engine.num_layers if engine.use_layerwise else 1
    if memory := back_ends.get("LocalCPUBackend"):
        memory.hot_cache = _watched(memory.hot_cache, _WholeChunks(MEMORY, layers, changes).count)
    if disk := back_ends.get("LocalDiskBackend"):
        disk.dict = _watched(disk.dict, _WholeChunks(DISK, layers, changes).count)


class _WholeChunks:
    """Its back end calls it under a lock."""

    def __init__(self, medium: str, layers: int, changes: Changes) -> None:
        self._medium = medium
        self._layers = layers
        self._changes = changes
        self._held_layers: Counter[Hashable] = Counter()

    def count(self, key: Any, gained: int) -> None:
        entry = (key.chunk_hash, key.tags)
        before = self._held_layers.pop(entry, 0)
        after = before + gained
        if after:
            self._held_layers[entry] = after
        if self._layers in (before, after):
            self._changes.add(Placed(self._medium, key.chunk_hash), gained)


def _watched(table: Any, count: Callable[[Any, int], None]) -> Any:
    """A table of the same class, since the eviction policy chose it."""

    class Watched(type(table)):  # type: ignore[misc]
        def __setitem__(self, key: Any, value: Any) -> None:
            if key not in self:
                count(key, 1)
            super().__setitem__(key, value)

        def pop(self, key: Any, *default: Any) -> Any:
            if key in self:
                count(key, -1)
            return super().pop(key, *default)

    watched = Watched()
    for key, value in table.items():
        watched[key] = value
    return watched
