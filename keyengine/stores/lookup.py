"""The longest cached prefix of a request."""

from collections.abc import Iterable
from typing import NamedTuple

from keyengine.engine import KeyEngine
from keyengine.key import Keys
from keyengine.schema.legacy import LegacyKeys
from keyengine.stores.base import Store

# Most misses come early, so the first question is small; a long hit still takes few round trips.
_FIRST_BATCH, _GROWTH, _LARGEST_BATCH = 32, 8, 8192


class Hit(NamedTuple):
    tokens: int = 0
    chunks: int = 0
    schema: int | None = None  # of the chain that hit


def lookup(engine: KeyEngine, store: Store, chains: Iterable[Keys | LegacyKeys]) -> Hit:
    """The longest hit of any chain, such as those of `engine.plan(request).reads`.

    A chunk counts only if every rank, layer and KV group has it. The first chain wins a tie.
    """
    best = Hit()
    for chain in chains:
        if not chain or (best.tokens and chain.spans[-1][1] <= best.tokens):
            continue
        chunks = _count_chunks(engine, store, chain)
        if chunks and (tokens := chain.spans[chunks - 1][1]) > best.tokens:
            best = Hit(tokens, chunks, chain.schema)
    return best


def _count_chunks(engine: KeyEngine, store: Store, chain: Keys | LegacyKeys) -> int:
    config = engine.config
    shards = chain.scope.world_size * (config.layers or 1) * config.kv_groups
    # One shard bounds the hit, so a miss does not pay for spelling every layer's names.
    first = chain.for_shard(0, 0 if config.layers else None, 0)
    names = first.texts() if config.target == "native" else engine.stored_names(first)
    bound = _count_leading(store, names)
    if shards == 1 or not bound:
        return bound
    names = engine.stored_names(_first_chunks(chain, bound), all_shards=True)
    return _count_leading(store, names) // shards


def _first_chunks(chain: Keys | LegacyKeys, count: int) -> Keys | LegacyKeys:
    spans = chain.spans[:count]
    if isinstance(chain, LegacyKeys):
        hashes = chain.hashes[:count]
        return LegacyKeys(chain.schema, chain.scope, hashes, spans, chain.packed_tokens)
    size = len(chain[0].digest)
    return Keys(chain.scope, size, chain.digests[: count * size], b"", spans, spans[-1][1])


def _count_leading(store: Store, names: list[str]) -> int:
    at, size = 0, _FIRST_BATCH
    while at < len(names):
        found = store.contains(names[at : at + size])
        if not all(found):
            return at + found.index(False)
        at, size = at + size, min(size * _GROWTH, _LARGEST_BATCH)
    return len(names)
