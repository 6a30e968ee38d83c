# ruff: noqa: F401, F811 (fixtures are imported by name)
"""An MP server that fails must cost hits, and never the engine."""

import pytest

from engines.lmcache.fixtures import cold, mp_server
from engines.lmcache.hybrid_rig import HybridEngine
from engines.lmcache.rig import Engine, check, prompt
from engines.vllm.builders import RELEASE
from keyengine.adapters.lmcache import mp_pins
from support import wait_until


def test_a_weight_update_while_the_server_is_down_caches_once_it_is_back(mp_server, cold, tmp_path):
    version = tmp_path / "version"
    version.write_text("a")
    options = {
        "lmcache.mp.mq_timeout": 3,
        "lmcache.mp.heartbeat_interval": 1.0,
        "keyengine.weight_version_file": str(version),
    }
    request = prompt(70)
    with Engine("mp", mp_server.options | options) as engine:
        wait_until(lambda: check(engine, cold, request) == 64, "a hit", 60)
        mp_server.stop()
        try:
            version.write_text("b")
            assert [check(engine, cold, request) for _ in range(2)] == [0, 0]
        finally:
            mp_server.start()
        wait_until(lambda: check(engine, cold, request) == 64, "a hit", 60)


@pytest.mark.skipif(RELEASE < (0, 32), reason="vLLM hides its blocks from a connector")
def test_a_store_that_is_never_answered_does_not_keep_vllm_from_preempting(mp_server, monkeypatch):
    monkeypatch.setattr(mp_pins, "PATIENCE_SECONDS", 0.2)
    options = mp_server.options | {"lmcache.mp.mp_transfer_mode": "lmcache_driven"}
    with HybridEngine((16, "all"), "mp", options, blocks=19, step=64) as engine:
        # A server loses its answer only in a restart that falls between two heartbeats.
        monkeypatch.setattr(engine.worker, "build_connector_worker_meta", lambda: None)
        requests = [engine.add(prompt(length), max_tokens=100) for length in (40, 20)]
        engine.drain()
        assert len(engine.connector._pins) > 0
    assert sum(request.num_preemptions for request in requests) > 0
