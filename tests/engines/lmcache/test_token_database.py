"""`KeyEngineTokenDatabase` in a real `LMCacheEngine`, with no vLLM connector."""

import pickle

import pytest
import torch

from engines.lmcache.rig import HEAD, LAYERS, CPUMover
from keyengine import ConfigError, IdentityError, Media, Request
from keyengine.adapters.lmcache import KeyedTokens, KeyEngineTokenDatabase, stock
from support import make_engine

SETTINGS = {"chunk_size": 8, "target": "lmcache-inprocess", "placeholder_token_ids": [9]}
KEYS = make_engine(**SETTINGS)
TOKENS = [1] * 10 + [9] * 10 + [2] * 6
METADATA = stock.LMCacheMetadata("org/vlm", 1, 1, 0, 0, torch.bfloat16, (LAYERS, 2, 8, 1, HEAD))


def lmcache_config(**settings):
    return stock.LMCacheEngineConfig.from_defaults(
        chunk_size=8, max_local_cpu_size=0.01, **settings
    )


def showing(image):
    return KeyedTokens(TOKENS, KEYS.keys(Request(TOKENS, [Media(image, 10, 10)])))


def paged(fill):
    caches = [fill(26, 2, HEAD).to(torch.bfloat16) for _ in range(LAYERS)]
    return {"kvcaches": caches, "slot_mapping": torch.arange(26), "vllm_cached_tokens": 0}


@pytest.fixture(scope="module")
def cache():
    config = lmcache_config()
    database = KeyEngineTokenDatabase(KEYS, config, METADATA)
    engine = stock.LMCacheEngine(config, METADATA, database, CPUMover(False), None, None)
    engine.post_init()
    yield engine
    engine.close()


def test_store_lookup_and_retrieve_follow_the_keys(cache):
    stored, loaded = paged(torch.randn), paged(torch.zeros)
    cache.store(showing("red"), **stored)
    asked = [showing("red"), showing("blue"), showing("red")[:23], showing("red").copy()]
    assert [cache.lookup(pickle.loads(pickle.dumps(one))) for one in asked] == [24, 8, 16, 24]
    assert cache.retrieve(showing("red"), mask=torch.arange(26) >= 8, **loaded).sum() == 16
    for before, after in zip(stored["kvcaches"], loaded["kvcaches"], strict=True):
        assert torch.equal(before[8:24], after[8:24]) and not after[:8].any()


def test_plain_tokens_are_text_with_tags_and_have_keyengine_s_names(cache):
    tagged, tokens = {"lmcache.tag.team": "a@b"}, list(range(100, 126))
    found = cache.token_database.process_tokens(torch.tensor(tokens), request_configs=tagged)
    names = KEYS.stored_names(KEYS.keys(Request(tokens, tags={"team": "a@b"})))
    assert [key.to_string() for _, _, key in found] == names


def test_tokens_that_lost_their_keys_and_foreign_hashes_are_refused(cache):
    with pytest.raises(IdentityError, match="placeholder"):
        cache.lookup(list(showing("red")))
    with pytest.raises(IdentityError, match="pass KeyedTokens"):
        cache.lookup(hashes=[1], offsets=[8])


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ({"chunk_size": 16}, {}, "chunk_size = 16"),
        ({"target": "native"}, {}, "needs 'lmcache-inprocess'"),
        ({"kv_dtype": "float16"}, {}, "kv_dtype"),
        ({}, {"save_unfull_chunk": True}, "partial_chunks"),
        ({}, {"enable_blending": True}, "enable_blending"),
    ],
)
def test_settings_that_disagree_are_refused(ours, theirs, message):
    with pytest.raises(ConfigError, match=message):
        KeyEngineTokenDatabase(make_engine(**SETTINGS | ours), lmcache_config(**theirs), METADATA)


@pytest.mark.parametrize(("stated", "warns"), [({}, True), ({"lmcache.remote_serde": "cg"}, False)])
def test_a_lossy_serde_that_the_config_does_not_name_is_warned_of(caplog, stated, warns):
    config = lmcache_config(remote_url="fs://127.0.0.1:0/store", remote_serde="cachegen")
    KeyEngineTokenDatabase(make_engine(**SETTINGS, namespace=stated), config, METADATA)
    assert ("lmcache.remote_serde changes the stored KV" in caplog.text) == warns
