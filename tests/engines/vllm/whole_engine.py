"""A whole vLLM engine generates on a CPU, with real weights. Run it with `make test-vllm-cpu`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from engines.lmcache.mp_server import MPServer
from support import ROOT

VLM = {
    "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "mm_processor_kwargs": {"do_image_splitting": False},
    "limit_mm_per_prompt": {"image": 1},
    "skip_mm_profiling": True,
}
LLM = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "enable_lora": True, "max_lora_rank": 8}
MIXED = {
    "model": LLM["model"],
    "hf_overrides": {
        "layer_types": ["sliding_attention", "full_attention"] * 15,
        "sliding_window": 512,
    },
}
DRIVEN = "lmcache_driven"  # the transfer mode of a GPU
COLOURS = [{"colour": colour} for colour in ("red", "blue", "blue", "red")]
# bfloat16 sums differ with the length of the batch, so a right hit is close to a cold run.
CLOSE = 0.25


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mp") / "store"
    server = MPServer(folder, chunk_size=32, memory_gb=0.2, transfer_mode="auto")
    yield server
    server.stop()


def ours(server, config=None, mode="engine_driven"):
    options = {"keyengine.config": config, "lmcache.mp.mp_transfer_mode": mode}
    return {
        "kv_connector": "KeyEngineMPConnector",
        "kv_connector_module_path": "keyengine.adapters.lmcache",
        "kv_connector_extra_config": server.options | options,
    }


def stock(server, mode="engine_driven"):
    return {
        "kv_connector": "LMCacheMPConnector",
        "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
        "kv_connector_extra_config": server.options | {"lmcache.mp.mp_transfer_mode": mode},
    }


@pytest.fixture
def generate(tmp_path):
    def run(engine, transfer, asks):
        job = tmp_path / "job.json"
        job.write_text(json.dumps({"engine": engine, "transfer": transfer, "asks": asks}))
        paths = os.pathsep.join(map(str, [ROOT / "tests", ROOT / "examples/vllm_connector"]))
        script = [sys.executable, "-P", Path(__file__).with_name("generate.py"), job]
        subprocess.run(script, env=os.environ | {"PYTHONPATH": paths}, check=True, timeout=500)
        answers = json.loads(job.read_text())["answers"]
        print("answers:", [(answer["text"], answer["hit"]) for answer in answers])
        return answers

    return run


def distance(answer, cold):
    """The largest change in the log probability of the cold run's three likeliest first tokens."""
    likeliest = sorted(cold["logprobs"], key=cold["logprobs"].get)[-3:]
    gap = max(abs(cold["logprobs"][t] - answer["logprobs"].get(t, -99)) for t in likeliest)
    print(f"distance: {gap:.3f}")
    return gap


def check_colours(answers):
    assert [answer["text"] for answer in answers] == ["red", "blue", "blue", "red"]
    assert [answer["hit"] for answer in answers] == [0, 0, 96, 96]
    assert distance(answers[2], answers[1]) < CLOSE and distance(answers[3], answers[0]) < CLOSE


def test_images_through_an_lmcache_server(generate, server):
    check_colours(generate(VLM, ours(server), COLOURS))


def test_a_blue_image_is_red_with_identity_switched_off(generate, server):
    blind = {"producers": ["engines.vllm.generate:Blind"]}
    answers = generate(VLM, ours(server, blind), COLOURS[:2])
    assert [(answer["text"], answer["hit"]) for answer in answers] == [("red", 0), ("red", 96)]


def test_images_through_the_example_connector(generate, tmp_path):
    transfer = {
        "kv_connector": "DirectoryConnector",
        "kv_connector_module_path": "directory_connector",
        "kv_connector_extra_config": {"store": str(tmp_path / "store")},
    }
    check_colours(generate(VLM, transfer, COLOURS))


def write_lora(folder, seed):
    folder.mkdir()
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    random, weights = torch.Generator().manual_seed(seed), {}
    for layer in range(30):
        name = f"base_model.model.model.layers.{layer}.self_attn.v_proj"
        weights[f"{name}.lora_A.weight"] = torch.randn(8, 576, generator=random) * 0.1
        weights[f"{name}.lora_B.weight"] = torch.randn(192, 8, generator=random) * 0.1
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    return [folder.name, seed, str(folder)]


def test_stock_lmcache_mixes_adapters_up_and_ours_does_not(generate, server, tmp_path):
    a, b = write_lora(tmp_path / "a", 1), write_lora(tmp_path / "b", 2)
    story = "The ferry left the harbour at dawn, and the gulls followed it out to sea. " * 4
    asks = [{"text": story + "Then the captain", "lora": lora} for lora in (a, b, b)]
    answers = generate(LLM, ours(server), asks)
    assert [answer["hit"] for answer in answers] == [0, 0, 64]
    assert distance(answers[2], answers[1]) < CLOSE
    _, wrong = generate(LLM, stock(server), asks[:2])
    assert wrong["hit"] == 64
    assert distance(wrong, answers[1]) > CLOSE


def asking_for(word):
    filler = "The river runs past the old mill and under the bridge. " * 9
    return [{"text": f"The secret word is {word}. {filler}The secret word is"}]


def check_hit(answers, cold_answers):
    [answer], [cold] = answers, cold_answers
    assert (cold["hit"], answer["hit"]) == (0, 96)
    assert answer["text"] == cold["text"] and distance(answer, cold) < CLOSE


def test_both_of_lmcache_s_transfer_modes_share_entries(generate, server):
    asks = asking_for("banana")
    cold = generate(MIXED, ours(server), asks)
    check_hit(generate(MIXED, ours(server, mode=DRIVEN), asks), cold)


def test_stock_entries_of_a_mixed_model_are_read_only_if_they_are_not_grouped(
    generate, server, capfd
):
    declared = ours(server, {"phase": "legacy", "legacy": {"layer_order": "model"}}, DRIVEN)
    plain, grouped = asking_for("orange"), asking_for("lemon")
    ungrouping = MIXED | {"disable_hybrid_kv_cache_manager": True}
    cold = generate(ungrouping, stock(server, DRIVEN), plain)
    [grouped_cold] = generate(MIXED, stock(server, DRIVEN), grouped)
    right, wrong = generate(MIXED, declared, plain + grouped)
    check_hit([right], cold)
    # The negative control: what a false declaration gives.
    assert wrong["hit"] == 96 and distance(wrong, grouped_cold) > CLOSE
    with pytest.raises(subprocess.CalledProcessError):
        generate(MIXED, ours(server, {"phase": "legacy"}, DRIVEN), grouped)
    output = capfd.readouterr()
    assert "legacy.layer_order is 'groups'" in output.out + output.err
