# ruff: noqa: F401, F811 (fixtures are imported by name)
"""Hits that are checked against the model, under vLLM's real scheduler and through real LMCache.

The rig's `weights` are in no key, so an engine with other ones is a mislabelled checkpoint.
"""

import logging

import pytest
from vllm.v1.request import RequestStatus

from engines.lmcache.fixtures import cold, folder, mp_server, path, separating_server, start
from engines.lmcache.rig import CHUNK, Engine, WrongKV, check, prompt, same, text
from engines.lmcache.test_events import KEYED
from engines.lmcache.test_failed_loads import LAYERWISE, NO_MEMORY, evict, stored
from engines.lmcache.test_hybrid import PACKED, SEPARATE, WINDOWED, Site, cold_engine
from engines.lmcache.test_metrics import Frontend
from engines.lmcache.tier_rig import Listener, with_events
from engines.vllm.builders import RELEASE
from keyengine import Request
from keyengine.adapters.common.checks import FAILURES_TO_STOP
from keyengine.stores import open_store
from support import wait_until

if RELEASE < (0, 32):
    pytest.skip("earlier releases refuse the option", allow_module_level=True)

ALWAYS = {"keyengine.check_rate": 1}
# vLLM's own defaults on a GPU.
DEFAULTS = {
    "prefix_caching": True,
    "scheduler": {"async_scheduling": True},
    "transfer": {"kv_load_failure_policy": "fail"},
}
on_mp = pytest.mark.parametrize("path", ["mp"])
in_process = pytest.mark.parametrize("path", ["inprocess"])


def checker_of(engine):
    return engine.connector._planner._checker


def counts(engine):
    return dict(checker_of(engine).counts)


def pick(engine, place):
    """From now on the chunk at this place in a hit is the one that is checked."""
    checker_of(engine)._random.choice = lambda chunks: chunks[place]


def sample(engine, *, all_of_them):
    """For an engine with a rate between 0 and 1."""
    checker_of(engine).draw = lambda: 0.0 if all_of_them else 1.0


def forget(engine):
    engine.drain(until=engine.scheduler.reset_prefix_cache)


def plant(engine, *requests, weights="other"):
    """Stores their KV as `weights` compute it, and leaves none of it in vLLM's cache."""
    engine.weights = weights
    engine.run_all(requests)
    engine.flush()
    forget(engine)
    engine.weights = "base"


def entries(engine, folder, request):
    keys = engine.connector.adapter.engine
    with open_store(folder) as store:
        return list(map(store.get, keys.stored_names(keys.keys(request), all_shards=True)))


def answer(engine, cold, request, **how):
    """The KV and the output must be a cold run's."""
    return same(engine.run(request, **how), cold.run(request, **how))


def is_all_free(engine):
    engine.drain(until=lambda: not engine.connector.has_pending_push_work())
    pool = engine.scheduler.kv_cache_manager.block_pool
    return pool.get_num_free_blocks() == pool.num_gpu_blocks - 1


def until_it_runs(engine, request):
    """Its first step is in flight, and with async scheduling the verdict is still out."""
    engine.drain(until=lambda: request.status == RequestStatus.RUNNING)


def test_at_rate_0_nothing_is_added_and_a_wrong_hit_is_served(start, cold):
    engine, request = start({"keyengine.check_rate": 0}), prompt(100)
    assert type(engine.connector._planner).__name__ == "Planner" and engine.worker._prober is None
    assert "update_from_output" not in vars(engine.scheduler)
    plant(engine, request)
    with pytest.raises(WrongKV):
        check(engine, cold, request)


def test_an_honest_hit_is_cut_at_any_chunk_and_passes(start, cold):
    engine, request = start(ALWAYS), prompt(96)
    frontend = Frontend(engine)
    checker_of(engine)._random.seed(1)
    assert check(engine, cold, request) == 0
    hits = [check(engine, cold, request, max_tokens=2) for _ in range(12)]
    assert set(hits) == {31, 63, 95}
    assert frontend.value("checks_total", schema="2", result="passed") == 12
    assert frontend.value("checks_total", schema="2", result="failed") == 0
    assert frontend.value("check_distance_bucket", schema="2", le="1e-05") == 12
    assert frontend.hit_tokens()[2] == sum(hits)


@on_mp
def test_only_the_stated_share_is_checked(start, cold):
    engine, request = start({"keyengine.check_rate": 0.25}), prompt(40)
    checker_of(engine)._random.seed(1)
    engine.run(request)
    hits = [engine.run(request).hit for _ in range(40)]
    assert set(hits) == {31, 32} and 4 <= hits.count(31) == counts(engine)["passed"] <= 16


@pytest.mark.parametrize(
    ("path", "settings"),
    [
        ("inprocess", {}),
        ("inprocess", DEFAULTS),
        ("mp", DEFAULTS | {"ranks": 2}),
        ("mp", DEFAULTS | {"scheduler": KEYED | {"async_scheduling": True}}),
    ],
    ids=["plain", "defaults", "two ranks", "keyed"],
)
def test_a_wrong_hit_reaches_nobody(start, folder, caplog, settings):
    engine, opening = start(ALWAYS, **settings), text(100)
    cold = Engine(ranks=settings.get("ranks", 1))
    frontend = Frontend(engine)
    plant(engine, Request(opening))
    longer = Request(opening + text(70))
    wait_until(lambda: all(entries(engine, folder, Request(opening))), "the wrong entries")
    before = entries(engine, folder, longer)
    pick(engine, 1)
    with caplog.at_level(logging.ERROR, "keyengine"):
        answer(engine, cold, longer, max_tokens=5, request_id="victim")
    key = engine.connector.adapter.engine.keys(longer).texts()[1]
    assert "request victim failed its check" in caplog.text and key in caplog.text
    engine.flush()
    assert entries(engine, folder, longer) == before
    # With prefix caching this hit is vLLM's own, on what the first request computed anew.
    assert check(engine, cold, longer) == (160 if settings else 0)
    forget(engine)
    assert check(engine, cold, longer) == 0
    engine.flush()
    assert all(entry in entries(engine, folder, longer) for entry in filter(None, before))
    assert frontend.value("checks_total", schema="2", result="failed") == 1
    assert frontend.hit_tokens()[2] == 0 and engine.connector.adapter.bypasses["suspect_entry"]
    sound = prompt(70)
    plant(engine, sound, weights="base")
    assert check(engine, cold, sound) == 63 and is_all_free(engine)


@on_mp
@pytest.mark.parametrize("damage", [-3.0, float("nan"), float("inf")])
def test_one_layer_of_one_rank_fails_a_hit(start, damage):
    engine, request = start(ALWAYS, ranks=2), prompt(40)
    frontend = Frontend(engine)
    engine.run(request)

    def spoil(step):
        for new in step.scheduled_new_reqs:
            engine.before_worker = None
            list(engine.ranks[1].kv.values())[-1][new.block_ids[0][1], :, -1] = damage

    engine.before_worker = spoil
    assert answer(engine, Engine(ranks=2), request).computed == 9 + 40
    assert counts(engine) == {"failed": 1}
    assert 0 < frontend.value("check_distance_sum", schema="2") <= 10


@on_mp
def test_the_operator_sets_the_tolerance(start, cold):
    engine, request = start(ALWAYS | {"keyengine.check_tolerance": 50}), prompt(40)
    plant(engine, request)
    with pytest.raises(WrongKV):
        check(engine, cold, request)
    assert counts(engine) == {"passed": 1}


@on_mp
def test_no_neighbour_hits_the_blocks_or_hears_of_them_while_the_verdict_is_out(start, cold):
    engine, opening = start(ALWAYS, **DEFAULTS | with_events()), text(100)
    plant(start(), Request(opening))
    listener = Listener(engine)
    pick(engine, -1)
    requests = [Request(opening + text(40)), Request(opening + text(50))]
    built = [engine.add(requests[0], max_tokens=3)]

    def let_the_neighbour_in(step):
        if step.kv_connector_metadata.probes:
            engine.before_worker = None
            built.append(engine.add(requests[1], max_tokens=3))
            assert engine.scheduler.kv_cache_manager.get_computed_blocks(built[-1])[1] == 0

    engine.before_worker = let_the_neighbour_in
    engine.drain(until=lambda: counts(engine))
    assert listener.tokens_held(requests[0], "GPU") == len(listener.removals) == 0
    engine.drain()
    for each, request in zip(built, requests, strict=True):
        same(engine.result(each), cold.run(request, max_tokens=3))
    assert listener.tokens_held(requests[0]) == 0


@in_process  # where both loads are sure to end in one step
def test_a_failure_reaches_those_who_used_the_entries_unchecked(start, cold):
    engine = start({"keyengine.check_rate": 0.5}, **DEFAULTS | with_events())
    listener, opening = Listener(engine), text(100)
    plant(engine, Request(opening))
    engine.drain(until=lambda: listener.tokens_held(Request(opening)) == 96)
    # The first is not sampled, so vLLM caches its blocks at once.
    lots = iter([0.9, 0.0])
    checker_of(engine).draw = lambda: next(lots, 0.9)
    requests = [Request(opening + text(40)), Request(opening + text(50))]
    for result, request in zip(engine.run_all(requests, max_tokens=3), requests, strict=True):
        same(result, cold.run(request, max_tokens=3))
    assert counts(engine) == {"failed": 1} and listener.tokens_held(requests[0]) == 0
    assert check(engine, cold, requests[0]) == 128


@on_mp
def test_it_reaches_what_they_left_in_vllm_s_cache_and_those_who_hit_that(start, cold):
    engine = start({"keyengine.check_rate": 0.5}, **DEFAULTS)
    opening, branch = text(64), text(70)
    wrong, short = Request(opening + text(70)), Request(opening[:20])
    plant(engine, wrong)
    sample(engine, all_of_them=False)
    engine.run(Request(opening + branch, request_configs={"lmcache.skip_save": True}))
    running = engine.add(short, max_tokens=1000)
    until_it_runs(engine, running)
    sample(engine, all_of_them=True)
    engine.add(wrong)
    engine.drain(until=lambda: counts(engine))
    assert running.num_preemptions == 1
    engine.scheduler.finish_requests(running.request_id, RequestStatus.FINISHED_ABORTED)
    engine.drain()
    assert check(engine, cold, Request(opening + branch + text(40))) == 64


@on_mp
def test_it_reaches_the_copy_that_dual_made_of_a_legacy_entry(start, cold):
    old, opening = start(config={"phase": "legacy"}), text(64)
    wrong = Request(opening + text(70))
    plant(old, wrong)
    clean = {"clean_for": old.connector.adapter.engine.namespace_id}
    dual = start({"keyengine.legacy_check_rate": 0.5}, config={"phase": "dual", "legacy": clean})
    sample(dual, all_of_them=False)
    dual.run(Request(opening + text(3)))
    sample(dual, all_of_them=True)
    answer(dual, cold, wrong)
    assert check(dual, cold, wrong) == 0 and counts(dual) == {"failed": 1}


@pytest.mark.parametrize("weights", ["base", "other"])
@pytest.mark.parametrize("upset", ["abort", "preempt", "reset"])
@on_mp
def test_a_request_may_be_upset_while_its_verdict_is_out(start, cold, upset, weights):
    # A consumer's preemption would deliver the tokens that are in flight.
    role = {"kv_role": "kv_consumer" if upset == "preempt" else "kv_both"}
    engine, opening = start(ALWAYS, **DEFAULTS | {"transfer": role}), text(70)
    plant(start() if upset == "preempt" else engine, Request(opening), weights=weights)
    request = Request(opening + text(40))
    built = engine.add(request, max_tokens=4)
    until_it_runs(engine, built)
    scheduler = engine.scheduler
    if upset == "abort":
        scheduler.finish_requests(built.request_id, RequestStatus.FINISHED_ABORTED)
    elif upset == "preempt":
        scheduler._preempt_request(scheduler.running.pop(), 0.0)
    else:
        assert not scheduler.reset_prefix_cache()
    engine.drain()
    if upset != "abort":
        same(engine.result(built), cold.run(request, max_tokens=4))
    assert ("failed" in counts(engine)) == (weights == "other")
    answer(engine, cold, request)
    assert is_all_free(engine)


def test_many_requests_in_small_steps_with_little_room(start, cold):
    limits = {"async_scheduling": True, "max_num_batched_tokens": 50, "max_num_seqs": 8}
    engine = start(ALWAYS, blocks=30, **DEFAULTS | {"scheduler": limits})
    checker_of(engine)._random.seed(2)
    openings = [text(100) for _ in range(4)]
    plant(engine, *map(Request, openings[:2]))
    plant(engine, *map(Request, openings[2:]), weights="base")
    requests = [Request(opening + text(40)) for opening in openings * 3]
    for result, request in zip(engine.run_all(requests, max_tokens=30), requests, strict=True):
        same(result, cold.run(request, max_tokens=30))
    assert counts(engine).keys() == {"passed", "failed"} and is_all_free(engine)
    for request in requests[2:4]:
        forget(engine)
        pick(engine, -1)
        assert check(engine, cold, request) == 127


@pytest.mark.parametrize(
    ("path", "options"),
    [("mp", {}), ("mp", {"lmcache.mp.lazy_offload": True}), ("inprocess", LAYERWISE)],
)
def test_a_request_that_ends_with_its_verdict_is_stored_and_cached(start, cold, options):
    engine, opening = start(ALWAYS | options, prefix_caching=True), text(70)
    plant(
        start() if "lmcache.mp.lazy_offload" in options else engine,
        Request(opening),
        weights="base",
    )
    longer = Request(opening + text(70))
    pick(engine, -1)
    assert [check(engine, cold, longer) for _ in range(2)] == [63, 128]
    forget(engine)
    assert check(engine, cold, longer) == 127 and is_all_free(engine)


@on_mp
def test_a_chunk_with_an_image_is_cut_where_the_image_starts(start, cold):
    engine = start(ALWAYS, config={"producers": ["engines.lmcache.rig:Blind"]})
    pick(engine, -1)
    for before, token in [(35, 35), (48, 49)]:  # 48 is a block's first token
        parts = text(before), text(30)
        red, blue = (prompt(parts[0], (colour, 10), parts[1]) for colour in ("red", "blue"))
        assert [check(engine, cold, request) for request in (red, red, blue)] == [0, token, token]
    assert counts(engine) == {"passed": 2, "failed": 2}


@in_process
def test_what_arrives_of_a_failed_load_is_not_used_unchecked(start, cold, folder):
    engine, tokens = start(ALWAYS | NO_MEMORY), text(100)
    engine.weights = "other"
    evict(engine, folder, stored(engine, folder, tokens)[1:])
    engine.weights = "base"
    pick(engine, -1)
    assert check(engine, cold, Request(tokens)) == CHUNK
    assert counts(engine) == {"undecided": 1}


@on_mp
def test_repeated_failures_stop_the_namespace_loudly(start, cold, folder, caplog):
    engine, sound = start(ALWAYS), prompt(40)
    frontend = Frontend(engine)
    wrong = [prompt(40) for _ in range(FAILURES_TO_STOP)]
    plant(engine, *wrong)
    engine.run(sound)
    # Requests that meet one bad entry side by side count as one failure.
    engine.run_all([wrong[0]] * FAILURES_TO_STOP)
    for request in wrong[1:]:
        assert check(engine, cold, sound) == 31 and "keep failing" not in caplog.text
        answer(engine, cold, request)
    adapter = engine.connector.adapter
    namespace = adapter.engine.namespace_id
    [alarm] = [record for record in caplog.records if record.levelno == logging.CRITICAL]
    assert namespace in alarm.getMessage()
    assert frontend.value("check_stopped", schema="2", namespace=namespace) == 1
    new = prompt(40)
    assert [check(engine, cold, request) for request in (sound, new)] == [0, 0]
    assert adapter.bypasses["repeated_failures"] == 2
    wait_until(lambda: all(all(entries(engine, folder, each)) for each in wrong), "the entries")
    assert entries(engine, folder, new) == [None]
    adapter.set_weight_version("mended")
    engine.run(prompt(5))  # in which the server learns the new name
    assert [check(engine, cold, new) for _ in range(2)] == [0, 31]


def test_dual_checks_legacy_hits_before_it_stores_them_again(start, cold):
    native, old = start(), start(config={"phase": "legacy"})
    sound, *wrong = [prompt(70) for _ in range(FAILURES_TO_STOP + 1)]
    unread = prompt(70)
    plant(old, *wrong)
    plant(old, sound, unread, weights="base")
    clean = {"clean_for": native.connector.adapter.engine.namespace_id}
    dual = start({"keyengine.legacy_check_rate": 1}, config={"phase": "dual", "legacy": clean})
    frontend = Frontend(dual)
    pick(dual, -1)
    for request in (sound, *wrong):
        answer(dual, cold, request)
        dual.drain(until=lambda: not dual.connector.has_pending_push_work())
        dual.flush()
        assert check(native, cold, request) == 64
    assert frontend.value("checks_total", schema="1", result="passed") == 1
    assert frontend.value("checks_total", schema="1", result="failed") == FAILURES_TO_STOP
    # Schema 1 is out of use. Schema 2 goes on, at its own rate of 0.
    assert [check(dual, cold, request) for request in (unread, sound)] == [0, 64]


@pytest.mark.parametrize("mode", [PACKED, SEPARATE])
def test_windowed_groups_are_checked_at_any_chunk(request, mode):
    engine, cold = Site(request, mode).start(WINDOWED, ALWAYS), cold_engine(WINDOWED)
    sound, wrong = prompt(140), prompt(140)
    plant(engine, wrong)
    plant(engine, sound, weights="base")
    for place, token in [(0, 31), (-1, 127)]:
        pick(engine, place)
        assert same(engine.run_afresh(sound), cold.run_afresh(sound)).hit == token
    pick(engine, 0)
    same(engine.run_afresh(wrong, max_tokens=3), cold.run_afresh(wrong, max_tokens=3))
    assert counts(engine) == {"passed": 2, "failed": 1} and is_all_free(engine)


def test_a_recurrent_model_says_that_it_is_not_checked(request, caplog):
    engine, asked = Site(request, SEPARATE).start(("state", "all"), ALWAYS, step=32), prompt(70)
    assert "no hit of this model is checked" in caplog.text
    assert [engine.run_afresh(asked).hit for _ in range(2)] == [0, 64]
