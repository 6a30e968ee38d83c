"""What every spelling of stored names does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keyengine.config import Config
from keyengine.key import KeyChain, Keys, Scope


class Shard(NamedTuple):
    """A piece of a chunk's KV. None stands for the one that the chain names already."""

    worker_id: int | None = None
    layer: int | None = None
    group: int | None = None


class Target(ABC):
    """Splits a stored name into a hash, the same on all shards, and the scope that spells it."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def hashes(self, keys: Keys) -> list[bytes]:
        return [key.digest for key in keys]

    @abstractmethod
    def speller(self, scope: Scope) -> Callable[[bytes], str]:
        """The function from one of `hashes` to its name in `scope`."""

    def names(self, chain: KeyChain, shards: Sequence[Shard]) -> list[list[str]]:
        """For each shard, the name of each chunk."""
        if not isinstance(chain, Keys):
            return texts_by_shard(chain, shards)  # a legacy key is LMCache's own name
        hashes = self.hashes(chain)
        spellers = [self.speller(chain.scope.for_shard(*shard)) for shard in shards]
        return [list(map(spell, hashes)) for spell in spellers]


def texts_by_shard(chain: KeyChain, shards: Sequence[Shard]) -> list[list[str]]:
    return [chain.for_shard(*shard).texts() for shard in shards]
