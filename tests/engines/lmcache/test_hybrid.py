# ruff: noqa: F401 (fixtures are imported by name)
"""Windowed and recurrent KV groups, under vLLM's real scheduler and through real MP servers."""

import functools

import pytest
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from engines.lmcache.fixtures import mp_server, separating_server
from engines.lmcache.hybrid_rig import HybridEngine
from engines.lmcache.rig import BLOCK, Engine, WrongKV, engine_config, prompt, same, text
from engines.vllm.builders import RELEASE, lora_request, write_adapter
from keyengine import ConfigError, KeyEngine, Request
from keyengine.adapters.lmcache import stock
from keyengine.adapters.lmcache.grouping import Grouping
from keyengine.logs import LogWriter
from keyengine.stores import lookup, open_store
from support import run_cli, wait_until

if RELEASE < (0, 32):
    pytest.skip("earlier releases show a connector no hybrid blocks", allow_module_level=True)

WINDOWED = (16, 48, 64, "all")  # shorter than a chunk, no multiple of one, and two chunks
RECURRENT = ("state", "all")
EACH, PACKED, SEPARATE = "an object for each group", "packed", "separate"
DRIVES_GROUPS = stock.release().drives_groups_from_the_engine
MODES = [EACH, PACKED, SEPARATE] if DRIVES_GROUPS else [PACKED, SEPARATE]
APART = EACH if DRIVES_GROUPS else SEPARATE  # for what holds wherever groups are not packed


class Site:
    """Starts engines that share one server, in one of LMCache's three ways to file groups."""

    def __init__(self, request, mode):
        self.mode = mode
        self.server = request.getfixturevalue(
            "separating_server" if mode == SEPARATE else "mp_server"
        )
        self._request = request

    def start(self, groups, options=None, config=None, **settings):
        ours = {
            "lmcache.mp.mp_transfer_mode": "engine_driven"
            if self.mode == EACH
            else "lmcache_driven",
            "keyengine.separate_object_groups": self.mode == SEPARATE,
            "keyengine.config": config,
        }
        if self.mode == PACKED and "state" in groups:
            settings.setdefault("step", BLOCK)
        engine = HybridEngine(
            groups, "mp", self.server.options | ours | (options or {}), **settings
        )
        self._request.addfinalizer(engine.close)
        return engine

    def wait_for_lookup(self, keys, request, tokens):
        """`keys` is a `KeyEngine`. It must come to see this hit in the server's directory."""
        with open_store(self.server.folder) as store:
            reads = keys.plan(request).reads
            wait_until(lambda: lookup(keys, store, reads).tokens == tokens, "the lookup", 10)


@pytest.fixture
def site(request, mode):
    return Site(request, mode)


@functools.cache
def cold_engine(groups):
    return HybridEngine(groups, blocks=128)


def hit(engine, request, **how):
    """The tokens that came from LMCache. The KV and the output must be a cold run's."""
    expected = cold_engine(engine.groups).run_afresh(request, **how)
    return same(engine.run_afresh(request, **how), expected).hit


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("groups", [WINDOWED, RECURRENT], ids=str)
def test_a_hit_is_a_cold_run_s_and_lookup_foretells_it(site, groups, tmp_path):
    a, b = (lora_request(name, write_adapter(tmp_path / name, name)) for name in "ab")
    config = tmp_path / "keyengine.toml"
    engine = site.start(groups, {"keyengine.write_config": str(config)})
    keys, tokens = KeyEngine(config), text(133)
    assert hit(engine, Request(tokens), max_tokens=3) == 0
    # With long steps a state is kept only where the last of them ends.
    shorter_hit = 0 if groups == RECURRENT and site.mode != PACKED else 96
    for request, expected in [
        (Request(tokens), 128),
        (Request(tokens + text(20)), 128),
        (Request(tokens[:100] + text(9)), shorter_hit),
        (Request(tokens, cache_salt="another"), 0),
    ]:
        site.wait_for_lookup(keys, request, expected)
        assert hit(engine, request, max_tokens=3) == expected
    assert [hit(engine, Request(tokens), lora=lora) for lora in (a, b, a)] == [0, 0, 128]


@pytest.mark.parametrize("mode", [APART])
@pytest.mark.parametrize(("groups", "expected"), [(WINDOWED, 127), (RECURRENT, 96)], ids=str)
def test_a_prompt_that_ends_with_a_chunk_still_computes_its_last_token(site, groups, expected):
    engine, request = site.start(groups, step=32), prompt(128)
    assert [hit(engine, request) for _ in range(2)] == [0, expected]


@pytest.mark.parametrize(("mode", "groups"), [(EACH, (48,)), *((mode, WINDOWED) for mode in MODES)])
def test_what_vllm_s_own_hit_left_out_is_not_stored(site, groups, monkeypatch):
    """vLLM's hit has only the last window, and the null block stands for what came before."""

    def hit_after_a_local_hit(engine):
        tokens = text(150)
        engine.run(Request(tokens[:115], request_configs={"lmcache.skip_save": True}))
        assert engine.run(Request(tokens)).hit == 112
        return hit(engine, Request(tokens[:100]))

    engine = site.start(groups)
    assert hit_after_a_local_hit(engine) == 0
    # The negative control: store whatever the request's table holds.
    monkeypatch.setattr(Grouping, "storable", lambda self, wanted, ends: [wanted])
    if len(groups) == 1 or site.mode == PACKED:
        with pytest.raises(WrongKV):
            hit_after_a_local_hit(engine)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("groups", [WINDOWED, RECURRENT], ids=str)
def test_a_hit_goes_on_from_vllm_s_own_and_takes_in_the_output(site, groups):
    engine, tokens = site.start(groups, {"lmcache.mp.save_decode_cache": True}), text(90)
    tokens += engine.run(Request(tokens), max_tokens=45).output
    engine.run_afresh(Request(tokens[:50]))
    later = Request(tokens + text(5))
    assert same(engine.run(later), cold_engine(groups).run_afresh(later)).hit == 128


@pytest.mark.parametrize("mode", [SEPARATE])
def test_many_requests_on_two_ranks_with_little_room_and_async_scheduling(site):
    groups, opening = (32, "state", "all"), text(70)
    engine = site.start(groups, ranks=2, blocks=30, step=48, scheduler={"async_scheduling": True})
    requests = [Request(opening + text(count)) for count in (3, 30, 45, 61)]
    cold = HybridEngine(groups, ranks=2)
    expected = [cold.run_afresh(request, max_tokens=40) for request in requests]
    for _ in range(2):
        engine.forget()
        results = list(map(same, engine.run_all(requests, max_tokens=40), expected))
    assert sum(result.hit for result in results) >= 256
    engine.forget()
    assert engine.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == 29


@pytest.mark.parametrize("mode", [APART])
def test_a_window_s_blocks_are_not_reused_until_they_are_stored(site, monkeypatch):
    engine = site.start((16, "all"), step=32)
    pool = engine.scheduler.kv_cache_manager.block_pool
    stores = []
    engine.before_worker = lambda plan: stores.extend(plan.kv_connector_metadata.stores)
    with monkeypatch.context() as slow:
        slow.setattr(engine.worker, "build_connector_worker_meta", lambda: None)
        running = engine.add(prompt(100), max_tokens=9)
        engine.drain(until=lambda: running.num_output_tokens)
        copied = pool.blocks[stores[0].group_blocks[0][-1]]
        assert (
            copied.block_id
            not in engine.scheduler.kv_cache_manager.get_block_ids(running.request_id)[0]
        )
        assert copied.ref_cnt == 1
    engine.drain()
    assert copied.ref_cnt == 0


@pytest.mark.parametrize("mode", [APART])
@pytest.mark.parametrize("groups", [WINDOWED, RECURRENT], ids=str)
def test_a_load_that_fails_or_is_cut_short_is_computed_instead(site, groups, monkeypatch):
    engine, request = site.start(groups, step=32), prompt(100)
    assert [hit(engine, request) for _ in range(2)] == [0, 96]
    match = engine.connector.get_num_new_matched_tokens

    def capped(*arguments):
        tokens, waits = match(*arguments)
        return tokens and 48, waits

    with monkeypatch.context() as cut:
        cut.setattr(engine.connector, "get_num_new_matched_tokens", capped)
        assert hit(engine, request) == 0

    def misdirect(plan):
        loads = plan.kv_connector_metadata.loads
        loads[:] = [load._replace(keys=absent, session=f"{load.session}x") for load in loads]

    absent = engine.connector.adapter.engine.keys(prompt(100))
    engine.before_worker = misdirect
    assert hit(engine, request) == 0


@pytest.mark.parametrize("mode", [APART])
def test_nothing_is_stored_on_a_refused_request_s_window_or_state(site):
    engine, opening = site.start((32, "state", "all"), step=32), text(100)
    engine.run(Request(opening, request_configs={"lmcache.token_drop": True}))
    tainted, clean = Request(opening + text(40)), text(100)
    assert engine.run(tainted).hit == 96
    engine.run(Request(clean))
    assert engine.run(longer := Request(clean + text(40))).hit == 96
    assert [hit(engine, request) for request in (tainted, longer)] == [0, 128]


@pytest.mark.parametrize("mode", [APART])
def test_lazy_offload_takes_groups_too(site):
    is_timed = stock.release().has_eviction_aware_offload
    soon = {"max_deferral_seconds": 1e-9} if is_timed else {"threshold": 1}
    lazy = {f"lmcache.mp.lazy_offload_{name}": value for name, value in soon.items()}
    lazy["lmcache.mp.lazy_offload"] = True
    engine, request = site.start((32, "state", "all"), lazy, step=32), prompt(100)
    assert hit(engine, request, max_tokens=3) == 0
    if not is_timed:
        engine.run(prompt(5))  # FIFO stores in a step after the request's end
    assert hit(engine, request, max_tokens=3) == 96


@pytest.mark.parametrize(
    ("connector", "is_on"),
    [
        ("KeyEngineConnector", False),
        ("KeyEngineMPConnector", False),
        ("KeyEngineHybridConnector", True),
    ],
)
def test_the_released_connectors_leave_the_hybrid_manager_off(connector, is_on):
    """With it on, a windowed model at its defaults would lose its released names."""
    config = engine_config("mp", {}, transfer={"kv_connector": connector})
    assert KVConnectorFactory.supports_hma_config(config.kv_transfer_config) == is_on


def test_no_two_arrangements_of_bytes_share_a_name(request):
    def scope(mode, groups):
        return Site(request, mode).start(groups).connector.adapter.engine.scope

    others = [(32, "all"), (48, "all"), ("all", 32), (32,), ("state", "all")]
    scopes = [scope(mode, (32, 32, "all")) for mode in MODES] + [scope(APART, g) for g in others]
    with Engine("mp", request.getfixturevalue("mp_server").options) as ungrouped:
        scopes.append(ungrouped.connector.adapter.engine.scope)
    assert len({scope.layout for scope in scopes}) == len(scopes)
    # One group that keeps every token has the names that it always had, in every mode.
    assert {scope(mode, ("all",)) for mode in MODES} == {scopes[-1]}
    assert scope(APART, (32, "all")) == scopes[len(MODES)]


@pytest.mark.parametrize(
    ("mode", "options", "settings", "message"),
    [
        (PACKED, {"keyengine.separate_object_groups": True}, {}, "server packs all KV groups"),
        (SEPARATE, {"keyengine.separate_object_groups": False}, {"step": 16}, "server runs with"),
        (PACKED, {}, {"step": 32}, "long-prefill-token-threshold to 16"),
        (EACH, {}, {"caches_states": False}, "enable-prefix-caching"),
    ],
)
def test_what_would_store_a_wrong_state_stops_the_start(site, options, settings, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        site.start(RECURRENT, options, **settings)
    assert refusal.value.reason == "kv_groups"


@pytest.mark.parametrize("mode", [SEPARATE])
def test_an_earlier_release_names_a_recurrent_model_s_entries_apart(site):
    release = stock.release().name
    layouts = [site.start(g).connector.adapter.engine.config.layout for g in (RECURRENT, WINDOWED)]
    expected = [None if release == "0.5.7" else release, None]
    assert [layout.get("lmcache.release") for layout in layouts] == expected


@pytest.mark.skipif(DRIVES_GROUPS, reason="this release has the mode")
@pytest.mark.parametrize("mode", [EACH])
def test_a_release_that_cannot_drive_groups_from_the_engine_says_so(site):
    with pytest.raises(ConfigError, match=r"lacks the transfer mode engine_driven.*lmcache_driven"):
        site.start(WINDOWED)


@pytest.mark.parametrize("mode", [PACKED])
@pytest.mark.parametrize("padding", [0, 512])
def test_a_state_that_the_server_cannot_map_stops_the_start(site, monkeypatch, padding):
    monkeypatch.setattr(HybridEngine, "state_padding", padding)
    monkeypatch.setattr(HybridEngine, "is_memory_shared", False)
    with pytest.raises(ConfigError, match="mp_transfer_mode to engine_driven"):
        site.start(RECURRENT)


@pytest.mark.parametrize("mode", MODES)
def test_grouped_legacy_entries_go_through_dual_and_migrate(site, tmp_path):
    groups, config, log = (32, "state", "all"), tmp_path / "keyengine.toml", tmp_path / "log"
    hot, logged = prompt(100), prompt(100)
    legacy = site.start(groups, {"keyengine.write_config": str(config)}, {"phase": "legacy"})
    assert [hit(legacy, request) for request in (hot, logged, hot)] == [0, 0, 96]
    site.wait_for_lookup(KeyEngine(config), logged, 96)
    clean = {"clean_for": legacy.connector.adapter.engine.namespace_id}
    assert hit(site.start(groups, config={"phase": "dual", "legacy": clean}), hot) == 96
    with LogWriter(log) as writer:
        writer.write(logged)
    where = ["--config", config, "--store", site.server.folder, "--log", log]
    run_cli("migrate", "apply", *where, "--trust-log")
    native = site.start(groups)
    # A packed chunk needs every group, and a load fills only the last window and state.
    assert [hit(native, request) for request in (hot, logged)] == [96 * (site.mode != PACKED), 96]


@pytest.mark.parametrize("mode", [APART])
def test_entries_in_the_model_s_order_are_not_read_by_group(site):
    with pytest.raises(ConfigError, match="Use KeyEngineMPConnector") as refusal:
        site.start(WINDOWED, config={"phase": "legacy", "legacy": {"layer_order": "model"}})
    assert refusal.value.reason == "legacy_layer_order"
