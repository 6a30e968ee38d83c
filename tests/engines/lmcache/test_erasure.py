# ruff: noqa: F401, F811 (fixtures are imported by name)
"""An MP server goes on serving from memory what has left its store, until `erase` is told of it."""

import json

import pytest

from engines.lmcache.fixtures import cold, wait_for_store
from engines.lmcache.mp_server import MPServer
from engines.lmcache.rig import CHUNK, Engine, check, prompt
from support import run_cli

API_KEY = "a-key-for-this-test-only-0123456789"


@pytest.fixture
def server(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("LMCACHE_HTTP_API_KEY", API_KEY)
        server = MPServer(tmp_path / "store", CHUNK, transfer_mode="auto", has_http=True)
    yield server
    server.stop()


def test_a_tenant_is_erased_from_an_mp_server_s_memory(server, cold):
    erased, kept = (prompt(70, cache_salt=salt) for salt in ("acme", "zeta"))
    address = server.http_url
    erase = ["store", "erase", "--store", server.folder, "--salt", "acme", "--yes", "--json"]
    with Engine("mp", server.options) as engine:
        for request in (erased, kept):
            assert check(engine, cold, request) == 0
            engine.flush()
            wait_for_store(engine, server.folder, request)
        refused = json.loads(run_cli(*erase, "--mp-server", address, status=1).stdout)
        assert refused["erased"]["entries"] == 2
        assert "LMCACHE_HTTP_API_KEY" in refused["failures"][0]
        assert check(engine, cold, erased) == 64  # its files are gone
        engine.flush()
        done = run_cli(*erase, "--mp-server", address, env={"LMCACHE_HTTP_API_KEY": API_KEY})
        assert json.loads(done.stdout)["mp_servers_emptied"] == [address]
        assert [check(engine, cold, request) for request in (erased, kept)] == [0, 64]
