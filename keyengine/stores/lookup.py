"""The longest cached prefix of a request."""

from collections.abc import Iterable
from typing import NamedTuple

from keyengine.engine import KeyEngine
from keyengine.key import KeyChain, end_of
from keyengine.stores.reader import StoreReader

# Most misses come early, so the first question is small; a long hit still takes few round trips.
_FIRST_BATCH = 32
_GROWTH = 8
_LARGEST_BATCH = 8192


class Hit(NamedTuple):
    """The longest cached prefix of a request, and the schema under which it was found."""

    tokens: int = 0
    chunks: int = 0
    schema: int | None = None  # of the chain that hit


def lookup(engine: KeyEngine, store: StoreReader, chains: Iterable[KeyChain]) -> Hit:
    """The longest hit of any chain, such as those of `engine.plan(request).reads`.

    A chunk counts only if every rank, layer and KV group has it. The first chain wins a tie.
    """
    best = Hit()
    for chain in chains:
        if not chain or (best.tokens and end_of(chain.spans) <= best.tokens):
            continue
        chunks = _count_chunks(engine, store, chain)
        tokens = end_of(chain.spans[:chunks]) if chunks else 0
        if tokens > best.tokens:
            best = Hit(tokens, chunks, chain.schema)
    return best


def _count_chunks(engine: KeyEngine, store: StoreReader, chain: KeyChain) -> int:
    config = engine.config
    shards = chain.scope.world_size * (config.layers or 1) * config.kv_groups
    # One shard bounds the hit, so a miss does not pay for spelling every layer's names.
    first = chain.for_shard(0, 0 if config.layers else None, 0)
    bound = _count_leading(store, engine.stored_names(first))
    if shards == 1 or not bound:
        return bound
    names = engine.stored_names(chain.prefix(bound), all_shards=True)
    return _count_leading(store, names) // shards


def _count_leading(store: StoreReader, names: list[str]) -> int:
    at = 0
    size = _FIRST_BATCH
    while at < len(names):
        found = store.contains(names[at : at + size])
        if not all(found):
            return at + found.index(False)
        at = at + size
        size = min(size * _GROWTH, _LARGEST_BATCH)
    return len(names)
