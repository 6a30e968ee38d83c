# ruff: noqa: F401, F811 (fixtures are imported by name)
"""The shipped connectors, scheduler's and worker's side, beyond the acceptance matrix."""

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.request import RequestStatus

from engines.lmcache.fixtures import cold, folder, mp_server, path, start, wait_for_store
from engines.lmcache.rig import (
    WrongKV,
    check,
    engine_config,
    join_process_group,
    kv_cache_config,
    prompt,
    same,
    text,
)
from engines.vllm.builders import lora_request, write_adapter
from keyengine import ConfigError, Media, Request
from support import json_lines, run_cli

in_process = pytest.mark.parametrize("path", ["inprocess"])


def test_stock_lmcache_gives_one_adapter_s_kv_to_another(start, cold, tmp_path):
    a, b = (lora_request(name, write_adapter(tmp_path / name, name)) for name in "ab")
    stock, request = start(stock=True), prompt(70)
    assert check(stock, cold, request, lora=a) == 0
    with pytest.raises(WrongKV):
        check(stock, cold, request, lora=b)


def test_the_command_line_sees_what_a_connector_wrote(start, folder, tmp_path):
    log, config = tmp_path / "log", tmp_path / "keyengine.toml"
    lora = lora_request("a", write_adapter(tmp_path / "a", "a"))
    engine = start({"keyengine.request_log": str(log), "keyengine.write_config": str(config)})
    engine.run(prompt(70), lora=lora)
    last = prompt(10, ("a", 60), 30, cache_salt="a/b", tags={"team": "x@y"})
    engine.run(last)
    wait_for_store(engine, folder, last)
    engine.connector.adapter.close()
    answers = run_cli("lookup", log, "--config", config, "--store", folder, "--json").stdout
    assert [answer["hit_tokens"] for answer in json_lines(answers)] == [64, 96]


def test_tags_and_embeddings_keep_requests_apart(start, cold):
    engine, request = start(), prompt(70)
    tagged = [request.replace(tags=tags) for tags in ({"a": "1"}, {"a": "2"}, {}, {"a": "1"})]
    assert [check(engine, cold, one) for one in tagged] == [0, 0, 0, 64]
    blank, rows = Request([0] * 70), torch.randn(2, 70, 4)
    assert [check(engine, cold, blank, embeds=rows[which]) for which in (0, 1, 0)] == [0, 0, 64]


def test_a_refused_request_runs_uncached_beside_the_others(start, cold):
    engine, fine = start(), prompt(70)
    refused = fine.replace(mm=[Media("uuid:1", 40, 8)])
    for hits in ([0, 0], [0, 64]):
        pairs = zip(engine.run_all([refused, fine]), cold.run_all([refused, fine]), strict=True)
        assert [same(*pair).hit for pair in pairs] == hits
    assert engine.connector.adapter.bypasses == {"untrusted_uuid": 2}


def test_a_hit_goes_on_from_vllm_s_own_prefix_cache(start, cold):
    opening = text(50)
    request = prompt(opening, ("a", 60), 30)
    writer, reader = start(), start(prefix_caching=True)
    reader.run(prompt(opening, 1, request_configs={"lmcache.skip_save": True}))
    writer.run(request)
    writer.flush()
    assert check(reader, cold, request) == 128


def test_streamed_parts_are_stored_with_their_media(start, cold):
    engine, opening, part = start(), prompt(40), text(10)
    whole = {}
    for image in "ab":
        session = engine.add(opening, resumable=True, max_tokens=3)
        engine.drain(until=lambda: engine.scheduler.num_waiting_for_streaming_input)
        kept = session.output_token_ids[:2]
        same_session = {"request_id": session.request_id, "resumable": True, "max_tokens": 3}
        engine.add(prompt(part, (image, 50)), **same_session)
        engine.drain(until=lambda: engine.scheduler.num_waiting_for_streaming_input)
        whole[image] = prompt(opening.tokens.tolist(), kept, part, (image, 50))
        assert engine.result(session).kv == cold.run(whole[image], max_tokens=3).kv
        engine.scheduler.finish_requests(session.request_id, RequestStatus.FINISHED_ABORTED)
        engine.drain()
    assert [check(engine, cold, request) for request in whole.values()] == [96, 96]


def test_async_scheduling_under_memory_pressure(start, cold, path):
    option = "lmcache.mp.save_decode_cache" if path == "mp" else "lmcache.save_decode_cache"
    limits = {"async_scheduling": True, "max_num_batched_tokens": 100}
    engine = start({option: True}, blocks=30, prefix_caching=True, scheduler=limits)
    opening, after = text(37), text(9)
    requests = [prompt(opening, (f"image {n % 5}", 50), after) for n in range(12)]
    expected = cold.run_all(requests, max_tokens=50)
    for _ in range(2):
        built = [engine.add(request, max_tokens=50) for request in requests]
        engine.drain()
        assert any(request.num_preemptions for request in built)
        for request, cold_result in zip(built, expected, strict=True):
            same(engine.result(request), cold_result)
    engine.flush()
    reader = start()
    for request, result in zip(requests[:5], expected, strict=False):
        continued = request.replace(tokens=request.tokens.tolist() + result.output)
        assert check(reader, cold, continued) == 128


def test_generated_tokens_are_stored_only_when_asked(start, cold, path):
    option = "lmcache.mp.save_decode_cache" if path == "mp" else "lmcache.save_decode_cache"
    for options, hit in (({}, 32), ({option: True}, 64)):
        engine, tokens = start(options), text(40)
        output = engine.run(Request(tokens), max_tokens=40).output
        assert check(engine, cold, Request(tokens + output)) == hit


def test_a_chunk_is_withheld_until_its_lookahead_is_known(start, cold, monkeypatch):
    monkeypatch.setattr("keyengine.adapters.vllm.namespace._lookahead", lambda config: 1)
    engine, tokens = start(), text(64)
    following = engine.run(Request(tokens), max_tokens=3).output
    assert check(engine, cold, Request(tokens + following)) == 64
    assert check(engine, cold, Request(tokens + text(3))) == 32


def test_an_adapter_reloaded_in_place_is_never_served_its_old_kv(start, cold, tmp_path):
    lora, request = lora_request("a", write_adapter(tmp_path / "a", "old")), prompt(70)
    engine = start()
    assert [check(engine, cold, request, lora=lora) for _ in range(2)] == [0, 64]
    write_adapter(tmp_path / "a", "new")
    for reloads in (False, True):  # vLLM may still hold the old weights, or have the new
        lora.load_inplace = reloads
        assert check(engine, cold, request, lora=lora) == 0
    assert engine.connector.adapter.bypasses == {"adapter_changed": 2}
    restarted = start()
    assert [check(restarted, cold, request, lora=lora) for _ in range(2)] == [0, 64]


def test_a_weight_update_moves_to_new_keys_and_back(start, cold, tmp_path):
    version, request = tmp_path / "version", prompt(70)
    version.write_text("base")
    engine = start({"keyengine.weight_version_file": str(version)})
    hits = []
    for name, weights in (("base", "base"), ("", "half way"), ("2", "second")):
        version.write_text(name)
        engine.weights = cold.weights = weights
        hits.append([check(engine, cold, request) for _ in range(2)])
    assert hits == [[0, 64], [0, 0], [0, 64]]
    version.write_text("base")
    engine.weights = cold.weights = "base"
    engine.run(prompt(40))  # an MP server learns a name in the step after its first use
    assert check(engine, cold, request) == 64


@in_process
@pytest.mark.parametrize(
    ("option", "hit"),
    [
        ({"lmcache.use_layerwise": True}, 96),
        ({"lmcache.enable_async_loading": True}, 96),
        ({"lmcache.save_unfull_chunk": True}, 99),
        ({"lmcache.min_retrieve_tokens": 97}, 0),
        ({"lmcache.max_tokens_per_load": 70}, 64),
        ({"skip_last_n_tokens": 40}, 32),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_lmcache_s_modes(start, cold, folder, option, hit):
    engine, before, after = start(option), text(20), text(20)
    red, blue = (prompt(before, (name, 60), after, cache_salt="s") for name in ("red", "blue"))
    assert [check(engine, cold, request) for request in (red, blue, red)] == [0, 0, hit]
    wait_for_store(engine, folder, blue)


@pytest.mark.parametrize("path", ["mp"])
def test_eager_prefetch_and_a_consumer_that_only_reads(start, cold):
    reader = start({"lmcache.mp.eager_prefetch": True}, transfer={"kv_role": "kv_consumer"})
    request = prompt(10, ("a", 60))
    assert [check(engine, cold, request) for engine in (reader, start(), reader)] == [0, 0, 64]


@in_process
def test_a_request_can_limit_what_it_stores(start, cold):
    engine = start({"lmcache.priority_limit": 1})
    for configs, priority, hit in (
        ({"lmcache.skip_save": True}, 0, 0),
        ({"lmcache.max_offload_tokens": 40}, 0, 32),
        ({}, 2, 0),
        ({}, 1, 64),
    ):
        request = prompt(70)
        engine.run(request.replace(request_configs=configs), priority=priority)
        assert check(engine, cold, request) == hit


def connect(config, role=KVConnectorRole.SCHEDULER, caches=None):
    return KVConnectorFactory.create_connector(config, role, caches or kv_cache_config(8))


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        ("inprocess", "lmcache.enable_blending", True),
        ("inprocess", "use_native", True),
        ("mp", "lmcache.mp.lazy_offload", True),  # with no prefix cache
        ("mp", "lmcache.mp.server_urls", "127.0.0.1:1,127.0.0.1:2"),
    ],
)
def test_an_unsupported_mode_stops_the_start(path, name, value):
    for role in KVConnectorRole:
        with pytest.raises(ConfigError, match=name.removeprefix("lmcache.")) as refusal:
            connect(engine_config(path, {name: value}), role)
        assert refusal.value.reason == "lmcache_mode"


def test_a_window_of_kv_stops_the_in_process_connector():
    caches = kv_cache_config(8, window=32)
    with pytest.raises(ConfigError, match="disable-hybrid-kv-cache-manager"):
        connect(engine_config("inprocess", {}), caches=caches)


def test_a_chunk_size_that_is_not_lmcache_s_stops_the_start(start):
    with pytest.raises(ConfigError, match="sets chunk_size to 64, but this engine has 32"):
        start(config={"chunk_size": 64})


def test_a_worker_whose_lmcache_did_not_start_says_so():
    config = engine_config("inprocess", {})
    join_process_group(config)
    with pytest.raises(ConfigError, match="on a CPU use KeyEngineMPConnector"):
        connect(config, KVConnectorRole.WORKER)


@pytest.mark.parametrize("path", ["inprocess"])
@pytest.mark.parametrize(("phase", "hit"), [("legacy", 0), ("native", 64)])
def test_a_tag_that_a_store_would_respell_gets_no_legacy_entry(start, cold, tmp_path, phase, hit):
    disk = {"lmcache.local_disk": f"file://{tmp_path}/disk/", "lmcache.max_local_disk_size": 0.05}
    engine = start(disk, {"phase": phase})
    plain = prompt(70, tags={"team": "a-b"})
    slashed = plain.replace(tags={"team": "a/b"})
    hits = [check(engine, cold, request) for request in (plain, slashed, slashed, plain)]
    assert hits == [0, 0, hit, 64]
    assert engine.connector.adapter.bypasses == ({} if hit else {"legacy_tags": 2})
