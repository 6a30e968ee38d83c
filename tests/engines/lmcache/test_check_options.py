# ruff: noqa: F401, F811 (fixtures are imported by name)
"""Which engines take `keyengine.check_rate`, and how a worker reads their KV."""

from types import SimpleNamespace

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from engines.lmcache.fixtures import cold, mp_server
from engines.lmcache.peer import PEER
from engines.lmcache.rig import BLOCK, Engine, engine_config, kv_cache_config, prompt, same
from engines.lmcache.test_events import KEYED
from engines.vllm.builders import RELEASE, build_config
from keyengine import ConfigError
from keyengine.adapters.lmcache import check_support
from keyengine.adapters.lmcache.check_probes import Probe, Prober, Spot
from keyengine.adapters.lmcache.grouping import Group
from keyengine.adapters.vllm import VLLMAdapter
from keyengine.adapters.vllm.options import Options

ALWAYS = {"keyengine.check_rate": 1}
MULTI = {"kv_connector": "MultiConnector", "kv_connector_module_path": None}
from_0_32 = pytest.mark.skipif(RELEASE < (0, 32), reason="earlier releases refuse the option")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("check_rate", value) for value in (-0.1, 1.5, float("nan"), "0.5", True, None)),
        ("legacy_check_rate", 2),
        *(("check_tolerance", value) for value in (0, -1, float("inf"), "tight")),
    ],
)
def test_a_bad_value_is_named(name, value):
    transfer = SimpleNamespace(kv_connector_extra_config={f"keyengine.{name}": value})
    with pytest.raises(ConfigError, match=f"keyengine.{name}"):
        Options.read(SimpleNamespace(kv_transfer_config=transfer))


def test_it_is_refused_where_nothing_would_act_on_it():
    with pytest.raises(ConfigError, match="only keyengine's LMCache connectors"):
        VLLMAdapter(build_config(options=ALWAYS))
    with pytest.raises(ConfigError, match="only keyengine's LMCache connectors"):
        Engine(prefix_caching=True, scheduler=KEYED, parts={"additional_config": ALWAYS})


@pytest.mark.skipif(RELEASE >= (0, 32), reason="later releases take the option")
def test_an_early_release_refuses_it(mp_server):
    with pytest.raises(ConfigError, match=r"only from 0\.32 on"):
        Engine("mp", mp_server.options | ALWAYS)


@from_0_32
def test_it_is_refused_where_a_verdict_could_not_be_kept(mp_server):
    caches = kv_cache_config(8)
    config = engine_config("mp", mp_server.options | ALWAYS, ranks=2)
    with pytest.raises(ConfigError, match="not vLLM's Scheduler"):
        KVConnectorFactory.create_connector(config, KVConnectorRole.SCHEDULER, caches)
    config.parallel_config.distributed_executor_backend = "external_launcher"
    with pytest.raises(ConfigError, match="its own verdict"):
        KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, caches)
    config.cache_config.block_size = 1
    with pytest.raises(ConfigError, match="blocks of one token"):
        KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, caches)
    ragged = engine_config("inprocess", ALWAYS | {"lmcache.chunk_size": 24})
    with pytest.raises(ConfigError, match="ends inside a block"):
        KVConnectorFactory.create_connector(ragged, KVConnectorRole.WORKER, caches)


@from_0_32
def test_it_works_only_beside_connectors_that_send_at_a_request_s_end(mp_server, cold, monkeypatch):
    ours = {
        "kv_connector": "KeyEngineMPConnector",
        "kv_connector_module_path": "keyengine.adapters.lmcache",
        "kv_role": "kv_both",
        "kv_connector_extra_config": mp_server.options | ALWAYS,
    }
    with pytest.raises(ConfigError, match="'PeerConnector' may store KV before"):
        Engine("multi", {"connectors": [PEER, ours]}, transfer=MULTI)
    plain = ours | {"kv_connector_extra_config": mp_server.options}
    with pytest.raises(ConfigError, match="move them to the entry"):
        Engine("multi", {"connectors": [plain]} | ALWAYS, transfer=MULTI)
    monkeypatch.setattr(check_support, "_SEND_AT_THE_END", ["PeerConnector"])  # it stands for NIXL
    with Engine("multi", {"connectors": [PEER, ours]}, transfer=MULTI) as engine:
        sound, wrong = prompt(40), prompt(40)
        engine.run(sound)
        engine.weights = "other"
        engine.run(wrong)
        engine.weights = "base"
        assert same(engine.run(sound), cold.run(sound)).computed == 9
        assert same(engine.run(wrong), cold.run(wrong)).computed == 9 + 40


def prober_of(cache, stated, dtype=torch.bfloat16, quantization=None):
    config = SimpleNamespace(
        cache_config=SimpleNamespace(cache_dtype=stated),
        model_config=SimpleNamespace(dtype=dtype, quantization=quantization),
    )
    return Prober(config, [Group("all", BLOCK)], 4, {"only": cache})


@pytest.mark.parametrize(
    ("stated", "name"),
    [("auto", "bfloat16"), ("fp8", "float8_e4m3fn"), ("fp8_e5m2", "float8_e5m2")],
)
def test_a_block_is_read_as_numbers_though_a_kernel_splits_it(stated, name):
    numbers = torch.ones(11, 1, BLOCK // 2, 4).to(getattr(torch, name))  # with rows to spare
    prober = prober_of(numbers if stated == "auto" else numbers.view(torch.uint8), stated)
    numbers[5, :, -1] = 1.5
    prober.copy([Probe("ticket", (Spot(2, 1 / BLOCK),))])
    numbers[5, :, -1] = 1.0
    numbers[6] = 4.0  # of the next block
    assert prober.report(None).by_ticket == [("ticket", (pytest.approx(0.5), name))]
    assert prober.report("the rest") == "the rest"


@pytest.mark.parametrize(("quantization", "name"), [(None, "float16"), ("fp8", "bfloat16")])
def test_a_quantized_model_gets_the_tolerance_of_bfloat16(quantization, name):
    prober = prober_of(torch.ones(4, 1, BLOCK, 4).half(), "auto", torch.float16, quantization)
    prober.copy([Probe("ticket", (Spot(2, 1 / BLOCK),))])
    assert prober.report(None).by_ticket == [("ticket", (0, name))]


def test_a_wrong_token_does_not_hide_beside_a_large_one():
    numbers = torch.ones(4, 1, BLOCK, 4, dtype=torch.bfloat16)
    numbers[2, :, 0] = 1000
    prober = prober_of(numbers, "auto")
    prober.copy([Probe("ticket", (Spot(2, 1 / BLOCK),))])
    numbers[2, :, -1] = 2
    assert prober.report(None).by_ticket == [("ticket", (pytest.approx(0.5), "bfloat16"))]


@pytest.mark.parametrize("stated", ["fp8_ds_mla", "nvfp4", "auto"])
def test_packed_kv_is_refused(stated):
    with pytest.raises(ConfigError, match="plain numbers"):
        prober_of(torch.zeros(4, 1, BLOCK, 4, dtype=torch.uint8), stated)


@pytest.mark.parametrize("shape", [(2, 4, BLOCK, 1, 4), (4, 1, BLOCK // 2, 4), (4, 1, 5, 4)])
def test_so_is_a_layer_whose_blocks_cannot_be_told_apart(shape):
    with pytest.raises(ConfigError, match="block by block"):
        prober_of(torch.zeros(shape), "auto")
