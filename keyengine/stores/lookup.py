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
        spans = chain.spans
        if not spans or spans[-1][1] <= best.tokens:
            continue
        names = engine.stored_names(chain, all_shards=True)
        chunks = _count_leading(store, names) // (len(names) // len(spans))
        if chunks and spans[chunks - 1][1] > best.tokens:
            best = Hit(spans[chunks - 1][1], chunks, chain.schema)
    return best


def _count_leading(store: Store, names: list[str]) -> int:
    at, size = 0, _FIRST_BATCH
    while at < len(names):
        found = store.contains(names[at : at + size])
        if not all(found):
            return at + found.index(False)
        at, size = at + size, min(size * _GROWTH, _LARGEST_BATCH)
    return len(names)
