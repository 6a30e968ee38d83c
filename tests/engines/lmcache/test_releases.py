# ruff: noqa: F401, F811 (fixtures are imported by name)
"""Which LMCache may start, and with which others it shares entries."""

import pytest
import zmq
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from engines.lmcache.fixtures import cold, folder, mp_server, path, start
from engines.lmcache.installs import claim_release
from engines.lmcache.rig import check, engine_config, kv_cache_config, prompt
from engines.lmcache.test_token_database import METADATA, SETTINGS, lmcache_config
from keyengine import ConfigError
from keyengine.adapters.lmcache import KeyEngineTokenDatabase, stock
from keyengine.adapters.lmcache.mp_clients import connected
from keyengine.adapters.lmcache.versions import SUPPORTED, LMCacheRelease
from support import make_engine, quiet_ports

on_newest = pytest.mark.skipif(stock.release().name != SUPPORTED, reason="a trial acts as 0.5.7")
TRIAL = {"keyengine.try_lmcache": "0.5.8"}


@pytest.fixture
def install(tmp_path, monkeypatch):
    return lambda version: monkeypatch.syspath_prepend(claim_release(tmp_path, version))


def connect(path, options):
    config = engine_config(path, options)
    return KVConnectorFactory.create_connector(
        config, KVConnectorRole.SCHEDULER, kv_cache_config(8)
    )


@pytest.mark.parametrize("version", ["0.5.5", "0.5.6+cu129", "0.5.7.post1", "0.5.7.post2+rocm"])
def test_any_build_of_a_tested_release_is_that_release(version):
    assert LMCacheRelease.of(version).is_tested


@pytest.mark.parametrize(
    ("version", "tried", "advice"),
    [
        ("0.5.4", "0.5.4", "pip install"),
        ("0.5.7rc1", "0.5.7rc1", "pip install"),
        ("0.5.70", None, 'keyengine.try_lmcache to "0.5.70"'),
        ("0.6.0", "0.5.8", "try_lmcache names '0.5.8'"),
        ("0.5.8.dev3", "0.5.8", 'to "0.5.8.dev3"'),
    ],
)
def test_another_lmcache_stops_the_start(path, install, version, tried, advice):
    install(version)
    with pytest.raises(ConfigError, match=f"LMCache {version} is not supported") as refusal:
        connect(path, {"keyengine.try_lmcache": tried})
    assert advice in str(refusal.value)
    assert refusal.value.reason == "lmcache_version"


@on_newest
def test_a_tried_release_works_and_shares_only_once_that_is_waived(start, cold, install, caplog):
    request, tested = prompt(70), start(TRIAL)
    assert "0.5.8" not in caplog.text
    tested.run(request)
    tested.flush()
    install("0.5.8.post1")
    tried = start(TRIAL)
    assert "not tested with LMCache 0.5.8" in caplog.text
    assert [check(tried, cold, request) for _ in range(2)] == [0, 64]
    waived = start(TRIAL, {"waive": ["lmcache.release"]})
    assert waived.connector.adapter.engine.scope == tested.connector.adapter.engine.scope


@on_newest
def test_a_trial_names_all_that_is_missing_at_once(install, monkeypatch):
    def reordered(self, packed_token_ids, request_id, cache_salt="", request_configs=None): ...
    def demanding(self, request_id, reason): ...

    clients = stock.module("lmcache.integration.vllm.vllm_multi_process_adapter")
    monkeypatch.setattr(clients.LMCacheMPSchedulerAdapter, "maybe_submit_lookup_request", reordered)
    monkeypatch.setattr(clients.LMCacheMPSchedulerAdapter, "end_session", demanding)
    monkeypatch.delattr(clients.LMCacheMPWorkerAdapter, "is_healthy")
    monkeypatch.delattr(clients, "LoadStoreOp")
    install("0.5.8")
    with pytest.raises(ConfigError, match="lacks what keyengine uses") as refusal:
        connect("mp", TRIAL)
    faults = str(refusal.value).replace(f"  {clients.__name__}.", "").splitlines()[1:]
    assert [fault.split(" ", 2)[:2] for fault in faults] == [
        ["LoadStoreOp", "is"],
        ["LMCacheMPSchedulerAdapter.end_session", "does"],
        ["LMCacheMPSchedulerAdapter.maybe_submit_lookup_request", "takes"],
        ["LMCacheMPWorkerAdapter.is_healthy", "is"],
    ]


@on_newest
def test_the_token_database_takes_a_trial_too(install):
    def build(tried, **settings):
        keys = make_engine(**SETTINGS, **settings)
        database = KeyEngineTokenDatabase(keys, lmcache_config(), METADATA, try_lmcache=tried)
        return list(database.process_tokens([1] * 8))

    tested = build(None)
    install("0.5.8")
    with pytest.raises(ConfigError, match=r'set try_lmcache to "0\.5\.8"'):
        build(None)
    with pytest.raises(ConfigError, match=r"to \[layout\]"):
        build("0.5.8")
    assert build("0.5.8", layout={"lmcache.release": "0.5.8"}) != tested
    assert build("0.5.8", waive=["lmcache.release"]) == tested


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("version", ["0.5.5", SUPPORTED])
def test_an_earlier_release_parts_the_models_that_it_stores_otherwise(
    start, install, version, is_sparse
):
    install(version)
    engine = start(text_config={"index_topk": 2048} if is_sparse else {})
    layout = engine.connector.adapter.engine.config.layout
    assert layout.get("lmcache.release") == (version if is_sparse and version == "0.5.5" else None)


def test_a_client_can_start_right_after_another_has_closed(mp_server):
    url, context = f"tcp://127.0.0.1:{mp_server.port}", zmq.Context.instance()
    for _ in range(200):
        client = connected(lambda: stock.RequestClientFactory.create(url, context=context))
        assert client.ping(None).result(10)
        client.close()


def test_a_server_that_is_not_there_is_named():
    url = f"tcp://127.0.0.1:{quiet_ports(1)[0]}"
    with pytest.raises(ConnectionError, match=f"{url} did not answer within 0.2 s"):
        connect("mp", {"lmcache.mp.server_urls": url, "lmcache.mp.mq_timeout": 0.2})
