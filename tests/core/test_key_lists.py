"""The lists that `Keys` makes without making key objects."""

import pytest

from keyengine import KeyEngine, Request

CONFIG = {"model": "m", "kv_dtype": "bfloat16", "chunk_size": 4, "partial_chunks": True}
HASHES = [{}, {"hash": "xxh3_128", "trusted_clients": True}]


@pytest.mark.parametrize("settings", HASHES)
@pytest.mark.parametrize("token_count", [0, 3, 4, 401])
def test_each_list_says_what_the_keys_say(settings, token_count):
    keys = KeyEngine(CONFIG | settings).keys(Request(range(token_count), cache_salt="é"))
    assert len(keys) == -(-token_count // 4)
    assert keys.digest_list() == [key.digest for key in keys]
    assert keys.event_hashes() == [int.from_bytes(key.digest) % 2**64 for key in keys]
    assert keys.texts() == [str(key) for key in keys]


def test_a_tracker_s_later_tokens_reach_no_list():
    engine = KeyEngine(CONFIG)
    tracker = engine.track(Request(range(10)))
    keys = tracker.keys
    tracker.extend(range(100))
    at_once = engine.keys(Request(range(10)))
    assert keys.digest_list() == at_once.digest_list()
    assert {type(digest) for digest in keys.digest_list()} == {bytes}
    assert keys.event_hashes() == at_once.event_hashes()
    assert keys.texts() == at_once.texts()
