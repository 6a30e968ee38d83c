import pickle
import re
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from keyengine import (
    CacheEngineKey,
    IdentityError,
    KeyFormatError,
    LoRA,
    Media,
    Request,
    RequestError,
)
from support import make_engine

IMAGE = 7
RICH = Request(
    range(1000), mm=[Media("a", 9, 300)], lora=LoRA("l", "d"), cache_salt="secret", tags={"t": 1}
)


def test_keys_are_a_sequence():
    keys = make_engine(partial_chunks=True).keys(RICH)
    assert keys.spans == [(0, 256), (256, 512), (512, 768), (768, 1000)]
    assert keys[-1] == keys[3] and keys[1:3] == [keys[1], keys[2]] and keys.index(keys[2]) == 2
    assert len(keys.digests) == 4 * 32 and len(set(keys)) == 4
    with pytest.raises(IndexError):
        keys[4]


def test_one_pass_serves_every_shard():
    keys = make_engine(world_size=4).keys(RICH)
    assert keys.for_shard(worker_id=3) == make_engine(world_size=4, worker_id=3).keys(RICH)
    shards = [(0, None, 0), (1, None, 0), (0, 0, 0), (0, 1, 0), (0, None, 1)]
    assert len({str(keys[0].for_shard(*shard)) for shard in shards}) == len(shards)
    with pytest.raises(KeyFormatError, match="worker_id is 4"):
        keys.for_shard(worker_id=4)


def test_the_longest_text_is_short_and_plain():
    engine = make_engine(model="模型/@ x", world_size=65535, worker_id=65534, layout={"a": 1})
    key = engine.keys(RICH)[0].for_shard(layer=65535, group=65535)
    assert re.fullmatch(r"[a-z0-9._-]{151}", str(key))
    assert CacheEngineKey.parse(str(key)) == key and hash(CacheEngineKey.parse(str(key))) == hash(
        key
    )


@pytest.mark.parametrize(
    "spoil",
    [
        str.upper,
        lambda text: text + "\n",
        lambda text: text[:-1],
        lambda text: text.replace(".1-0-", ".01-0-"),
        lambda text: text.replace(".1-0-", ".1-1-"),
        lambda text: text.replace(".1-0-", ".99999-0-"),
        lambda text: "org/vlm@1@0@abc@bfloat16",
        str.encode,
    ],
)
def test_only_a_key_s_exact_text_parses(spoil):
    with pytest.raises(KeyFormatError):
        CacheEngineKey.parse(spoil(str(make_engine().keys(RICH)[0])))


def test_engines_requests_and_keys_pickle():
    engine = make_engine(namespace={"a": [1]}, partial_chunks=True).derive(revision="r")
    keys = engine.keys(RICH)
    texts = keys.texts()
    engine2, request2, keys2, key2 = pickle.loads(pickle.dumps((engine, RICH, keys, keys[0])))
    assert request2 == RICH and keys2 == keys and key2 == keys[0]
    assert engine2.keys(request2).texts() == texts


def test_threads_share_an_engine():
    engine = make_engine()
    requests = [Request(range(n, n + 100_000), cache_salt=str(n)) for n in range(8)] * 8
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(engine.keys, requests)) == list(map(engine.keys, requests))


def test_a_later_edit_of_the_config_does_not_reach_the_engine():
    table = {"rope": {"factor": 2}}
    engine = make_engine(namespace=table)
    table["rope"]["factor"] = 4
    assert engine.derive().namespace_id == engine.namespace_id


def test_derive_merges_tables():
    derived = make_engine(namespace={"rope": 2, "weights": 1}).derive(namespace={"weights": 2})
    assert derived.namespace_id == make_engine(namespace={"rope": 2, "weights": 2}).namespace_id


def test_reprs_hold_no_salt():
    assert "secret" not in repr((RICH, make_engine().keys(RICH), make_engine().keys(RICH)[0]))


@pytest.mark.parametrize("chunk_size", [16, 256])
def test_keying_takes_at_most_8_bytes_a_token(chunk_size):
    engine, ids = make_engine(chunk_size=chunk_size), [5] * 1_000_000
    tracemalloc.start()
    digests = engine.keys(Request(ids)).digests
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(digests) == 32 * (len(ids) // chunk_size) and peak <= 8 * len(ids) + 4096


def test_importing_loads_no_heavy_package():
    heavy = {"torch", "numpy", "zmq", "redis", "vllm", "lmcache", "click", "rich", "PIL"}
    code = "import sys, keyengine; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    assert "keyengine.engine" in loaded and not heavy & set(loaded)


class TestPlaceholderGuard:
    engine = make_engine(chunk_size=2, placeholder_token_ids=[IMAGE, 8])

    @pytest.mark.parametrize(
        ("tokens", "spans", "message"),
        [
            ([1, IMAGE, IMAGE], [], r"tokens\[1\] is the placeholder 7"),
            ([IMAGE, IMAGE, 8], [(0, 2)], r"tokens\[2\] is the placeholder 8"),
            ([IMAGE, 1, IMAGE, 1, IMAGE], [(0, 1), (4, 1)], r"tokens\[2\]"),
            ([1, 2, 3], [(1, 2)], r"\[1, 3\) holds no placeholder"),
        ],
    )
    def test_refuses(self, tokens, spans, message):
        request = Request(tokens, mm=[Media("a", *span) for span in spans])
        for call in (self.engine.keys, self.engine.track, self.engine.plan):
            with pytest.raises(IdentityError, match=message):
                call(request)

    @pytest.mark.parametrize(
        ("tokens", "spans"),
        [
            ([1, 2, IMAGE, 3], [(1, 3)]),
            ([1, 2], [(1, 3)]),
            ([IMAGE, 8, IMAGE, IMAGE], [(0, 4), (1, 1)]),
            ([IMAGE << 8, 0], []),  # the placeholder's bytes, across two tokens
        ],
    )
    def test_accepts_without_changing_a_key(self, tokens, spans):
        request = Request(tokens, mm=[Media("a", *span) for span in spans])
        assert self.engine.keys(request) == make_engine(chunk_size=2).keys(request)

    def test_a_refused_extension_leaves_the_tracker_as_it_was(self):
        tracker = self.engine.track(Request([1, 2, 3], mm=[Media("a", 2, 2)]))
        for tokens, mm in (([4], []), ([IMAGE, IMAGE], []), ([IMAGE], [Media("uuid:1", 3, 1)])):
            with pytest.raises(IdentityError):
                tracker.extend(tokens, mm)
        tracker.extend([IMAGE])
        assert tracker.keys == self.engine.keys(Request([1, 2, 3, IMAGE], mm=[Media("a", 2, 2)]))


class TestTracker:
    def test_streamed_media_differ(self):
        engine = make_engine(chunk_size=4)
        a, b, again = (engine.track(Request([1, 2, 3, 4, 5])) for _ in range(3))
        for tracker, name in ((a, "A"), (b, "B"), (again, "A")):
            tracker.extend([IMAGE] * 3, mm=[Media(name, 5, 3)])
        assert a.keys == again.keys and a.keys[0] == b.keys[0] and a.keys[1] != b.keys[1]

    def test_cut_back_and_extended(self):
        engine = make_engine()
        tracker = engine.track(RICH.replace(mm=[Media("kept", 299, 9), Media("cut", 300, 9)]))
        tracker.truncate(300)
        tracker.extend([1] * 300)
        expected = RICH.replace(tokens=[*range(300), *[1] * 300], mm=[Media("kept", 299, 9)])
        assert tracker.request == expected and tracker.keys == engine.keys(expected)

    @pytest.mark.parametrize("count", [-1, 1001, 2.0])
    def test_a_cut_outside_the_tokens_is_refused(self, count):
        with pytest.raises(RequestError, match=str(count)):
            make_engine().track(RICH).truncate(count)

    def test_a_step_copies_nothing_that_grows_with_the_request(self):
        tracker = make_engine(chunk_size=16).track(Request([1] * 1_000_000))
        tracker.extend([1] * 16)  # the buffers make room once
        tracemalloc.start()
        for _ in range(64):
            tracker.extend([2])
            last = tracker.keys[-1]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 10_000 and last == make_engine(chunk_size=16).keys(tracker.request)[-1]
