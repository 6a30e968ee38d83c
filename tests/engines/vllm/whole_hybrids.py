# ruff: noqa: F401, F811 (fixtures are imported by name)
"""Hybrid models in a whole vLLM engine on a CPU. Run it with `make test-vllm-hybrids`."""

import random

import pytest

from engines.lmcache.mp_server import MPServer
from engines.vllm import tiny_hybrids
from engines.vllm.whole_engine import DRIVEN, HYBRID, distance, generate, ours, stock
from keyengine import KeyEngine, Request
from keyengine.stores import lookup, open_store

CHUNK = 128
EACH, PACKED, SEPARATE = "each", "packed", "separate"
WINDOWED = {"block_size": 32}
RECURRENT = {"block_size": CHUNK, "mamba_cache_mode": "align", "max_num_batched_tokens": CHUNK}
EXACT = 0.02  # a hit and a cold run end with a step of the same few tokens
FAR = 0.1
TOKENS = random.Random(0).choices(range(3, tiny_hybrids.VOCABULARY), k=389)
LONG, SHORT = {"tokens": TOKENS}, {"tokens": TOKENS[:261]}
each_hybrid = pytest.mark.parametrize(
    ("name", "objects"),
    # On a CPU, LMCache moves a recurrent state only in the mode engine_driven.
    [
        ("lfm2", EACH),
        ("gemma3", SEPARATE),
        ("granite", EACH),
        ("qwen3-next", EACH),
        ("gemma3", PACKED),
    ],
)


@pytest.fixture
def server(tmp_path, objects):
    flags = ["--separate-object-groups"] * (objects == SEPARATE)
    server = MPServer(tmp_path / "store", CHUNK, memory_gb=0.2, transfer_mode="auto", flags=flags)
    yield server
    server.stop()


@pytest.fixture
def engine(tmp_path, name, objects):
    return {
        "model": tiny_hybrids.write_model(name, tmp_path / name),
        "skip_tokenizer_init": True,
        "enable_prefix_caching": True,
        "max_num_batched_tokens": CHUNK,
        "max_num_seqs": 2,
    } | (WINDOWED if name == "gemma3" else RECURRENT)


def mode_of(objects):
    return "engine_driven" if objects == EACH else DRIVEN


def ours_in(phase, server, objects, config_file):
    transfer = ours(server, {"phase": phase}, mode_of(objects), HYBRID)
    transfer["kv_connector_extra_config"] |= {
        "keyengine.separate_object_groups": objects == SEPARATE,
        "keyengine.write_config": str(config_file),
    }
    return transfer


def check_same(answer, cold):
    assert answer["tokens"] == cold["tokens"] and distance(answer, cold) < EXACT


def check_lookup(server, config_file):
    keys = KeyEngine(config_file)
    plans = [keys.plan(Request(ask["tokens"])) for ask in (LONG, SHORT)]
    with open_store(server.folder) as store:
        assert [lookup(keys, store, plan.reads).tokens for plan in plans] == [384, 256]


@each_hybrid
def test_a_hybrid_hits_only_for_its_own_identity(generate, server, engine, objects, tmp_path):
    engine |= {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["qkv_proj"]}
    a, b = (tiny_hybrids.write_lora(tmp_path / f"lora-{seed}", seed) for seed in (1, 2))
    others = [SHORT | {"salt": "s"}, *(LONG | {"lora": lora} for lora in (a, b, b))]
    transfer = ours_in("native", server, objects, tmp_path / "config.toml")
    answers = generate(engine, transfer, [LONG, LONG, SHORT, *others])
    assert [answer["hit"] for answer in answers] == [0, 384, 256, 0, 0, 0, 384]
    cold, again, shorter, shorter_cold, with_a, with_b, with_b_again = answers
    for pair in ((again, cold), (shorter, shorter_cold), (with_b_again, with_b)):
        check_same(*pair)
    assert distance(with_a, with_b) > FAR
    check_lookup(server, tmp_path / "config.toml")


@each_hybrid
def test_it_hits_what_stock_stored_as_stock_does(generate, server, engine, objects, tmp_path):
    of_stock = generate(engine, stock(server, mode_of(objects)), [LONG, LONG, SHORT])
    assert [answer["hit"] for answer in of_stock] == [0, 384, 256]
    transfer = ours_in("legacy", server, objects, tmp_path / "config.toml")
    answers = generate(engine, transfer, [LONG, SHORT])
    assert [answer["hit"] for answer in answers] == [384, 256]
    check_same(answers[0], of_stock[0])
    check_same(answers[1], of_stock[2])
    check_lookup(server, tmp_path / "config.toml")
