# ruff: noqa: F401, F811 (fixtures are imported by name)
"""A load can fail after its lookup hit. No KV that stands on the gap may be served or stored."""

import pytest
from vllm.v1.request import RequestStatus

from engines.lmcache.fixtures import cold, folder, mp_server, path, start, wait_for_store
from engines.lmcache.rig import Engine, check, prompt, same, text
from keyengine import Request
from keyengine.stores import open_store
from support import ROOT

in_process = pytest.mark.parametrize("path", ["inprocess"])
AS_SERVED = {"prefix_caching": True, "scheduler": {"async_scheduling": True}}
NO_MEMORY = {"lmcache.local_cpu": False}
LAYERWISE = {"lmcache.use_layerwise": True}
EXAMPLE = {"kv_connector": "DirectoryConnector", "kv_connector_module_path": "directory_connector"}


def at_next_load(engine, action):
    """Calls `action` with the step's loads, between their lookup and their copy."""

    def once(step):
        if step.kv_connector_metadata.loads:
            engine.before_worker = None
            action(step.kv_connector_metadata.loads)

    engine.before_worker = once


def evict(engine, folder, names):
    def delete(loads):
        with open_store(folder) as store:
            store.delete(store.find(names))

    def ask_for_others(loads):
        absent = engine.connector.adapter.engine.keys(prompt(200))
        loads[:] = [load._replace(keys=absent) for load in loads]

    # A server has locked the entries, so ask it for some that it never had.
    at_next_load(engine, ask_for_others if engine.path == "mp" else delete)


def stored(engine, folder, tokens):
    engine.run(Request(tokens))
    return wait_for_store(engine, folder, Request(tokens))


def run_with_a_late_neighbour(engine, cold, opening, *, aborts=False):
    """The neighbour comes after the load, and before the scheduler hears how it went."""
    requests = [Request(opening + text(10)), Request(opening + text(90))]
    first = engine.add(requests[0])
    engine.drain(until=lambda: engine.before_worker is None)
    if aborts:
        engine.scheduler.finish_requests(first.request_id, RequestStatus.FINISHED_ABORTED)
    neighbour = engine.add(requests[1])
    engine.drain()
    engine.flush()
    same(engine.result(neighbour), cold.run(requests[1]))
    if not aborts:
        same(engine.result(first), cold.run(requests[0]))
    return requests[1]


def test_a_load_that_fails_is_recomputed_and_spoils_no_entry(start, cold, folder):
    engine, opening = start(NO_MEMORY), text(70)
    evict(engine, folder, stored(engine, folder, opening))
    longer = Request(opening + text(70))
    assert check(engine, cold, longer) == 0
    engine.flush()
    assert check(engine, cold, longer) == 128


@pytest.mark.parametrize("aborts", [False, True])
def test_a_neighbour_does_not_compute_on_the_gap(start, cold, folder, aborts):
    opening, engine = text(70), start(NO_MEMORY, **AS_SERVED)
    evict(engine, folder, stored(start(), folder, opening))
    neighbour = run_with_a_late_neighbour(engine, cold, opening, aborts=aborts)
    assert check(start(), cold, neighbour) == 159


@pytest.mark.parametrize("aborts", [False, True])
def test_nor_does_one_under_the_example_connector(cold, tmp_path, monkeypatch, aborts):
    monkeypatch.syspath_prepend(ROOT / "examples/vllm_connector")
    opening, store = text(70), {"store": str(tmp_path)}
    reader = Engine("example", store, transfer=EXAMPLE)
    engine = Engine("example", store, transfer=EXAMPLE, **AS_SERVED)
    evict(engine, tmp_path, stored(reader, tmp_path, opening))
    neighbour = run_with_a_late_neighbour(engine, cold, opening, aborts=aborts)
    assert check(reader, cold, neighbour) == 144


@in_process
@pytest.mark.parametrize(("lost", "hit"), [(None, 64), (0, 0), (1, 32)])
def test_one_rank_s_failure_stops_every_rank(start, folder, lost, hit):
    engine, cold, opening = start(NO_MEMORY, ranks=2), Engine(ranks=2), text(70)
    names = stored(engine, folder, opening)
    of_rank_1 = [name for name in names if name.split("@")[2] == "1"]
    evict(engine, folder, [] if lost is None else [of_rank_1[lost]])
    longer = Request(opening + text(70))
    assert check(engine, cold, longer) == hit
    engine.run(Request(opening))
    engine.flush()
    assert check(engine, cold, longer) == 128


@in_process
@pytest.mark.parametrize("role", ["kv_both", "kv_producer"])
@pytest.mark.parametrize(
    ("chunks", "layers", "hit"), [([], [], 64), ([0, 1], [0, 1], 0), ([1], [0], 32), ([1], [1], 32)]
)
def test_a_layer_that_is_lost_is_recomputed(start, cold, folder, role, chunks, layers, hit):
    engine, opening = start(NO_MEMORY | LAYERWISE, transfer={"kv_role": role}), text(70)
    names = stored(engine, folder, opening)
    by_layer = [[name for name in names if name.endswith(f"@{layer}")] for layer in layers]
    evict(engine, folder, [of_layer[chunk] for of_layer in by_layer for chunk in chunks])
    longer = Request(opening + text(70))
    assert check(engine, cold, longer) == hit
    engine.flush()
    assert check(engine, cold, longer) >= 32


@in_process
def test_a_lost_tail_is_noticed_though_the_load_starts_inside_a_chunk(start, cold, folder):
    options, tokens = NO_MEMORY | {"lmcache.save_unfull_chunk": True}, text(42)
    engine = start(options, prefix_caching=True)
    engine.run(Request(tokens[:17], request_configs={"lmcache.skip_save": True}))
    evict(engine, folder, stored(start(options), folder, tokens)[1:])
    assert check(engine, cold, Request(tokens)) == 32


@in_process
def test_a_back_end_that_raises_fails_only_that_load(start, cold, folder, monkeypatch):
    engine, tokens = start(NO_MEMORY), text(70)
    stored(engine, folder, tokens)

    def broken(*arguments, **options):
        raise OSError("the disk is gone")

    monkeypatch.setattr(engine.lmcache.storage_manager, "batched_get", broken)
    assert check(engine, cold, Request(tokens)) == 0


def test_a_failed_load_does_not_fail_those_who_share_its_first_chunk(start, cold, folder):
    engine = start(NO_MEMORY, prefix_caching=True, transfer={"kv_load_failure_policy": "fail"})
    tokens = text(70)
    bystander = engine.add(Request(tokens[:17]), max_tokens=200)
    engine.drain(until=lambda: bystander.num_output_tokens)
    evict(engine, folder, stored(start(), folder, tokens))
    unlucky = engine.add(Request(tokens))
    engine.drain()
    assert unlucky.status == RequestStatus.FINISHED_ERROR
    same(engine.result(bystander), cold.run(Request(tokens[:17]), max_tokens=200))


@pytest.mark.parametrize("path", ["mp"])
@pytest.mark.parametrize("is_foreign", [True, False])
def test_nothing_is_stored_on_what_another_connector_loaded(
    start, cold, mp_server, tmp_path, monkeypatch, is_foreign
):
    monkeypatch.syspath_prepend(ROOT / "examples/vllm_connector")
    opening, store = text(70), {"store": str(tmp_path)}
    ours = {
        "kv_connector": "KeyEngineMPConnector",
        "kv_connector_module_path": "keyengine.adapters.lmcache",
        "kv_connector_extra_config": mp_server.options,
    }
    both = [EXAMPLE | {"kv_connector_extra_config": store}, ours]
    options = {"connectors": [each | {"kv_role": "kv_both"} for each in both]}
    multi = {"kv_connector": "MultiConnector", "kv_connector_module_path": None}
    if is_foreign:
        Engine("example", store, transfer=EXAMPLE).run(Request(opening))
    requests = [Request(opening + text(30)), Request(opening + text(70)), prompt(200)]
    # The last request takes over the others' blocks.
    with Engine("multi", options, transfer=multi, prefix_caching=True, blocks=14) as engine:
        assert [check(engine, cold, one) for one in requests] == [64 * is_foreign, 64, 0]
        requests.append(Request(requests[-1].tokens.tolist()[:100] + text(40)))
        assert check(engine, cold, requests[-1]) == 96
        bypasses = engine.connector._connectors[1].adapter.bypasses
    assert bypasses == ({"foreign_kv": 2} if is_foreign else {})
    reader = start(transfer={"kv_role": "kv_consumer"})
    hits = [check(reader, cold, one) for one in requests]
    assert hits == ([0, 0, 192, 128] if is_foreign else [96, 128, 192, 128])
