# ruff: noqa: F401, F811 (fixtures are imported by name)
"""LMCache's own settings: each is listed, and only those that change an entry part a cache."""

import dataclasses
from pathlib import Path
from types import SimpleNamespace

import pytest

from engines.lmcache import declared
from engines.lmcache.fixtures import cold, folder, mp_server, path, start
from engines.lmcache.rig import check, prompt
from keyengine import ConfigError
from keyengine.adapters.common.census import Census, Kind, Role
from keyengine.adapters.lmcache import settings, stock
from keyengine.adapters.lmcache.versions import SUPPORTED
from keyengine.explain import explain

CENSUS = Census.of("lmcache")
in_process = pytest.mark.parametrize("path", ["inprocess"])
FS = "fs://127.0.0.1:0/store"
NO_HEADER = {"save_chunk_meta": False}


@pytest.mark.parametrize(
    ("kind", "find", "example"),
    [
        (Kind.SETTING, declared.config_fields, "lmcache.remote_serde"),
        (Kind.SETTING, declared.options_and_extra_config, "lmcache.extra_config.save_chunk_meta"),
        (Kind.ENVIRONMENT, declared.variables, "LMCACHE_FORCE_SKIP_SAVE"),
        (Kind.TRANSFER, declared.request_options, "lmcache.skip_save"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_census_has_every_name_that_lmcache_reads(kind, find, example):
    names = find()
    assert example in names
    assert CENSUS.unlisted(kind, names) == []


def test_it_has_no_name_that_lmcache_lacks():
    source = "".join(file.read_text() for file in declared.ROOT.rglob("*.py"))
    earlier = Census([(Path(settings.__file__).parent / "census/earlier.toml").read_text()])
    for kind in Kind:
        names = set(earlier.names(kind))
        if stock.release().name == SUPPORTED:
            names = set(CENSUS.names(kind)) - names
        for name in names - {"use_native"}:  # that one is vLLM's
            # LMCache puts some names together from a prefix and the rest.
            last = name.removesuffix("NAME").rpartition(".")[2].removeprefix("lazy_offload_")
            assert last in source, name


def entries(waive=(), **fields):
    return settings.review_in_process(stock.LMCacheEngineConfig.from_defaults(**fields), waive)


@pytest.mark.parametrize(
    ("fields", "table", "name"),
    [
        ({"remote_url": FS, "remote_serde": "cachegen"}, "namespace", "remote_serde"),
        (
            {"remote_storage_plugins": ["fs"], "remote_serde": "cachegen"},
            "namespace",
            "remote_serde",
        ),
        ({"use_gpu_connector_v3": True}, "layout", "use_gpu_connector_v3"),
        ({"remote_url": FS, "extra_config": NO_HEADER}, "layout", "extra_config.save_chunk_meta"),
        (
            {"remote_storage_plugins": ["mooncakestore.a"], "extra_config": NO_HEADER},
            "layout",
            "extra_config.save_chunk_meta",
        ),
    ],
)
def test_a_setting_that_changes_an_entry_is_keyed(fields, table, name):
    found = entries(**fields)._asdict()
    assert list(found.pop(table)) == [f"lmcache.{name}"]
    assert not any(found.values())


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"remote_serde": "cachegen"},  # with no remote store
        {"remote_url": FS, "remote_serde": "kivi"},
        {"use_gpu_connector_v3": True, "use_layerwise": True},
        {"remote_url": FS, "extra_config": {"save_chunk_meta": True}},
        {"remote_url": FS, "extra_config": NO_HEADER, "use_layerwise": True},
        {"remote_url": "s3://bucket", "extra_config": NO_HEADER | {"s3_region": "north"}},
        {"extra_config": {"local_hostname": "node-7", "mooncake_master_server_addr": "a:1"}},
        {"extra_config": {"remote_storage_plugin.fs.second.base_path": "/kv"}},
        {"extra_config": {"histogram_bucket_time_to_store": [1, 2]}},
        {"extra_config": {"bigtable_row_key_template": "{model}#{hash}"}},
    ],
    ids=str,
)
def test_one_that_leaves_it_as_it_is_is_not(fields):
    assert entries(**fields) == ({}, {})


def test_kivi_still_stores_what_it_is_given():
    serdes = stock.module("lmcache.inprocess.v1.storage_backend.naive_serde")
    serializer, deserializer = serdes.CreateSerde("kivi", None, None)
    chunk = object()
    assert serializer.serialize(chunk) is deserializer.deserialize(chunk) is chunk


def test_an_unlisted_setting_is_keyed_with_a_warning_until_it_is_waived(caplog):
    name = "lmcache.extra_config.my_back_end_s_bits"
    assert entries(extra_config={"my_back_end_s_bits": 4}).namespace == {name: 4}
    assert name in caplog.text
    assert entries([name], extra_config={"my_back_end_s_bits": 4}) == ({}, {})


@pytest.mark.parametrize(
    "fields",
    [
        *(
            {name.removeprefix("lmcache."): "on"}
            for name in CENSUS.names(Kind.SETTING, Role.REFUSED)
            if name in declared.config_fields() and not CENSUS.group(Kind.SETTING, name).checked
        ),
        {"remote_url": "mock://100"},
        {"extra_config": {"row_key_template": "{hash}"}},
    ],
    ids=str,
)
def test_a_mode_that_no_key_can_hold_is_refused(fields):
    config = dataclasses.replace(stock.LMCacheEngineConfig.from_defaults(), **fields)
    with pytest.raises(ConfigError, match=next(iter(fields))) as refusal:
        settings.review_in_process(config, ())
    assert refusal.value.reason == "lmcache_mode"


def test_mla_stages_may_not_read_each_other_s_entries():
    def start_with(stages, **extra):
        extra = {"save_only_first_rank": False} | extra
        config = stock.LMCacheEngineConfig.from_defaults(remote_url=FS, extra_config=extra)
        settings.refuse_shared_stages(config, SimpleNamespace(use_mla=True), stages)

    start_with(1)
    start_with(2, remote_enable_mla_worker_id_as0=False)
    with pytest.raises(ConfigError, match="the first stage's KV"):
        start_with(2)


@in_process
def test_entries_with_and_without_a_header_stay_apart(start, cold):
    request, bare = prompt(70), {"lmcache.extra_config": NO_HEADER}
    engines = [start(), start(bare), start(bare)]
    hits = []
    for engine in engines:
        hits.append(check(engine, cold, request))
        engine.flush()
    assert hits == [0, 0, 64]
    headed, headless = (engine.connector.adapter.engine for engine in engines[:2])
    assert "save_chunk_meta" in str(explain(headed, request, other_engine=headless))


def test_replicas_that_differ_in_ports_sizes_and_timeouts_share(start, cold, path):
    request, first = prompt(70), start()
    first.run(request)
    first.flush()
    options = {
        "lmcache.max_local_cpu_size": 0.03,
        "lmcache.cache_policy": "FIFO",
        "lmcache.internal_api_server_port_start": 7100,
        "lmcache.lookup_timeout_ms": 9000,
        "lmcache.remote_serde": "kivi",
        "lmcache.extra_config": {"fs_connector_read_ahead_size": 64, "ping_interval": 99},
        "lmcache_rpc_port": 7,
        "lmcache.mp.mq_timeout": 99,
        "lmcache.mp.heartbeat_interval": 3,
    }
    assert check(start(options), cold, request) == 64


@pytest.mark.parametrize("path", ["mp"])
def test_an_unlisted_option_parts_mp_engines_until_it_is_waived(start, cold):
    request, new = prompt(70), {"lmcache.mp.compress": True}
    engines = [start(), start(new), start(new), start(new, config={"waive": list(new)})]
    assert [check(engine, cold, request) for engine in engines[:3]] == [0, 0, 64]
    only_first = prompt(70)
    assert [check(engines[which], cold, only_first) for which in (0, 3)] == [0, 64]


@pytest.mark.parametrize(
    ("option", "waive", "reason"),
    [
        ("lmcache.token_drop", [], "refused_field"),
        ("lmcache.token_drop", ["lmcache.token_drop"], "refused_field"),
        ("lmcache.new_option", [], "unlisted_field"),
        ("lmcache.new_option", ["lmcache.new_option"], None),
        ("lmcache.hint.engine_computed_tokens", [], None),
    ],
)
def test_a_request_option_that_may_change_kv_bypasses(start, cold, option, waive, reason):
    engine, plain = start(config={"waive": waive}), prompt(70)
    marked = plain.replace(request_configs={option: 1})
    hits = [check(engine, cold, request) for request in (marked, plain, marked)]
    assert hits == ([0, 0, 0] if reason else [0, 64, 64])
    assert engine.connector.adapter.bypasses == ({reason: 2} if reason else {})
