# ruff: noqa: F401, F811 (fixtures are imported by name)
"""From entries that LMCache's own connectors wrote, through each phase, to schema 2."""

import json
import tomllib

import pytest

from engines.lmcache.fixtures import cold, folder, mp_server, path, start
from engines.lmcache.rig import check, prompt, text
from engines.vllm.builders import lora_request, write_adapter
from keyengine import ConfigError, KeyEngine, Request
from keyengine.logs import LogWriter
from keyengine.stores import open_store
from support import run_cli, wait_until, write_config


def wait_for_legacy(engine, store_url, request):
    keys = engine.connector.adapter.engine
    names = keys.stored_names(keys.legacy_keys(request))
    with open_store(store_url) as store:
        wait_until(lambda: all(store.contains(names)), "the legacy entries")


def hit(engine, cold, request, **how):
    found = check(engine, cold, request, **how)
    engine.flush()
    return found


def test_phase_legacy_shares_with_stock_nodes_and_keeps_adapters_out(start, cold, path, tmp_path):
    lora = lora_request("a", write_adapter(tmp_path / "a", "a"))
    identity = {"cache_salt": "acme"} if path == "mp" else {"tags": {"team": "a"}}
    theirs, ours = (prompt(10, ("a", 60), **identity) for _ in range(2))
    stock = start(stock=True)
    assert hit(stock, cold, theirs) == 0
    legacy = start(config={"phase": "legacy"})
    assert [hit(legacy, cold, request) for request in (theirs, ours)] == [64, 0]
    assert hit(legacy, cold, theirs, lora=lora) == 0
    assert legacy.connector.adapter.bypasses == {"legacy_lora": 1}
    assert hit(stock, cold, ours) == 64


def test_dual_drains_so_a_hot_prefix_survives_the_switch(start, cold, tmp_path):
    lora = lora_request("a", write_adapter(tmp_path / "a", "a"))
    opening = text(40)
    hot, unused, new = prompt(opening, ("a", 60)), prompt(70), prompt(70)
    stock = start(stock=True)
    hit(stock, cold, hot), hit(stock, cold, unused)
    native = start()
    assert hit(native, cold, Request(opening)) == 0  # schema 2 now has the shorter chain
    clean = {"clean_for": native.connector.adapter.engine.namespace_id}
    dual = start(config={"phase": "dual", "legacy": clean})
    assert [hit(dual, cold, request) for request in (hot, new)] == [96, 0]
    assert hit(dual, cold, hot, lora=lora) == 0
    assert [hit(native, cold, request) for request in (hot, new, unused)] == [96, 64, 0]
    assert hit(stock, cold, new) == 0


def test_dual_reads_no_legacy_entry_unless_vouched_for_and_writes_one_if_asked(start, cold):
    old, new, stock = prompt(70), prompt(70), start(stock=True)
    hit(stock, cold, old)
    unvouched = start(config={"phase": "dual", "legacy": {"clean_for": "0" * 16}})
    assert hit(unvouched, cold, old) == 0
    clean = {"clean_for": unvouched.connector.adapter.engine.namespace_id}
    hit(start(config={"phase": "dual", "write_legacy": True, "legacy": clean}), cold, new)
    assert hit(stock, cold, new) == hit(unvouched, cold, new) == 64


@pytest.mark.parametrize("path", ["mp"])
def test_dual_outlasts_an_outage_of_its_server(start, cold, folder, mp_server):
    old, stock = prompt(70), start(stock=True)
    hit(stock, cold, old)
    clean = {"clean_for": start().connector.adapter.engine.namespace_id}
    dual = start({"lmcache.mp.heartbeat_interval": 1}, config={"phase": "dual", "legacy": clean})
    hit(dual, cold, prompt(70))
    wait_for_legacy(dual, folder, old)
    stock.close()
    mp_server.stop()
    try:
        reads_only = old.replace(request_configs={"lmcache.skip_save": True})
        assert hit(dual, cold, reads_only) == 0
    finally:
        mp_server.start()
    wait_until(lambda: hit(dual, cold, reads_only) == 64, "the legacy entries to hit again", 120)


@pytest.mark.parametrize(
    ("path", "store"), [("inprocess", "directory"), ("inprocess", "redis"), ("mp", "directory")]
)
def test_lmcache_serves_what_migrate_promoted(request, start, cold, folder, store, tmp_path):
    url, where = str(folder), {}
    if store == "redis":
        url = where["lmcache.remote_url"] = request.getfixturevalue("redis_server").url
    log, config = tmp_path / "log", tmp_path / "keyengine.toml"
    logged, unlogged, shared = [prompt(70), prompt(10, ("a", 90))], prompt(70), prompt(70)
    lora = lora_request("a", write_adapter(tmp_path / "a", "a"))
    stock = start(where, stock=True)
    for old in (unlogged, shared, *logged):
        hit(stock, cold, old)
    files = {"keyengine.request_log": str(log), "keyengine.write_config": str(config)}
    legacy = start(where | files, config={"phase": "legacy"})
    wait_for_legacy(legacy, url, logged[-1])
    assert [hit(legacy, cold, old) for old in logged] == [64, 96]
    assert [hit(legacy, cold, shared), hit(legacy, cold, shared, lora=lora)] == [64, 0]
    legacy.connector.adapter.close()
    apply = ["migrate", "apply", "--config", config, "--store", url, "--log", log, "--json"]
    # The log began after the store filled, so only clean_for can vouch.
    assert json.loads(run_cli(*apply, "--trust-log").stdout)["promoted"]["entries"] == 0
    settings = tomllib.loads(config.read_text())
    settings["legacy"]["clean_for"] = KeyEngine(config).namespace_id
    write_config(config, settings)
    assert "bypassed_writer" in json.loads(run_cli(*apply).stdout)["skipped"]
    native = start(where)
    assert [hit(native, cold, old) for old in (*logged, unlogged, shared)] == [64, 96, 0, 0]


MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 512}


@pytest.mark.parametrize("path", ["mp"])
@pytest.mark.parametrize("phase", ["legacy", "dual"])
@pytest.mark.parametrize(
    "layers", [MIXED, {"sliding_window": 512}, {"attention_chunk_size": 512}], ids=str
)
def test_entries_that_stock_lmcache_grouped_are_not_read(start, phase, layers):
    with pytest.raises(ConfigError, match="group by group") as refusal:
        start(config={"phase": phase}, text_config=layers)
    assert refusal.value.reason == "legacy_layer_order"


@pytest.mark.parametrize(
    ("path", "layers", "legacy"),
    [
        ("inprocess", MIXED, {}),  # there LMCache's own connector never has groups
        ("mp", MIXED, {"layer_order": "model"}),
        ("mp", MIXED | {"layer_types": ["full_attention"] * 2}, {}),
    ],
    ids=str,
)
def test_entries_in_the_model_s_own_order_are(start, cold, layers, legacy):
    request = prompt(70)
    hit(start(stock=True, text_config=layers), cold, request)
    ours = start(config={"phase": "legacy", "legacy": legacy}, text_config=layers)
    assert hit(ours, cold, request) == 64


@pytest.mark.parametrize("path", ["mp"])
def test_nor_are_grouped_entries_promoted(start, cold, folder, tmp_path):
    log, config, request = tmp_path / "log", tmp_path / "keyengine.toml", prompt(70)
    hit(start(stock=True, text_config=MIXED), cold, request)
    native = start({"keyengine.write_config": str(config)}, text_config=MIXED)
    wait_for_legacy(native, folder, request)
    with LogWriter(log) as writer:
        writer.write(request)
    where = ["--config", config, "--store", folder]
    for command in ("plan", "apply"):
        refused = run_cli("migrate", command, *where, "--log", log, "--trust-log", status=2)
        assert "legacy.layer_order is 'groups'" in refused.stderr
    run_cli("migrate", "apply", *where)
    assert [hit(native, cold, request) for _ in range(2)] == [0, 64]
