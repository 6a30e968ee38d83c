# ruff: noqa: F401, F811 (fixtures are imported by name)
"""Each connector and `KeyedScheduler` take `portable`, under vLLM's real Scheduler."""

import pytest
import torch

from engines.lmcache.fixtures import cold, folder, mp_server, path, start, wait_for_store
from engines.lmcache.rig import BLOCK, CHUNK, HEAD, LAYERS, Engine, check, prompt
from engines.vllm.keyed.harness import keyed
from keyengine import KeyEngine
from keyengine.adapters.transformers import CHUNK_LAYOUT, decode_chunk
from keyengine.adapters.vllm import to_config
from keyengine.stores import open_store
from support import ROOT

PORTABLE = {"portable": True}


def adapter_s_digests(engine, request, chunk_size):
    """What the suite in tests/adapters/portable checks, with no connector or scheduler."""
    config = to_config(engine.config, PORTABLE, chunk_size=chunk_size)
    assert config.namespace["portable"] == 1
    return KeyEngine(config).keys(request).digest_list()


def test_a_connector_adds_nothing_to_the_namespace(start, folder, cold):
    engine, request = start(config=PORTABLE), prompt(40, ("red", 40), 20, cache_salt="acme")
    assert check(engine, cold, request) == 0
    wait_for_store(engine, folder, request)
    found = engine.connector.adapter.engine.keys(request).digest_list()
    assert found == adapter_s_digests(engine, request, CHUNK)
    assert [check(start(config=each), cold, request) for each in (PORTABLE, {})] == [96, 0]


def test_nor_does_the_keyed_scheduler():
    engine = keyed(options={"keyengine.config": PORTABLE})
    request = prompt(40, ("red", 40), 20, cache_salt="acme")
    hashes = engine.add(request).block_hashes
    assert list(hashes) == adapter_s_digests(engine, request, BLOCK)


def test_the_example_connector_stores_the_chunks_of_transformers(tmp_path, monkeypatch, cold):
    monkeypatch.syspath_prepend(ROOT / "examples/vllm_connector")
    names = {
        "kv_connector": "DirectoryConnector",
        "kv_connector_module_path": "directory_connector",
    }
    options = {"store": str(tmp_path), "keyengine.config": PORTABLE}
    request = prompt(40)
    with Engine("example", options, transfer=names) as engine, open_store(tmp_path) as store:
        keys = engine.connector.adapter.engine
        if "cpu_kernel" in keys.config.layout:
            pytest.skip("this CPU's kernel orders a block in a way that the example does not read")
        assert keys.config.layout == CHUNK_LAYOUT
        assert [check(engine, cold, request) for _ in range(2)] == [0, 32]
        first = keys.stored_names(keys.keys(request))[0]
        shapes = [[each.shape for each in pair] for pair in decode_chunk(first, store.get(first))]
        assert shapes == [[torch.Size([1, 1, BLOCK, HEAD])] * 2] * LAYERS
        store.put(first, b"damaged")
        assert [check(engine, cold, request) for _ in range(2)] == [0, 32]
