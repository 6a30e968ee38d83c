"""The target "native": an entry is stored under its key's own text."""

from collections.abc import Callable, Sequence

from keyengine.key import KeyChain, Scope
from keyengine.targets.base import Shard, Target, texts_by_shard


class NativeTarget(Target):
    def speller(self, scope: Scope) -> Callable[[bytes], str]:
        prefix = scope.prefix
        return lambda digest: prefix + digest.hex()

    def names(self, chain: KeyChain, shards: Sequence[Shard]) -> list[list[str]]:
        return texts_by_shard(chain, shards)
