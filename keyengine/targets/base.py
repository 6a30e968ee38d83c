"""What every spelling of stored names does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keyengine._util.digests import spell
from keyengine.config import Config
from keyengine.key import KeyChain, Keys, Scope

# No other part of a name has as many hex digits in a row.
SAMPLE_HASH = b"\xff" * 32


def around_hash(sample: str) -> tuple[str, str]:
    """The text before and after any hash of a scope, from that scope's name for `SAMPLE_HASH`."""
    before, _, after = sample.partition(SAMPLE_HASH.hex())
    return before, after


class Shard(NamedTuple):
    """A piece of a chunk's KV. None stands for the one that the chain names already."""

    worker_id: int | None = None
    layer: int | None = None
    group: int | None = None


class Target(ABC):
    """Splits a stored name into a hash, the same on all shards, and the scope that spells it."""

    _hash_is_number = False  # then it is spelled without leading zeros

    def __init__(self, config: Config) -> None:
        self._config = config

    def hashes(self, keys: Keys) -> list[bytes]:
        return keys.digest_list()

    @abstractmethod
    def speller(self, scope: Scope) -> Callable[[bytes], str]:
        """The function from one of `hashes` to its name in `scope`."""

    def names(self, chain: KeyChain, shards: Sequence[Shard]) -> list[list[str]]:
        """For each shard, the name of each chunk."""
        if not isinstance(chain, Keys):
            return texts_by_shard(chain, shards)  # a legacy key is LMCache's own name
        hashes = self.hashes(chain)
        spellers = [self.speller(chain.scope.for_shard(*shard)) for shard in shards]
        return [self._spell_all(hashes, speller) for speller in spellers]

    def _spell_all(self, hashes: list[bytes], speller: Callable[[bytes], str]) -> list[str]:
        if not hashes:
            return []
        before, after = around_hash(speller(SAMPLE_HASH))
        size = len(hashes[0])
        return spell(b"".join(hashes), size, before, after, as_number=self._hash_is_number)


def texts_by_shard(chain: KeyChain, shards: Sequence[Shard]) -> list[list[str]]:
    return [chain.for_shard(*shard).texts() for shard in shards]
