"""Stored names are a released format. If one of these changes, stored caches miss."""

import random

import pytest

from keyengine import KeyFormatError, Request
from keyengine.legacy.lmcache_hash import chunk_hasher
from keyengine.stores import read_name
from keyengine.targets import lmcache_mp, reading, target_of
from support import make_engine

NAMES = {
    "native": (
        "ke2.c73f818835283a64.8b483eec2f72cb1102c26da5.d2eaf3cfd47f5384.2-1-_-1"
        "0.675e962f749ede2f68e58237513a8e9b6974bfbe91cc1db50fb4e0e4da83eedd"
    ),
    "lmcache-inprocess": (
        "ke2.c73f818835283a64.8b483eec2f72cb1102c26da5.d2eaf3cfd47f5384.10@2@1@"
        "675e962f749ede2f68e58237513a8e9b6974bfbe91cc1db50fb4e0e4da83eedd@bfloat16"
    ),
    "lmcache-mp": (
        "ke2.c73f818835283a64._.d2eaf3cfd47f5384@02010201@a@b192d69fea11084b5a8"
        "5d14c9bc66462191c964c1aa654c99996e565548a1a58@8b483eec2f72cb1102c26da5"
    ),
}


@pytest.mark.parametrize("target", NAMES)
def test_the_spelling_of_each_target(target):
    settings = {"chunk_size": 12, "world_size": 2, "worker_id": 1, "layout": {"order": "NHD"}}
    engine = make_engine(**settings, target=target)
    keys = engine.keys(Request(range(24), cache_salt="acme")).for_shard(group=10)
    assert engine.stored_names(keys)[1] == NAMES[target]


@pytest.mark.parametrize("target", NAMES)
def test_a_name_reads_back_with_its_group(target):
    scope = read_name(NAMES[target]).scope
    assert (scope.group, scope.worker_id, scope.world_size) == (10, 1, 2)


@pytest.mark.parametrize("target", NAMES)
@pytest.mark.parametrize("settings", [{}, {"hash": "xxh3_128", "trusted_clients": True}])
def test_a_whole_chain_is_spelled_as_each_of_its_keys(target, settings):
    engine = make_engine(**settings, chunk_size=9, target=target)
    keys = engine.keys(Request(range(9000), cache_salt="acme"))
    assert any(key.digest[0] == 0 for key in keys)  # in-process names drop leading zeros
    spelling = target_of(engine.config)
    expected = list(map(spelling.speller(keys.scope), spelling.hashes(keys)))
    assert engine.stored_names(keys) == expected
    assert engine.stored_names(keys.prefix(0)) == []


@pytest.mark.parametrize("chunk_size", [8, 11, 256])
def test_an_mp_name_is_the_server_s_hash_of_the_carrier_tokens(chunk_size):
    engine = make_engine(chunk_size=chunk_size, target="lmcache-mp", legacy={"path": "mp"})
    keys = engine.keys(Request(range(3 * chunk_size)))
    parent, step = chunk_hasher(engine.config.legacy)
    for key, name in zip(keys, engine.stored_names(keys), strict=True):
        parent = step(parent, (key.digest * chunk_size)[: 4 * chunk_size])
        assert name.endswith(f"@{parent.hex()}")


def test_layers_never_share_an_mp_name():
    engine = make_engine(chunk_size=8, target="lmcache-mp")
    keys = engine.keys(Request(range(8))).for_shard(layer=0)
    with pytest.raises(KeyFormatError, match="layer 0"):
        engine.stored_names(keys)
    with pytest.raises(KeyFormatError, match="layer 0"):
        lmcache_mp.address_of(keys, 8)


def test_the_quick_reading_of_a_name_is_the_full_one():
    rng = random.Random(0)
    models = ["m", "7", "a@b", "a@1", f"ke2.{'0' * 16}._._.3", f"ke3.{'0' * 16}"]
    numbers = ["0", "1", "1", "01", "99999", "100000", "01000100"]
    hashes = ["0", "5", "-a1", "-0", "0a", "A", "f" * 64, "f" * 65]
    dtypes = ["half", "half", "fp8_e4m3", "other", "ab" * 8]
    tails = ["", "", "@3", "@03", "@a%b", "@3@a%b"]
    spellings = set()
    for _ in range(30_000):
        parts = map(rng.choice, (models, numbers, numbers, hashes, dtypes))
        text = "@".join(parts) + rng.choice(tails)
        name = read_name(text)
        assert name == reading._read_lmcache_name(text), text
        spellings.add(name and name.spelling)
    assert spellings == {None, "lmcache-inprocess", "lmcache-mp"}


def test_a_scope_that_was_hashed_gives_its_shards_their_own_hash():
    scope = read_name("m@2@0@1@half").scope
    assert {scope: "first"}.get(scope.for_shard(1)) is None
    assert hash(scope.for_shard(1)) == hash(read_name("m@2@1@1@half").scope)
