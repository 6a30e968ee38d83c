"""The longest cached prefix of a request."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from keyengine.config import Config
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError, RequestError, quote
from keyengine.key import KeyChain, end_of
from keyengine.stores.reader import StoreReader

# Most misses come early, so the first question is small; a long hit still takes few round trips.
_GROWTH = 8
_LARGEST_BATCH = 8192


class Hit(NamedTuple):
    """The longest cached prefix of a request, and the schema under which it was found."""

    tokens: int = 0
    chunks: int = 0
    schema: int | None = None  # of the chain that hit


def lookup(engine: KeyEngine, store: StoreReader, chains: Iterable[KeyChain]) -> Hit:
    """The longest hit of any chain, such as those of `engine.plan(request).reads`.

    Every rank, layer and KV group must have the chunks that it would load: all of them, or for a
    window or a state the last ones. The first chain wins a tie.
    """
    if not (hasattr(engine, "stored_names") and hasattr(store, "contains")):
        raise ConfigError("lookup takes a KeyEngine and then a store, such as open_store gives")
    best = Hit()
    for chain in _checked(chains):
        if not chain or (best.tokens and end_of(chain.spans) <= best.tokens):
            continue
        chunks = _count_chunks(engine, store, chain)
        tokens = end_of(chain.spans[:chunks]) if chunks else 0
        if tokens > best.tokens:
            best = Hit(tokens, chunks, chain.schema)
    return best


def _checked(chains: Iterable[KeyChain]) -> Iterator[KeyChain]:
    if not isinstance(chains, Iterable) or hasattr(chains, "shape"):
        raise RequestError(f"chains is {quote(chains)}; pass a list of chains, such as plan.reads")
    for chain in chains:
        if hasattr(chain, "texts"):
            yield chain
        elif hasattr(chain, "shape") or chain:  # None or an empty list is no hit
            raise RequestError(f"chains holds {quote(chain)}; pass whole chains, such as Keys")


def _count_chunks(engine: KeyEngine, store: StoreReader, chain: KeyChain) -> int:
    config = engine.config
    needs = _trailing_chunks(config)
    if any(needs):
        return _count_with_windows(engine, store, chain, needs)
    shards = chain.scope.world_size * (config.layers or 1) * config.kv_groups
    # One shard bounds the hit, so a miss does not pay for spelling every layer's names.
    first = chain.for_shard(0, 0 if config.layers else None, 0)
    bound = _count_leading(store, engine.stored_names(first))
    if shards == 1 or not bound:
        return bound
    names = engine.stored_names(chain.prefix(bound), all_shards=True)
    return _count_leading(store, names) // shards


def _count_with_windows(
    engine: KeyEngine, store: StoreReader, chain: KeyChain, needs: list[int | None]
) -> int:
    """A longer prefix may hit where a shorter one does not, so all that could are asked for."""
    if None in needs:
        whole = chain.for_shard(0, 0 if engine.config.layers else None, needs.index(None))
        chain = chain.prefix(_count_leading(store, engine.stored_names(whole)))
    if not chain:
        return 0
    names = engine.stored_names(chain, all_shards=True)
    shards = len(names) // len(chain)
    found: list[bool] = []
    for at in range(0, len(names), _LARGEST_BATCH):
        found += store.contains(names[at : at + _LARGEST_BATCH])
    runs = [0] * len(needs)  # for each group, the chunks in a row that it has, up to this one
    longest = 0
    for count in range(1, len(chain) + 1):
        of_chunk = found[(count - 1) * shards : count * shards]
        runs = [
            run + 1 if all(of_chunk[group :: len(needs)]) else 0 for group, run in enumerate(runs)
        ]
        if all(run >= min(need or count, count) for run, need in zip(runs, needs, strict=True)):
            longest = count
    return longest


def _trailing_chunks(config: Config) -> list[int | None]:
    """For each described KV group, how many of a hit's last chunks it loads. None is all."""

    def of_group(kept: int | str) -> int | None:
        if isinstance(kept, int):
            return -(-kept // config.chunk_size)
        return 1 if kept == "state" else None

    return list(map(of_group, config.kv_group_keeps))


def _count_leading(store: StoreReader, names: list[str]) -> int:
    at = 0
    size = getattr(store, "first_batch", StoreReader.first_batch)  # it may be no subclass
    while at < len(names):
        found = store.contains(names[at : at + size])
        if not all(found):
            return at + found.index(False)
        at = at + size
        size = min(size * _GROWTH, _LARGEST_BATCH)
    return len(names)
