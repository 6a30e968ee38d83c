"""`Planner` alone: real vLLM requests and a real adapter, with a cache that only keeps a record."""

import inspect
from typing import NamedTuple

import pytest
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from engines.vllm.builders import LLM, build_config, build_request
from keyengine import Media, Request
from keyengine.adapters.lmcache.grouping import Grouping
from keyengine.adapters.lmcache.planner import Planner
from keyengine.adapters.lmcache.transfers import Policy
from keyengine.adapters.vllm import VLLMAdapter

BLOCK, CHUNK = 4, 8
LEGACY, NATIVE = 1, 2  # the schemas
FIRST_BLOCK = 10


class Settled(NamedTuple):
    schema: int
    unlock: int | None
    loads: bool


class RecordedLookups:
    """Answers with `hits`, by schema. None is a lookup that is still under way."""

    def __init__(self, hits):
        self.hits = hits
        self.polls = []
        self.options = []
        self.settled = []
        self.open_sessions = set()

    def poll(self, session, keys, options):
        self.polls.append((session, keys))
        self.options.append(options)
        self.open_sessions.add(session)
        return self.hits[keys.schema]

    def settle(self, session, keys, unlock, loads):
        self.open_sessions.remove(session)
        self.settled.append(Settled(keys.schema, unlock, loads))


class Driver:
    """Calls a planner in the order in which vLLM's scheduler calls a connector."""

    def __init__(self, hit=0, *, legacy_hit=0, options=None, fixed=None, **policy):
        self.adapter = VLLMAdapter(
            build_config(LLM, options=options),
            legacy={"path": "mp", "model": "old"},
            chunk_size=CHUNK,
            **fixed or {},
        )
        self.lookups = RecordedLookups({NATIVE: hit, LEGACY: legacy_hit})
        policy = Policy(**{"stores": True, "stores_decode": False} | policy)
        self.planner = Planner(self.adapter, self.lookups, policy, Grouping.plain(BLOCK, CHUNK))
        self._block_counts = {}  # of the requests that workers know

    def admit(self, request, local=0):
        """Look up and allocate, as for a request that fits. Returns the tokens to load."""
        external = self.planner.match(request, local)
        request.num_computed_tokens = local + external
        self.planner.allocated(request, [blocks_for(local + external)], external)
        return external

    def compute(self, request, count=None):
        """Schedule `count` more tokens, or all that the request has."""
        name = request.request_id
        before = request.num_computed_tokens
        count = count or request.num_tokens - before
        blocks = blocks_for(before + count)
        output = SchedulerOutput.make_empty()
        output.num_scheduled_tokens[name] = count
        if name in self._block_counts:
            added = blocks[self._block_counts[name] :]
            output.scheduled_cached_reqs.req_ids.append(name)
            output.scheduled_cached_reqs.new_block_ids.append((added,) if added else None)
            output.scheduled_cached_reqs.num_computed_tokens.append(before)
        else:
            output.scheduled_new_reqs.append(as_new(request, blocks))
        self._block_counts[name] = len(blocks)
        step = self.planner.step(output)
        request.num_computed_tokens += count
        return step

    def idle(self):
        return self.planner.step(SchedulerOutput.make_empty())

    def prefill(self, request, local=0):
        self.admit(request, local)
        return self.compute(request)

    def decode(self, request, count):
        """The stores of `count` steps of one token."""
        stores = []
        for _ in range(count):
            request.append_output_token_ids(7)
            stores += self.compute(request).stores
        return stores

    def preempt(self, request):
        request.num_preemptions += 1
        request.num_computed_tokens = 0
        del self._block_counts[request.request_id]

    def keys(self, request):
        return self.adapter.engine.keys(Request(list(request.all_token_ids)))


def as_new(request, blocks):
    if "prefill_token_ids" in inspect.signature(NewRequestData.from_request).parameters:
        return NewRequestData.from_request(request, (blocks,), list(request.all_token_ids))
    return NewRequestData.from_request(request, (blocks,))


def blocks_for(tokens):
    return list(range(FIRST_BLOCK, FIRST_BLOCK - (-tokens // BLOCK)))


def asking(tokens, configs=None, *, mm=(), **how):
    plain = Request(range(100, 100 + tokens), mm=mm, request_configs=configs)
    return build_request(plain, max_tokens=100, **how)


def spans(transfers):
    return [(transfer.start, transfer.end) for transfer in transfers]


def chains(transfers):
    return [(transfer.keys.schema, transfer.start, transfer.end) for transfer in transfers]


def dual(hit, legacy_hit, **config):
    clean = {"clean_for": Driver().adapter.engine.namespace_id}
    config = {"phase": "dual", "legacy": clean} | config
    return Driver(hit, legacy_hit=legacy_hit, options={"keyengine.config": config})


@pytest.fixture
def version(tmp_path):
    file = tmp_path / "version"
    file.write_text("first")
    return file


@pytest.mark.parametrize(
    ("tokens", "hit", "local", "gain"),
    [(35, 0, 0, 0), (35, 24, 0, 24), (35, 24, 4, 20), (35, 24, 24, 0), (35, 8, 28, 0)],
)
def test_a_match_is_the_hit_past_vllm_s_own(tokens, hit, local, gain):
    assert Driver(hit).planner.match(asking(tokens), local) == gain


def test_the_last_token_is_computed_though_its_chunk_is_loaded():
    driver = Driver(32)
    request = asking(32)
    assert driver.admit(request) == 31
    assert spans(driver.compute(request).loads) == [(0, 32)]


def test_a_lookup_gets_the_request_s_keys_and_lmcache_options():
    driver = Driver()
    request = asking(35, {"lmcache.skip_save": True})
    driver.planner.match(request, 0)
    [(_, keys)] = driver.lookups.polls
    assert keys == driver.keys(request)
    assert driver.lookups.options == [{"lmcache.skip_save": True}]


@pytest.mark.parametrize(
    "request_", [(CHUNK - 1, ()), (35, [Media("uuid:1", 2, 4)])], ids=["short", "bypassed"]
)
def test_a_request_without_keys_moves_nothing(request_):
    tokens, mm = request_
    driver = Driver(8)
    step = driver.prefill(asking(tokens, mm=mm))
    assert (step.loads, step.stores, driver.lookups.polls) == ([], [], [])


def test_a_pending_lookup_is_polled_in_one_session_until_it_answers():
    driver = Driver(None)
    request = asking(35)
    assert [driver.planner.match(request, 0) for _ in range(2)] == [None, None]
    driver.lookups.hits[NATIVE] = 16
    assert [driver.planner.match(request, local) for local in (0, 4)] == [16, 12]
    assert len(driver.lookups.polls) == 3
    assert len(driver.lookups.open_sessions) == 1


def test_requests_with_one_id_get_sessions_of_their_own():
    driver = Driver()
    for _ in range(2):
        request = asking(35, request_id="same")
        driver.planner.match(request, 0)
        driver.planner.finish(request)
    assert len({session for session, _ in driver.lookups.polls}) == 2


@pytest.mark.parametrize(
    ("policy", "local", "gain"),
    [
        ({"least_load": 32}, 0, 32),
        ({"least_load": 33}, 0, 0),
        ({"least_load": 32}, 4, 0),
        ({"most_load": 32}, 0, 32),
        ({"most_load": 20}, 0, 16),
        ({"most_load": 20}, 4, 20),
        ({"skips_last": 3}, 0, 32),
        ({"skips_last": 4}, 0, 24),
        ({"skips_last": 99}, 0, 0),
    ],
    ids=str,
)
def test_the_policy_bounds_a_load(policy, local, gain):
    assert Driver(32, **policy).planner.match(asking(35), local) == gain


def test_a_consumer_loads_and_never_stores():
    step = Driver(16, stores=False).prefill(asking(35))
    assert (spans(step.loads), step.stores) == ([(0, 16)], [])


@pytest.mark.parametrize(("priority", "stored"), [(1, [(0, 32)]), (2, [])])
def test_a_request_past_the_priority_limit_is_not_stored(priority, stored):
    step = Driver(priority_limit=1).prefill(asking(35, priority=priority))
    assert spans(step.stores) == stored


@pytest.mark.parametrize(
    ("configs", "stored"),
    [
        ({"lmcache.skip_save": True}, []),
        ({"lmcache.skip_save": False}, [(0, 32)]),
        ({"lmcache.max_offload_tokens": 20}, [(0, 16)]),
        ({"lmcache.max_offload_tokens": 99}, [(0, 32)]),
    ],
    ids=str,
)
def test_a_request_limits_its_own_store(configs, stored):
    assert spans(Driver().prefill(asking(35, configs)).stores) == stored


def test_a_load_names_its_keys_blocks_and_session_once():
    driver = Driver(24)
    request = asking(35)
    driver.admit(request, local=12)
    [load] = driver.idle().loads
    assert (load.request_id, load.start, load.end) == (request.request_id, 12, 24)
    assert load.keys == driver.keys(request)
    assert load.blocks == blocks_for(24)
    assert load.session == driver.lookups.polls[0][0]
    # vLLM allocates once more when a load that it waited for is done.
    driver.planner.allocated(request, [blocks_for(35)], 0)
    assert driver.idle().loads == []
    assert len(driver.lookups.settled) == 1


def test_the_part_of_a_chunk_that_vllm_does_not_take_goes_to_the_null_block():
    driver = Driver(16)
    request = asking(35)
    driver.planner.match(request, 0)
    driver.planner.allocated(request, [blocks_for(12)], 12)
    [load] = driver.idle().loads
    assert (load.end, load.blocks) == (16, [*blocks_for(12), 0])


def test_an_allocation_with_no_lookup_moves_nothing():
    driver = Driver(16)
    request = asking(35)
    driver.planner.allocated(request, [blocks_for(35)], 0)
    step = driver.compute(request)
    assert (step.loads, step.stores, driver.lookups.settled) == ([], [], [])


@pytest.mark.parametrize(
    ("local", "settled"),
    [(0, (NATIVE, 0, True)), (12, (NATIVE, 8, True)), (28, (NATIVE, 24, False))],
)
def test_what_a_load_does_not_read_is_unlocked_at_allocation(local, settled):
    driver = Driver(24)
    driver.admit(asking(35), local)
    assert driver.lookups.settled == [settled]


def test_a_store_starts_where_the_hit_ended():
    driver = Driver(16)
    request = asking(35)
    [store] = driver.prefill(request).stores
    assert (store.start, store.end, store.blocks) == (16, 32, blocks_for(32))
    assert store.keys == driver.keys(request)


def test_what_only_vllm_s_cache_had_is_stored_too():
    assert spans(Driver(8).prefill(asking(35), local=24).stores) == [(8, 32)]


def test_chunked_prefill_stores_each_chunk_once_it_is_whole():
    driver = Driver()
    request = asking(35)
    driver.admit(request)
    steps = [driver.compute(request, count).stores for count in (7, 1, 3, 14, 10)]
    assert [spans(stores) for stores in steps] == [[], [(0, 8)], [], [(8, 24)], [(24, 32)]]
    assert steps[-1][0].blocks == blocks_for(32)


@pytest.mark.parametrize(("stores_decode", "stored"), [(False, []), (True, [(8, 16), (16, 24)])])
def test_generated_tokens_are_stored_only_when_asked(stores_decode, stored):
    driver = Driver(stores_decode=stores_decode)
    request = asking(13)
    assert spans(driver.prefill(request).stores) == [(0, 8)]
    stores = driver.decode(request, 11)
    assert spans(stores) == stored
    assert all(store.keys[1] == driver.keys(request)[1] for store in stores)


def test_draft_tokens_are_not_stored_before_they_are_accepted():
    driver = Driver(stores_decode=True)
    request = asking(13)
    driver.prefill(request)
    request.append_output_token_ids(7)
    assert driver.compute(request, 4).stores == []
    request.num_computed_tokens = 14  # all three drafts were rejected
    assert spans(driver.decode(request, 2)) == [(8, 16)]


def test_a_chunk_waits_until_its_lookahead_is_computed():
    driver = Driver(fixed={"lookahead": 1})
    request = asking(24)
    driver.admit(request)
    steps = [driver.compute(request, count).stores for count in (8, 1, 15)]
    assert [spans(stores) for stores in steps] == [[], [(0, 8)], [(8, 16)]]
    assert spans(driver.decode(request, 1)) == [(16, 24)]


def test_a_partial_chunk_is_stored_only_at_the_prompt_s_end():
    driver = Driver(fixed={"partial_chunks": True})
    request = asking(21)
    driver.admit(request)
    assert [spans(driver.compute(request, n).stores) for n in (11, 10)] == [[(0, 8)], [(8, 21)]]


def test_a_partial_chunk_is_loaded_and_later_stored_whole():
    driver = Driver(21, fixed={"partial_chunks": True}, stores_decode=True)
    request = asking(21)
    step = driver.prefill(request)
    assert (spans(step.loads), step.stores) == ([(0, 21)], [])
    assert spans(driver.decode(request, 3)) == [(16, 24)]


def test_a_preempted_request_is_looked_up_again_with_its_output():
    driver = Driver(8)
    request = asking(21)
    [first_load] = driver.prefill(request).loads
    driver.decode(request, 6)
    driver.preempt(request)
    driver.lookups.hits[NATIVE] = 16
    step = driver.prefill(request)
    assert len(driver.lookups.polls[-1][1]) == 3
    assert (spans(step.loads), step.stores) == ([(0, 16)], [])
    assert step.loads[0].session != first_load.session
    assert [admission.sessions for admission in step.preempted] == [{first_load.session}]
    assert driver.idle().preempted == []


def test_what_was_evicted_during_a_preemption_is_stored_again():
    driver = Driver()
    request = asking(21)
    driver.prefill(request)
    driver.preempt(request)
    assert spans(driver.prefill(request).stores) == [(0, 16)]


def test_a_load_that_failed_is_not_tried_again_and_its_chunks_are_stored_anew():
    driver = Driver(24)
    request = asking(35)
    driver.admit(request)
    driver.idle()
    step = driver.prefill(request)  # vLLM asks again, with no preemption
    assert (step.loads, spans(step.stores)) == ([], [(0, 32)])
    assert len(driver.lookups.polls) == 1


@pytest.mark.parametrize(
    ("hit", "legacy_hit", "loaded", "settled"),
    [
        (8, 24, LEGACY, [(NATIVE, 8, False), (LEGACY, 0, True)]),
        (24, 8, NATIVE, [(NATIVE, 0, True), (LEGACY, 8, False)]),
        (24, 24, NATIVE, [(NATIVE, 0, True), (LEGACY, 24, False)]),
    ],
)
def test_dual_loads_the_longer_chain_and_fills_schema_2(hit, legacy_hit, loaded, settled):
    driver = dual(hit, legacy_hit)
    step = driver.prefill(asking(35))
    assert chains(step.loads) == [(loaded, 0, 24)]
    assert chains(step.stores) == [(NATIVE, hit, 32)]
    assert driver.lookups.settled == settled


@pytest.mark.parametrize(
    ("hit", "write_legacy", "asked"),
    [(32, False, [NATIVE]), (24, False, [NATIVE, LEGACY]), (32, True, [NATIVE, LEGACY])],
)
def test_dual_asks_for_a_legacy_chain_only_if_it_can_be_longer_or_is_written(
    hit, write_legacy, asked
):
    driver = dual(hit, 32, write_legacy=write_legacy)
    step = driver.prefill(asking(35))
    assert [keys.schema for _, keys in driver.lookups.polls] == asked
    assert chains(step.loads) == [(NATIVE if hit == 32 else LEGACY, 0, 32)]
    assert not driver.lookups.open_sessions


def test_a_legacy_chain_that_was_never_asked_for_is_not_settled():
    driver = dual(None, 32)
    request = asking(35)
    driver.planner.match(request, 0)
    driver.planner.finish(request)
    assert driver.lookups.settled == [(NATIVE, None, False)]


def test_dual_waits_for_both_chains_and_asks_again_only_for_the_slow_one():
    driver = dual(8, None)
    request = asking(35)
    assert driver.planner.match(request, 0) is None
    driver.lookups.hits[LEGACY] = 16
    assert driver.planner.match(request, 0) == 16
    assert [keys.schema for _, keys in driver.lookups.polls] == [NATIVE, LEGACY, LEGACY]
    assert len(driver.lookups.open_sessions) == 2


def test_dual_writes_each_chain_from_its_own_hit():
    step = dual(24, 8, write_legacy=True).prefill(asking(35))
    assert chains(step.stores) == [(NATIVE, 24, 32), (LEGACY, 8, 32)]
    assert len({store.session for store in step.stores}) == 2


@pytest.mark.parametrize(("weights", "gain"), [("first", 24), ("second", 8), ("", 0)])
def test_a_hit_is_given_up_if_the_weights_change_while_the_request_waits(version, weights, gain):
    driver = Driver(24, options={"keyengine.weight_version_file": str(version)})
    request = asking(35)
    assert driver.planner.match(request, 0) == 24
    version.write_text(weights)
    driver.lookups.hits[NATIVE] = 8
    assert driver.planner.match(request, 0) == gain
    assert driver.lookups.settled == ([] if weights == "first" else [(NATIVE, 24, False)])
    driver.planner.allocated(request, [blocks_for(gain)], gain)
    assert [load.keys for load in driver.idle().loads] == [driver.keys(request)] * bool(gain)
    assert not driver.lookups.open_sessions


@pytest.mark.parametrize(("weights", "stored"), [("first", [(16, 32)]), ("second", [])])
def test_a_request_that_ran_on_two_weights_stores_nothing_more(version, weights, stored):
    driver = Driver(options={"keyengine.weight_version_file": str(version)})
    request = asking(35)
    driver.admit(request)
    driver.compute(request, 16)
    version.write_text(weights)
    assert spans(driver.compute(request).stores) == stored


@pytest.mark.parametrize("hit", [24, None])
def test_a_request_that_ends_while_it_waits_settles_its_lookup(hit):
    driver = Driver(hit)
    request = asking(35)
    driver.planner.match(request, 0)
    assert not driver.planner.finish(request).has_stored
    assert driver.lookups.settled == [(NATIVE, hit, False)]


@pytest.mark.parametrize(("hit", "has_stored"), [(16, True), (32, False)])
def test_finish_says_once_whether_a_store_may_be_under_way(hit, has_stored):
    driver = Driver(hit)
    request = asking(35)
    [load] = driver.prefill(request).loads
    admission = driver.planner.finish(request)
    assert (admission.has_stored, admission.sessions) == (has_stored, {load.session})
    assert driver.planner.finish(request) is None
    assert len(driver.lookups.settled) == 1


def test_finish_writes_the_request_to_the_log(tmp_path):
    log = tmp_path / "log"
    driver = Driver(options={"keyengine.request_log": str(log)})
    request = asking(35)
    driver.prefill(request)
    driver.planner.finish(request)
    driver.adapter.close()
    assert request.request_id in log.read_text()
