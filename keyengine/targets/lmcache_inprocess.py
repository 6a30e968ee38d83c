"""The target "lmcache-inprocess": LMCache's in-process key, with our scope as its model's name."""

from collections.abc import Callable
from functools import singledispatch
from typing import Any, NamedTuple

from keyengine.errors import ConfigError
from keyengine.key import ABSENT, SCHEMA, KeyChain, Keys, Scope
from keyengine.legacy.keys import LegacyKeys
from keyengine.legacy.lmcache_names import LMCacheScope, dtype_spelling
from keyengine.request import TAG_PREFIX
from keyengine.targets.base import SAMPLE_HASH, Target, around_hash


class InProcessTarget(Target):
    _hash_is_number = True

    def speller(self, scope: Scope) -> Callable[[bytes], str]:
        dtype = dtype_spelling(self._config.kv_dtype)
        ours = LMCacheScope(
            model_name(scope), scope.world_size, scope.worker_id, dtype, scope.layer
        )
        before, after = around_hash(ours.spell(int.from_bytes(SAMPLE_HASH)))
        return lambda digest: f"{before}{digest.hex().lstrip('0') or '0'}{after}"


def model_name(scope: Scope) -> str:
    """What LMCache is told the model is. Its key has no KV group, so that joins the name."""
    group = f".{scope.group}" if scope.group else ""
    return f"ke{SCHEMA}.{scope.namespace}.{scope.tenant or ABSENT}.{scope.layout or ABSENT}{group}"


class InProcessAddress(NamedTuple):
    """A chain in LMCache's terms, less the rank and dtype that each worker adds."""

    model: str
    hashes: list[Any]
    spans: list[tuple[int, int]]
    tags: dict[str, str]


@singledispatch
def address_of(chain: KeyChain) -> InProcessAddress:
    raise ConfigError(f"the keys are of type {type(chain).__name__}; pass a chain of a Plan")


@address_of.register
def _address_of_keys(chain: Keys) -> InProcessAddress:
    hashes = list(map(int.from_bytes, chain.digest_list()))
    return InProcessAddress(model_name(chain.scope), hashes, chain.spans, {})


@address_of.register
def _address_of_legacy_keys(chain: LegacyKeys) -> InProcessAddress:
    if chain.scope.is_mp:
        raise ConfigError("these legacy keys are an MP server's; set legacy.path = 'inprocess'")
    tags = {TAG_PREFIX + name: value for name, value in chain.scope.tags.items()}
    return InProcessAddress(chain.scope.model, chain.hashes, chain.spans, tags)
