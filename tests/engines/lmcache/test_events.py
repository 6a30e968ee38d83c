# ruff: noqa: F401, F811 (fixtures are imported by name)
"""LMCache's tier on vLLM's event stream, as real servers and back ends store and evict."""

import pytest

from engines.lmcache.fixtures import cold, folder, mp_server, path, start
from engines.lmcache.hybrid_rig import HybridEngine
from engines.lmcache.rig import CHUNK, check, prompt, text
from engines.lmcache.tier_rig import (
    SMALL_GB,
    Listener,
    crowd_out,
    reporting_server,
    start_small,
    with_events,
)
from engines.vllm.builders import RELEASE, lora_request, write_adapter

on_mp = pytest.mark.parametrize("path", ["mp"])
in_process = pytest.mark.parametrize("path", ["inprocess"])
from_0_32 = pytest.mark.skipif(RELEASE < (0, 32), reason="vLLM hides its blocks from a connector")
KEYED = {"scheduler_cls": "keyengine.adapters.vllm.scheduler.KeyedScheduler"}


@pytest.fixture(autouse=True)
def _needs_reports_from_workers(request):
    if RELEASE < (0, 20) and "inprocess" in request.node.name:
        pytest.skip("the rig's driver of this release carries no worker's report")


def run_until_announced(engine, listener, request, tokens, **how):
    engine.run(request, **how)
    engine.drain(until=lambda: listener.tokens_held(request) == tokens)


@pytest.mark.parametrize("scheduler", [{}, KEYED], ids=["stock", "keyed"])
def test_a_stored_block_is_described_as_vllm_describes_it(start_small, tmp_path, scheduler):
    lora = lora_request("sql", write_adapter(tmp_path / "a", "a"))
    engine = start_small(scheduler=scheduler)
    listener = Listener(engine)
    request = prompt(20, ("a", 30), 5, ("b", 40), 25, cache_salt="acme")
    run_until_announced(engine, listener, request, 96, lora=lora)
    ours, theirs = listener.blocks["CPU"], listener.blocks["GPU"]
    assert (len(ours), len(theirs)) == (6, 7)
    assert ours == {name: theirs[name] for name in ours}
    assert {said["lora_name"] for said in ours.values()} == {"sql"}
    assert all(said["extra_keys"] for said in ours.values())


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("mp", {}),
        ("mp", {"keyengine.config": {"phase": "legacy"}}),
        ("inprocess", {"lmcache.enable_kv_events": True}),
        ("inprocess", {"lmcache.use_layerwise": True, "lmcache.max_local_cpu_size": 2 * SMALL_GB}),
    ],
)
def test_an_evicted_chunk_is_withdrawn(start_small, options):
    engine = start_small(options)
    listener = Listener(engine)
    request = prompt(100)
    run_until_announced(engine, listener, request, 96)
    names = set(listener.blocks["CPU"])
    crowd_out(engine, lambda: names.isdisjoint(listener.blocks["CPU"]))
    assert {event.medium for event in listener.removals} >= {"CPU"}
    if engine.lmcache:
        assert not list(engine.lmcache.get_kv_events())


@in_process
def test_what_is_announced_is_exactly_what_hits(start_small, cold):
    engine = start_small({"lmcache.max_local_cpu_size": SMALL_GB / 4}, blocks=40)
    listener = Listener(engine)
    openings = [text(40), text(64)]
    requests = [prompt(openings[number % 2], 140) for number in range(12)]
    outcomes = set()
    for request in [*requests, *reversed(requests)]:
        engine.scheduler.kv_cache_manager.block_pool.cached_block_hash_to_block._cache.clear()
        announced = listener.tokens_held(request)
        whole_chunks = announced - announced % CHUNK
        assert check(engine, cold, request) == whole_chunks
        outcomes.add(whole_chunks)
    assert {0, 32, 64, 160, 192} <= outcomes


@in_process
def test_the_local_disk_is_a_tier_of_its_own(start_small, tmp_path):
    disk = {"lmcache.local_disk": f"file://{tmp_path}/", "lmcache.max_local_disk_size": 0.05}
    engine = start_small(disk)
    listener = Listener(engine)
    request = prompt(100)
    run_until_announced(engine, listener, request, 96)
    engine.drain(until=lambda: listener.tokens_held(request, "STORAGE") == 96)
    crowd_out(engine, lambda: not listener.tokens_held(request))
    assert listener.tokens_held(request, "STORAGE") == 96


@on_mp
def test_another_engine_s_chunks_are_announced_at_their_first_use(start_small, cold):
    request = prompt(100)
    start_small().run(request)
    engine = start_small()
    listener = Listener(engine)
    assert check(engine, cold, request) == 96
    engine.drain(until=lambda: listener.tokens_held(request) == 96)


@on_mp
@from_0_32
def test_an_engine_that_falls_idle_still_announces_its_last_store(start_small, monkeypatch):
    monkeypatch.setattr("keyengine.adapters.lmcache.mp_tier._REPORT_SECONDS", 30)  # a busy machine
    engine = start_small()
    listener = Listener(engine)
    request = prompt(100)
    engine.add(request)
    engine.drain(until=lambda: not engine.scheduler.has_requests())
    assert listener.tokens_held(request) == 96


def test_a_bypassed_request_is_not_announced_and_new_weights_withdraw_all(start_small):
    engine = start_small()
    listener = Listener(engine)
    refused = prompt(100, request_configs={"lmcache.unheard_of": 1})
    before, after = prompt(100), prompt(100)
    engine.run(refused)
    run_until_announced(engine, listener, before, 96)
    assert listener.tokens_held(refused) == 0
    engine.connector.adapter.set_weight_version("step-2")
    run_until_announced(engine, listener, after, 96)
    assert listener.tokens_held(before) == 0


@from_0_32
def test_a_reset_of_vllm_s_cache_leaves_the_tier_announced(start_small):
    engine = start_small()
    listener = Listener(engine)
    request = prompt(100)
    run_until_announced(engine, listener, request, 96)
    assert engine.scheduler.reset_prefix_cache()
    engine.step()
    assert [listener.tokens_held(request, medium) for medium in ("GPU", "CPU")] == [0, 96]


@on_mp
@from_0_32
def test_a_hybrid_model_announces_the_group_that_keeps_every_token(reporting_server, path):
    parts = with_events()["parts"]
    with HybridEngine((48, "all"), path, reporting_server.options, parts=parts) as engine:
        listener = Listener(engine)
        run_until_announced(engine, listener, prompt(100), 96)
    assert {said["group_idx"] for said in listener.blocks["CPU"].values()} == {1}


@on_mp
def test_a_server_that_restarts_has_its_chunks_withdrawn(start_small, reporting_server):
    engine = start_small()
    listener = Listener(engine)
    request = prompt(100)
    run_until_announced(engine, listener, request, 96)
    reporting_server.stop()
    reporting_server.start()
    engine.drain(until=lambda: not listener.blocks["CPU"])


@on_mp
@pytest.mark.parametrize("mode", ["engine_driven", "lmcache_driven"])
def test_with_a_silent_server_a_lookup_that_misses_withdraws(start, caplog, mode):
    engine = start({"lmcache.mp.mp_transfer_mode": mode}, **with_events())
    assert "reports no KV events" in caplog.text
    listener = Listener(engine)
    request = prompt(100)

    def lose_the_stores(step):
        orders = step.kv_connector_metadata
        orders.stores, orders.tickets = [], []

    engine.before_worker = lose_the_stores
    run_until_announced(engine, listener, request, 96)
    engine.run(request.replace(request_configs={"lmcache.skip_save": True}))
    assert listener.tokens_held(request) == 0


def test_without_an_event_config_the_connector_publishes_nothing(start):
    engine = start(prefix_caching=True)
    listener = Listener(engine)
    engine.run(prompt(100))
    assert not listener.blocks
