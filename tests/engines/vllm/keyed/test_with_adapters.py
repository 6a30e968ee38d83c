"""`KeyedScheduler` together with the connectors that hold a `VLLMAdapter`."""

from collections import Counter

import pytest

from engines.lmcache.fixtures import folder, mp_server, path, start, wait_for_store  # noqa: F401
from engines.lmcache.hybrid_rig import HybridEngine
from engines.lmcache.rig import Engine, prompt, same
from engines.vllm.builders import IMAGE_TOKEN, RELEASE, lora_request, write_adapter
from engines.vllm.keyed.harness import KEYED, digests, hit, keyed, settings
from keyengine import Media, Request
from keyengine.adapters.common.lora_files import LoRAFiles
from keyengine.adapters.vllm import screening, tracking
from keyengine.logs import read_log
from support import ROOT

# ruff: noqa: F811


def test_stored_names_are_those_without_it_and_both_caches_hit(start, folder):
    writer, plain, reader = start(**settings()), start(), start(**settings(is_async=True))
    asked = prompt(20, ("green", 40), 25, cache_salt="acme")
    assert hit(writer, asked) == 0
    wait_for_store(plain, folder, asked)
    assert [hit(engine, asked) for engine in (plain, reader, reader)] == [64, 64, 80]
    assert digests(writer, asked) == digests(keyed(), asked)


def test_each_thing_is_done_once_for_a_request(start, tmp_path, monkeypatch):
    lora = lora_request("a", write_adapter(tmp_path / "a", "weights"))
    engine = start({"keyengine.request_log": str(tmp_path / "log")}, **settings())
    hit(engine, prompt(40), lora=lora)
    calls = Counter()

    def count(holder, name):
        original = getattr(holder, name)
        monkeypatch.setattr(
            holder, name, lambda *args, **more: calls.update([name]) or original(*args, **more)
        )

    count(tracking, "read_request")
    count(screening, "check_fields")
    count(LoRAFiles, "now")
    built = engine.add(prompt(70), lora=lora, max_tokens=8)
    while not built.num_output_tokens:
        calls["now"] = 0
        engine.step()
        assert calls["now"] == 1
    assert calls["read_request"] == calls["check_fields"] == 1
    engine.drain()
    for refused in ({"mrope_position_delta": 5}, {"lmcache.no_such_option": 1}):
        hit(engine, prompt(70, request_configs=refused))
    assert sum(engine.scheduler.bypasses.values()) == 2
    assert engine.connector.adapter.bypasses == engine.scheduler.bypasses
    engine.connector.adapter.close()
    assert len(list(read_log(tmp_path / "log"))) == 4


def test_a_local_hit_is_stored_on_after_a_change_of_weights(start, folder):
    """Without `KeyedScheduler` the connector cannot trust such a hit until a reset."""
    engine, short = start(**settings()), prompt(40)
    hit(engine, short)
    engine.connector.adapter.set_weight_version("2")
    engine.weights = "2"
    longer = Request([*short.tokens, *prompt(60).tokens])
    assert [hit(engine, short), hit(engine, longer)] == [0, 32]
    wait_for_store(engine, folder, longer)
    assert engine.scheduler.bypasses == {}


def test_a_uuid_hits_locally_and_is_not_stored(start):
    engine, other = start(**settings()), start(**settings())
    asked = Request([*[IMAGE_TOKEN] * 70, *prompt(5).tokens], [Media("uuid:bird", 0, 70)])
    assert [hit(each, asked) for each in (engine, engine, other)] == [0, 64, 0]
    assert engine.scheduler.bypasses == {"untrusted_uuid": 2}


@pytest.mark.parametrize("path", ["mp"])
def test_blocks_have_digests_while_the_connector_is_in_phase_legacy(start):
    config = {"phase": "legacy", "producers": ["placeholder_substitution", "cache_salt"]}
    engine, asked = start(config=config, **settings()), prompt(20, ("green", 40), 25)
    assert engine.add(asked).block_hashes == digests(keyed(), asked)
    engine.drain()


@pytest.mark.skipif(RELEASE < (0, 32), reason="this release shows a connector no hybrid blocks")
def test_hybrid_groups_get_a_cold_run_s_kv_from_both_caches(mp_server):
    groups, asked = ("state", 48, "all"), prompt(97)
    options = mp_server.options | {"lmcache.mp.mp_transfer_mode": "engine_driven"}
    expected = HybridEngine(groups, blocks=128).run(asked)
    with HybridEngine(groups, "mp", options, scheduler={"scheduler_cls": KEYED}) as engine:
        results = [engine.run(asked), engine.run(asked), engine.run_afresh(asked)]
    assert [same(result, expected).hit for result in results] == [0, 96, 96]


def test_the_example_connector_shares_its_state_too(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/vllm_connector")
    names = {
        "kv_connector": "DirectoryConnector",
        "kv_connector_module_path": "directory_connector",
    }
    asked, shifted = prompt(40), prompt(40, request_configs={"mrope_position_delta": 5})
    with Engine("example", {"store": str(tmp_path)}, transfer=names, **settings()) as engine:
        assert [hit(engine, asked), hit(engine, shifted)] == [0, 0]
        engine.scheduler.reset_prefix_cache()
        assert hit(engine, asked) == 32
        assert engine.connector.adapter.bypasses == {"refused_field": 1}
        assert engine.add(asked).block_hashes == digests(keyed(), asked)
