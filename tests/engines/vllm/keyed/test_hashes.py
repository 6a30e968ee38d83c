"""`KeyedScheduler` with no connector: vLLM's own cache and events, under keyengine's digests."""

import gc
import io
import logging
import re
import weakref

import pytest
from vllm.config import KVEventsConfig
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from engines.lmcache.rig import BLOCK, WrongKV, prompt, same, text
from engines.vllm.builders import IMAGE_TOKEN, content_id
from engines.vllm.keyed.harness import Stream, cold_run, digests, hit, keyed, stock
from keyengine import ConfigError, KeyEngine, Media, Request
from keyengine.adapters.vllm.scheduler import KeyedScheduler
from keyengine.logs import read_log

SHIFTED = {"mrope_position_delta": 5}


@pytest.fixture(scope="module", params=[False, True], ids=["sync", "async"])
def engine(request):
    return keyed(is_async=request.param)


def with_uuid(tokens, name="uuid:cat", **identity):
    return Request([*tokens, *[IMAGE_TOKEN] * 40, 7], [Media(name, len(tokens), 40)], **identity)


def test_it_is_asynchronous_where_vllm_s_own_would_be(engine):
    assert isinstance(engine.scheduler, KeyedScheduler)
    is_async = engine.config.scheduler_config.async_scheduling
    assert isinstance(engine.scheduler, AsyncScheduler) == is_async


def test_the_hashes_of_prompt_and_output_are_the_digests_and_hit(engine):
    asked = prompt(20, ("red", 30), 10, cache_salt="acme")
    built = engine.add(asked, max_tokens=40)
    engine.drain()
    whole = asked.replace(tokens=list(built.all_token_ids))
    assert built.block_hashes == digests(engine, whole) and len(built.block_hashes) == 6
    assert hit(engine, whole) == 96
    assert hit(engine, whole.replace(cache_salt="other")) == 0


def test_tags_keep_requests_apart_as_stock_s_hashes_do_not(engine):
    tokens = text(40)
    asked = [Request(tokens, tags={"user": user}) for user in "aba"]
    assert [hit(engine, request) for request in asked] == [0, 0, 32]
    control = stock()
    assert [hit(control, request) for request in asked] == [0, 32, 32]


def test_overlapping_media_gives_stock_a_wrong_hit_and_not_this(engine):
    """As with the sound of a video, whose tokens lie inside the span of its frames."""
    tokens = [*text(4), *[IMAGE_TOKEN] * 80, *text(4)]
    video = Media(content_id("video"), 4, 80)
    quiet, loud = (Request(tokens, [video, Media(content_id(name), 36, 10)]) for name in "ql")
    assert [hit(engine, request) for request in (quiet, loud, loud)] == [0, 32, 80]
    control = stock()
    hit(control, quiet)
    with pytest.raises(WrongKV):
        hit(control, loud)


def test_events_carry_the_digests_that_the_written_config_gives(tmp_path):
    events = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    options = {"keyengine.write_config": str(tmp_path / "blocks.toml")}
    asked = prompt(20, ("red", 30), 10)

    def published(engine):
        batches = []
        engine.scheduler.kv_event_publisher.publish = batches.append
        engine.run(asked)
        [stored] = [event for batch in batches for event in batch.events]
        assert list(stored.token_ids) == asked.tokens.tolist()[:48]
        return stored.block_hashes

    ours = published(keyed(options=options, parts={"kv_events_config": events}))
    keys = KeyEngine(tmp_path / "blocks.toml").keys(asked)
    assert ours == [maybe_convert_block_hash(key.digest) for key in keys]
    assert set(ours).isdisjoint(published(stock(parts={"kv_events_config": events})))


def test_options_do_not_rename_blocks(engine, tmp_path):
    logged = keyed(options={"keyengine.request_log": str(tmp_path / "log")})
    asked = prompt(40)
    assert digests(logged, asked) == digests(engine, asked)
    built = logged.add(asked, max_tokens=3)
    logged.drain()
    logged.scheduler.shutdown()
    [entry] = read_log(tmp_path / "log")
    assert entry.request.tokens.tolist() == list(built.all_token_ids)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keyengine.requst_log": "x"}, "request_log"),
        ({"keyengine.config": {"revison": "x"}}, "revision"),
        ({"keyengine.config": {"separator": [9]}}, "prefixes only"),
    ],
)
def test_a_bad_option_stops_the_start(options, message):
    with pytest.raises(ConfigError, match=message):
        keyed(options=options)


def test_a_refused_request_hits_nothing_and_leaves_nothing_to_hit(engine):
    warm, fresh = prompt(40), prompt(40)
    before = engine.scheduler.bypasses.get("refused_field", 0)
    hit(engine, warm)
    shifted = [request.replace(request_configs=SHIFTED) for request in (warm, fresh, fresh)]
    assert [hit(engine, request, max_tokens=20) for request in shifted] == [0, 0, 0]
    assert [hit(engine, request) for request in (fresh, fresh, warm)] == [0, 32, 32]
    assert engine.scheduler.bypasses["refused_field"] == before + 3


def test_a_bypass_is_logged_with_the_time_the_level_and_the_request_s_id(monkeypatch):
    logger, written = logging.getLogger("keyengine"), io.StringIO()
    monkeypatch.setattr(logger, "propagate", False)  # pytest listens at the root
    monkeypatch.setattr(logger, "handlers", [])
    of_vllm = logging.StreamHandler(written)
    of_vllm.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s"))
    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [of_vllm])
    keyed().run(prompt(40, request_configs=SHIFTED), request_id="chat-7")
    line = r"WARNING.*\d\d:\d\d:\d\d.*chat-7 bypasses.*refused_field.*mrope_position_delta"
    assert re.search(line, written.getvalue())


def test_a_uuid_hits_in_its_own_engine_and_is_shared_only_under_a_salt(engine):
    before, other = text(20), keyed()
    asked = [with_uuid(before, name) for name in ("uuid:cat", "uuid:cat", "uuid:dog")]
    assert [hit(engine, request) for request in asked] == [0, 48, 16]
    assert "untrusted_uuid" not in engine.scheduler.bypasses

    def blocks_in_common(request):
        ours, theirs = (each.add(request).block_hashes for each in (engine, other))
        engine.drain()
        return len(set(ours) & set(theirs))

    assert blocks_in_common(with_uuid(before)) == 1
    assert blocks_in_common(with_uuid(before, cache_salt="acme")) == 3


def test_a_preempted_request_hits_its_own_blocks():
    engine = keyed(blocks=14)
    asked = [prompt(60), prompt(60)]
    built = [engine.add(request, max_tokens=60) for request in asked]
    engine.drain()
    assert built[1].num_preemptions
    results = [engine.result(request) for request in built]
    for result, request in zip(results, asked, strict=True):
        same(result, cold_run(request, max_tokens=60))
    assert results[1].computed < 2 * 60 + 60


def test_a_finished_request_is_freed_without_the_collector(engine):
    gc.disable()
    try:
        alive = weakref.ref(engine.add(prompt(40)))
        engine.drain()
        assert alive() is None
    finally:
        gc.enable()


class TestStreaming:
    # With 4 tokens of output, the one that a part replaces is the last of a block.
    FIRST = 2 * BLOCK - 4

    def test_parts_and_their_media_get_the_digests_of_the_whole(self, engine):
        stream = Stream(engine, prompt(self.FIRST), max_tokens=4)
        stream.send(prompt(3, ("red", 30), 5))
        built = stream.built
        image = Media(content_id("red"), 2 * BLOCK + 2, 30)
        whole = Request(list(built.all_token_ids), [image])
        assert built.block_hashes == digests(engine, whole)
        stream.close()
        assert hit(engine, whole) == 64
        assert hit(engine, whole.replace(mm=[Media(content_id("blue"), image.offset, 30)])) == 32

    @pytest.mark.parametrize("change", [{"request_configs": SHIFTED}, {"tags": {"user": "b"}}])
    def test_a_refused_part_keeps_only_what_came_before_it(self, engine, change):
        stream = Stream(engine, prompt(self.FIRST), max_tokens=4)
        stream.send(prompt(40, **change))
        stream.close()
        assert hit(engine, Request(list(stream.built.all_token_ids))) == 16
