"""The lists that `Keys` makes without making key objects."""

import pytest

from keyengine import KeyEngine, Request, RequestError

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


@pytest.mark.parametrize("settings", [{}, {"separator": [9], "partial_chunks": False}])
def test_parts_of_a_chain_stay_as_they_were_taken(settings):
    engine = KeyEngine(CONFIG | settings)
    tokens = [1, 2, 3, 9] * 4 + [5, 6]
    tracker = engine.track(Request(tokens))
    keys = tracker.keys
    tracker.extend([7, 8, 9] * 10)
    at_once = engine.keys(Request(tokens))
    assert keys.for_shard(layer=1).digests == at_once.digests
    assert keys.for_shard(layer=1).spans == at_once.spans
    for count in range(len(keys) + 3):
        assert keys.digest_list(count) == [key.digest for key in at_once[count:]]
        assert list(keys.prefix(count)) == at_once[:count]
        assert keys.prefix(count).spans == at_once.spans[:count]


def test_a_start_before_the_first_key_is_refused():
    with pytest.raises(RequestError, match="start is -1"):
        KeyEngine(CONFIG).keys(Request(range(8))).digest_list(-1)
