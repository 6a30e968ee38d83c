# ruff: noqa: F401, F811 (fixtures are imported by name)
"""A lookup locks what it finds. However its request goes on, the lock must go."""

import uuid

import pytest
from vllm.v1.request import RequestStatus

from engines.lmcache.fixtures import cold, folder, mp_server, path, start, wait_for_store
from engines.lmcache.rig import CHUNK, check, prompt
from keyengine.adapters.lmcache import stock
from keyengine.adapters.lmcache.mp_lookups import wire_address
from keyengine.stores import open_store
from support import wait_until

LOOKS_UP_FROM_ANY_CHUNK = stock.release().numbers >= (0, 5, 7)
ASYNC = {"lmcache.enable_async_loading": True}
MODES = [
    ("mp", {}),
    ("mp", {"lmcache.mp.eager_prefetch": True}),
    ("inprocess", {}),
    ("inprocess", {"lmcache.use_layerwise": True}),
    ("inprocess", ASYNC),
    ("inprocess", ASYNC | {"lmcache.hit_miss_ratio": 0.01}),
]


@pytest.fixture(autouse=True)
def a_way_to_see_locks(path):
    if path == "mp" and stock.release().numbers < (0, 5, 6):
        pytest.skip("this server clears what is locked too")


def abort(engine, built):
    engine.scheduler.finish_requests(built.request_id, RequestStatus.FINISHED_ABORTED)


def a_plain_hit(engine, request):
    assert engine.run(request).hit >= 64


def prompt_logprobs(engine, request):
    assert engine.run(request, sampling={"prompt_logprobs": 1}).hit == 0


def an_abort_on_arrival(engine, request):
    abort(engine, engine.add(request))


def an_abort_during_the_lookup(engine, request):
    built = engine.add(request)
    engine.connector.get_num_new_matched_tokens(built, 0)
    abort(engine, built)


def an_abort_during_the_load(engine, request):
    built = engine.add(request)
    engine.before_worker = lambda step: step.kv_connector_metadata.loads and abort(engine, built)
    engine.drain()
    engine.before_worker = None


def an_abort_while_there_is_no_room(engine, request):
    running = engine.add(prompt(100), max_tokens=27)
    engine.drain(until=lambda: running.num_output_tokens)
    waiting = engine.add(request)
    engine.drain(until=lambda: running.num_output_tokens > 20)
    assert not waiting.num_computed_tokens
    abort(engine, waiting)


def a_hit_that_vllm_takes_only_in_part(engine, request):
    match = engine.connector.get_num_new_matched_tokens

    def capped(*arguments):
        tokens, waits = match(*arguments)
        return tokens and 32, waits

    engine.connector.get_num_new_matched_tokens = capped
    assert engine.run(request).hit == 32
    del engine.connector.get_num_new_matched_tokens


ENDINGS = [
    a_plain_hit,
    prompt_logprobs,
    an_abort_on_arrival,
    an_abort_during_the_lookup,
    an_abort_during_the_load,
    an_abort_while_there_is_no_room,
    a_hit_that_vllm_takes_only_in_part,
]


def is_free_in_process(engine):
    engine.step()
    memory = engine.lmcache.storage_manager.storage_backends["LocalCPUBackend"].hot_cache
    assert memory
    is_idle = not (engine.connector.has_pending_push_work() or engine.lmcache.lookup_pins)
    # The one hold that is left is the cache's own.
    return is_idle and all(not c.is_pinned and c.get_ref_count() == 1 for c in memory.values())


def is_free_on_the_server(engine, folder, request, names):
    """Clearing drops all that is not locked, so a chunk that still hits was left locked."""
    with open_store(folder) as store:
        store.delete(entry for entry in store.find(names) if entry)
    [server] = engine.connector._clients
    under_way = server._lookups if LOOKS_UP_FROM_ANY_CHUNK else server._pending_lookups
    server.reset_cache()
    return not under_way and not any(locked_chunks(engine, request))


def locked_chunks(engine, request):
    """Asks for each by itself where it can: one lookup stops at the first chunk that is gone."""
    [server] = engine.connector._clients
    address = wire_address(engine.connector.adapter.engine.keys(request), CHUNK)
    for first in range(0, len(request.tokens) - CHUNK + 1, CHUNK):
        session = uuid.uuid4().hex
        start = {"start": first} if LOOKS_UP_FROM_ANY_CHUNK else {}
        server.maybe_submit_lookup_request(session, address.tokens, address.salt, **start)
        wait_until(lambda: server.check_lookup_result(session) is not None, "a lookup")  # noqa: B023
        hit = server.check_lookup_result(session)
        server.free_lookup_locks(address.tokens, start.get("start", 0), hit, session, address.salt)
        server.cleanup_lookup_result(session)
        yield hit > first


def wait_until_free(engine, folder, request, names, what):
    if engine.path == "mp":
        wait_until(lambda: is_free_on_the_server(engine, folder, request, names), what, 10)
    else:
        wait_until(lambda: is_free_in_process(engine), what, 10)


@pytest.mark.parametrize(("path", "options"), MODES, ids=str)
def test_no_lock_outlives_its_request(start, folder, options):
    engine = start(options, blocks=9)
    for ending in ENDINGS:
        request = prompt(100)
        engine.run(request)
        names = wait_for_store(engine, folder, request)
        ending(engine, request)
        engine.drain()
        wait_until_free(engine, folder, request, names, f"the locks after {ending.__name__}")


def test_a_hit_that_vllm_s_own_cache_makes_needless_is_unlocked(start, folder):
    engine, request = start(prefix_caching=True), prompt(100)
    engine.run(request)
    names = wait_for_store(engine, folder, request)
    assert engine.run(request).hit == 96
    wait_until_free(engine, folder, request, names, "the locks")


def test_the_check_sees_a_lock_that_is_held(start, folder, path):
    engine, request = start(blocks=9), prompt(100)
    engine.run(request)
    names = wait_for_store(engine, folder, request)
    keys = engine.connector.adapter.engine.keys(request)
    wait_until(lambda: engine.connector._lookups.poll("held", keys, {}), "the lookup")
    if path == "mp":
        wait_until(lambda: all(locked_chunks(engine, request)), "the locks")
        engine.connector._clients[0].cleanup_lookup_result("held")
        assert not is_free_on_the_server(engine, folder, request, names)
    else:
        assert not is_free_in_process(engine)


@pytest.mark.parametrize("path", ["inprocess"])
def test_a_load_leaves_another_request_s_pins(start, cold):
    engine, request = start(), prompt(100)
    engine.run(request)
    keys = engine.connector.adapter.engine.keys(request)
    wait_until(lambda: engine.connector._lookups.poll("held", keys, {}), "the lookup")
    assert check(engine, cold, request) == 96
    memory = engine.lmcache.storage_manager.storage_backends["LocalCPUBackend"].hot_cache
    assert [chunk.metadata.pin_count for chunk in memory.values()] == [1, 1, 1]


def test_a_request_that_may_read_no_cache_still_fills_it(start, cold):
    engine, request = start(), prompt(70)
    scored = {"sampling": {"prompt_logprobs": 1}}
    assert [check(engine, cold, request, **how) for how in (scored, scored, {})] == [0, 0, 64]
