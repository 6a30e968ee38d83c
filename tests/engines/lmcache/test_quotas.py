# ruff: noqa: F401, F811 (fixtures are imported by name)
"""An MP server's quotas go by the salt that it is sent."""

import httpx
import pytest

from engines.lmcache.fixtures import cold, wait_for_store
from engines.lmcache.mp_server import MPServer
from engines.lmcache.rig import CHUNK, Engine, check, prompt
from keyengine.stores import open_store
from support import run_cli, wait_until

WARNING = "a quota that is set on the salt does not apply"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quotas") / "store"
    started = MPServer(folder, CHUNK, eviction={"eviction_policy": "IsolatedLRU"}, has_http=True)
    yield started
    started.stop()


def call(server, method, route, **body):
    answer = httpx.request(method, server.http_url + route, json=body or None, trust_env=False)
    return answer.raise_for_status().json()


def test_a_quota_holds_on_the_handle_and_one_on_the_salt_is_warned_of(server, cold, caplog):
    handle = run_cli("tenant", stdin="moved\n").stdout.strip()
    for name in (handle, "left-behind"):
        call(server, "PUT", f"/quota/{name}", limit_gb=1)
    kept, lost = prompt(70, cache_salt="moved"), prompt(70, cache_salt="left-behind")
    with Engine("mp", server.options) as engine, open_store(server.folder) as store:
        engine.run(prompt(70))
        assert WARNING not in caplog.text
        engine.run(kept)
        names = wait_for_store(engine, server.folder, kept)
        engine.run(lost)
        other = engine.connector.adapter.engine.keys(lost).scope.tenant

        def bytes_of(name):
            return call(server, "GET", f"/quota/{name}")["current_usage_gb"]

        # The server evicts once a second, so the tenant's chunks may go before they are seen.
        for _ in range(20):
            engine.run(prompt(70, cache_salt="left-behind"))
            if was_stored := bytes_of(other) > 0:
                break
        assert was_stored
        wait_until(lambda: bytes_of(other) == 0, "the eviction")
        assert all(store.contains(names))
        call(server, "POST", "/cache/clear")
        assert [check(engine, cold, request) for request in (kept, lost)] == [64, 0]
    [warning] = [record.getMessage() for record in caplog.records if WARNING in record.message]
    assert handle in warning
    assert "moved" not in warning


def test_phase_legacy_sends_the_salt_itself(server, caplog):
    call(server, "PUT", "/quota/as-before", limit_gb=1)
    with Engine("mp", server.options | {"keyengine.config": {"phase": "legacy"}}) as engine:
        engine.run(prompt(70, cache_salt="as-before"))
    wait_until(lambda: call(server, "GET", "/quota/as-before")["current_usage_gb"], "the store")
    assert WARNING not in caplog.text
