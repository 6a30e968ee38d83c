"""`stores.lookup` asks one shard first. Its answer must be that of asking for every name."""

import random

import pytest

from keyengine import Request
from keyengine.stores import Hit, lookup
from support import make_engine

SEEDED = {"pythonhashseed": 0}


@pytest.mark.parametrize(
    "settings",
    [
        {"world_size": 2, "worker_id": 1, "layers": 2, "kv_groups": 2, "partial_chunks": True},
        {"layers": 1, "separator": [9, 10]},
        {"world_size": 2, "hash": "xxh3_128", "trusted_clients": True},
        {"world_size": 2, "layers": 2, "target": "lmcache-inprocess"},
        {"world_size": 2, "kv_groups": 2, "target": "lmcache-mp"},
        {"world_size": 2, "layers": 2, "phase": "legacy", "legacy": SEEDED},
        {"world_size": 2, "kv_groups": 2, "phase": "legacy", "legacy": {"path": "mp"}},
        {"phase": "legacy", "legacy": SEEDED},
    ],
)
def test_the_hit_ends_before_the_first_chunk_that_any_shard_lacks(store, settings):
    engine = make_engine(chunk_size=8, **settings)
    [chain] = engine.plan(Request(list(range(36)))).reads
    names = engine.stored_names(chain, all_shards=True)
    for name in names:
        store.put(name, b"kv")
    assert lookup(engine, store, [chain]) == Hit(chain.spans[-1][1], len(chain), chain.schema)
    for index in random.Random(0).sample(range(len(names)), min(len(names), 12)):
        store.delete(store.find([names[index]]))
        chunks = index // (len(names) // len(chain))
        expected = Hit(chain.spans[chunks - 1][1], chunks, chain.schema) if chunks else Hit()
        assert lookup(engine, store, [chain]) == expected
        store.put(names[index], b"kv")
