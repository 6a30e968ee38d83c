# ruff: noqa: F401, F811 (fixtures are imported by name)
"""What LMCache's own connectors have: figures, several servers, lazy offload, prefill/decode."""

import pytest

from engines.lmcache.fixtures import (
    cold,
    folder,
    mp_server,
    path,
    separating_server,
    start,
    wait_for_store,
)
from engines.lmcache.peer import PEER, SENT
from engines.lmcache.rig import CONNECTORS, Engine, check, prompt, same, text
from engines.vllm.builders import RELEASE
from keyengine import ConfigError, KeyEngine, Request
from keyengine.adapters.lmcache import stock
from keyengine.stores import lookup, open_store
from support import wait_until

on_mp = pytest.mark.parametrize("path", ["mp"])
from_0_32 = pytest.mark.skipif(RELEASE < (0, 32), reason="vLLM hides its blocks from a connector")


def response_params(engine, request):
    """The `kv_transfer_params` that vLLM returns to the client."""
    outputs = []
    update = engine.scheduler.update_from_output

    def recording(*arguments):
        for batch in update(*arguments).values():
            outputs.extend(batch.outputs)

    engine.scheduler.update_from_output = recording
    result = engine.run(request)
    del engine.scheduler.update_from_output
    return outputs[-1].kv_transfer_params, result


@on_mp
def test_the_mp_connector_reports_what_stock_reports_and_only_when_asked(start):
    def reports(engine, filler):
        tokens = text(100)
        filler.run(Request(tokens))
        engine.run(Request(tokens[:50]))
        asking = Request(tokens, request_configs={"cached_token_stats": True})
        return [response_params(engine, each)[0] for each in (asking, Request(tokens))]

    counts = {
        "num_vllm_cached_tokens": 48,
        "num_lmcache_cached_tokens": 96,
        "num_lmcache_extra_cached_tokens": 48,
    }
    for is_stock in (False, True) if RELEASE >= (0, 32) else (False,):
        engine = start(stock=is_stock, prefix_caching=True)
        assert reports(engine, start(stock=is_stock)) == [{"cached_token_stats": counts}, None]


@pytest.mark.parametrize("path", ["inprocess"])
def test_the_in_process_connector_reports_what_its_config_asks_for(start):
    engine = start({"lmcache.extra_config": {"enable_cache_usage_details_in_response": True}})
    request = prompt(70)
    reported = [response_params(engine, request)[0] for _ in range(2)]
    assert reported == [{"num_lmcache_cached_tokens": tokens} for tokens in (0, 64)]
    params, result = response_params(start(), request.replace(request_configs={"ret_first_tok": 1}))
    assert params == {"first_tok": result.output[0]}


def urls(*servers):
    return {"lmcache.mp.server_urls": [f"127.0.0.1:{server.port}" for server in servers]}


@on_mp
def test_each_of_several_servers_has_its_ranks_under_names_of_its_own(
    start, mp_server, separating_server, tmp_path
):
    servers, cold = [mp_server, separating_server], Engine(ranks=2)
    written = {"keyengine.write_config": str(tmp_path / "resolved.toml")}
    engine, request = start(urls(*servers) | written, ranks=2), prompt(100)
    assert [check(engine, cold, request) for _ in range(2)] == [0, 96]

    configs = [KeyEngine(tmp_path / name) for name in ("resolved.toml", "resolved.1.toml")]
    for own, server in enumerate(servers):
        with open_store(server.folder) as store:

            def hits(store=store):
                return [lookup(keys, store, [keys.keys(request)]).tokens for keys in configs]

            wait_until(lambda own=own: hits()[own] == 96, "a server's entries")
            assert hits()[1 - own] == 0

    # Under LMCache's own names each rank would now load the other's KV.
    assert check(start(urls(*reversed(servers)), ranks=2), cold, request) == 0
    assert check(start(urls(*servers), ranks=2), cold, request) == 96


@on_mp
def test_a_hit_is_what_every_server_has(start, mp_server, separating_server, monkeypatch):
    engine, tokens = start(urls(mp_server, separating_server), ranks=2), text(100)
    cold = Engine(ranks=2)
    engine.run(Request(tokens[:40]))
    with monkeypatch.context() as outage:
        outage.setattr(engine.ranks[1].connector, "wait_for_save", lambda: None)
        engine.run(Request(tokens))
    assert [check(engine, cold, Request(tokens)) for _ in range(2)] == [32, 96]


@on_mp
def test_servers_that_do_not_divide_the_ranks_stop_the_start(start, mp_server, separating_server):
    with pytest.raises(ConfigError, match=r"does not divide 1 rank"):
        start(urls(mp_server, separating_server))
    with pytest.raises(ConfigError, match="names a server twice"):
        start(urls(mp_server, mp_server), ranks=2)


LAZY = {"lmcache.mp.lazy_offload": True}
FIFO = LAZY | {"lmcache.mp.lazy_offload_policy": "FIFO", "lmcache.mp.lazy_offload_threshold": 2}
READER = {"kv_role": "kv_consumer"}


@on_mp
@from_0_32
@pytest.mark.parametrize("options", [LAZY, FIFO], ids=["near eviction", "in turn"])
def test_lazy_offload_stores_later_and_gives_its_blocks_back(start, cold, options):
    if options is LAZY and not stock.release().has_eviction_aware_offload:
        for name, value in [("policy", "EVICTION_AWARE"), ("horizon_steps", 3)]:
            with pytest.raises(ConfigError, match=rf"0\.5\.5 lacks the .*lazy_offload_{name}"):
                start(LAZY | {f"lmcache.mp.lazy_offload_{name}": value}, prefix_caching=True)
        return
    engine, reader = start(options, prefix_caching=True, blocks=40), start(transfer=READER)
    first = prompt(70)
    engine.run(first)
    assert check(reader, cold, first) == 0
    for _ in range(8):
        check(engine, cold, prompt(70))
    assert check(reader, cold, first) == 64
    engine.drain(until=lambda: not engine.connector.has_pending_push_work())
    assert engine.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == 39


@on_mp
@from_0_32
@pytest.mark.parametrize("is_refilled", [True, False])
def test_a_deferred_chunk_is_stored_only_with_the_kv_that_its_keys_name(
    start, cold, tmp_path, is_refilled
):
    version, request = tmp_path / "version", prompt(70)
    version.write_text("old")
    versioned = {"keyengine.weight_version_file": str(version)}
    engine = start(FIFO | versioned, prefix_caching=True, blocks=6 if is_refilled else 64)
    engine.run(request)
    manager = engine.scheduler.kv_cache_manager
    before = [block.block_hash for block in manager.block_pool.blocks]
    version.write_text("new")
    engine.weights = "new"
    if is_refilled:
        # Until other weights have filled the same blocks, under the same hashes of vLLM's.
        for _ in range(6):
            assert engine.scheduler.reset_prefix_cache()
            engine.run(request.replace(request_configs={"lmcache.skip_save": True}))
            if is_alike := before == [block.block_hash for block in manager.block_pool.blocks]:
                break
        assert is_alike
        engine.connector._lazy._policy._queue._threshold = 1
        engine.run(prompt(5))
    else:
        engine.run(prompt(70))
        engine.run(prompt(5))
    version.write_text("old")
    assert check(start(versioned, transfer=READER), cold, request) == (0 if is_refilled else 64)


@on_mp
@pytest.mark.parametrize("ours_is_first", [False, True])
def test_prefill_and_decode_through_multi_connector(start, cold, mp_server, ours_is_first):
    ours = {
        "kv_connector": CONNECTORS["mp"],
        "kv_connector_module_path": "keyengine.adapters.lmcache",
        "kv_role": "kv_both",
        "kv_connector_extra_config": mp_server.options,
    }
    options = {"connectors": [ours, PEER] if ours_is_first else [PEER, ours]}
    multi = {"kv_connector": "MultiConnector", "kv_connector_module_path": None}
    tokens = text(100)
    with (
        Engine("multi", options, transfer=multi) as prefill,
        Engine("multi", options, transfer=multi) as decode,
    ):
        for hit in (0, 96):
            asked = {"do_remote_decode": True, "cached_token_stats": True}
            params, result = response_params(prefill, Request(tokens, request_configs=asked))
            figures = params.get("cached_token_stats", {})
            assert result.hit == hit
            assert figures.get("num_lmcache_cached_tokens") == (hit if RELEASE >= (0, 32) else None)
            assert params["remote_request_id"] in SENT
            # A proxy passes the prefill engine's answer on. The first connector with a hit loads.
            decoded = decode.run(Request(tokens, request_configs=params), max_tokens=9)
            same(decoded, cold.run(Request(tokens), max_tokens=9))
            assert decoded.hit == (96 if ours_is_first else 99)
        for engine in (prefill, decode):
            assert engine.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == 511
        bypasses = decode.connector._connectors[not ours_is_first].adapter.bypasses
    assert bypasses == ({} if ours_is_first else {"foreign_kv": 2})


@on_mp
def test_another_connector_s_load_of_less_than_a_block_is_not_stored(start, cold, mp_server):
    ours = {
        "kv_connector": CONNECTORS["mp"],
        "kv_connector_module_path": "keyengine.adapters.lmcache",
        "kv_role": "kv_both",
        "kv_connector_extra_config": mp_server.options,
    }
    multi = {"kv_connector": "MultiConnector", "kv_connector_module_path": None}
    tokens = text(128)
    prefill = Engine("multi", {"connectors": [PEER]}, transfer=multi)
    prefill.weights = "other"
    sent = prefill.add(Request(tokens, request_configs={"do_remote_decode": True}))
    prefill.drain()
    from_peer = {"do_remote_prefill": True, "remote_request_id": sent.request_id}
    both = {"connectors": [PEER, ours]}
    with Engine("multi", both, transfer=multi, prefix_caching=True) as decode:
        decode.run(Request(tokens[:112] + text(3)))
        assert decode.run(Request(tokens, request_configs=from_peer)).hit == 127
        assert decode.connector._connectors[1].adapter.bypasses == {"foreign_kv": 1}
    assert check(start(), cold, Request(tokens + text(5))) == 96
