"""A whole SGLang engine generates on a CPU, with real weights. Run it with `make test-sglang-cpu`.

One engine serves the first request of each case. Another, on the same `file` backend, then serves
the second, and serves it again under a fresh salt for a cold run.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from huggingface_hub import snapshot_download

from engines.sglang.lora_folders import WITH_MLP, write_lora, write_weights
from engines.sglang.tiny_vlm import END, IMAGE, IMAGE_TOKENS, START, write_vlm
from keyengine import KeyEngine
from keyengine.testing.cases import Cases
from support import ROOT, write_config

HERE = Path(__file__).parent
PAGE = 32
LLM, VLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
OURS = {"radix_cache_backend": "keyengine"}
# bfloat16 sums differ with the length of the batch, so a right hit is close to a cold run.
CLOSE = 0.25
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(HERE / "without_cuda")]),
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
# torch listens on every interface, so the engine gets a network that has only loopback.
_ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


class Case(NamedTuple):
    first: dict
    second: dict
    hit: int


def generate(folder, model, engine, asks, later_loras=None):
    if not os.path.isdir(model):
        snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    job = folder / "job.json"
    engine = {"model_path": model, "page_size": PAGE} | engine
    task = {"engine": engine, "asks": asks, "later_loras": later_loras or {}}
    job.write_text(json.dumps(task | {"store": str(folder / "kv")}))
    script = [*_ISOLATED, sys.executable, "-P", HERE / "generate.py", job]
    subprocess.run(script, env=os.environ | _ENVIRONMENT, check=True, timeout=900)
    return json.loads(job.read_text())["answers"]


def firsts(cases):
    return {story: case.first for story, case in cases.items()}


def seconds_and_cold_runs(cases):
    asks = {story: case.second for story, case in cases.items()}
    return asks | {f"cold {story}": ask | {"cache_salt": story} for story, ask in asks.items()}


def distance(answer, cold):
    """The largest change in the log probability of the cold run's three likeliest first tokens."""
    likeliest = sorted(cold["logprobs"], key=cold["logprobs"].get)[-3:]
    return max(abs(cold["logprobs"][t] - answer["logprobs"].get(t, -99)) for t in likeliest)


def distance_of_hit(answers, story, hit):
    """Checks how many tokens hit, and gives the distance from a cold run."""
    answer, cold = answers[story], answers[f"cold {story}"]
    gap = distance(answer, cold)
    print(f"{story}: hit {answer['hit']} of {answer['length']}, distance {gap:.3f}")
    assert (answer["hit"], cold["hit"]) == (hit, 0)
    return gap


def ask_for(request, first_token):
    """Each case has its own first token, so that it can hit only what it stored itself."""
    return {
        "input_ids": [first_token, *request.tokens[1:]],
        "lora_path": request.lora and request.lora.name,
        "cache_salt": request.cache_salt,
        "extra_key": json.dumps(dict(request.tags), sort_keys=True) if request.tags else None,
    }


def text_cases():
    """The acceptance pairs without media. SGLang caches no embeddings and activates no LoRA."""
    cases = {}
    for number, pair in enumerate(Cases(PAGE, placeholder=49190).pairs()):
        if pair.a.mm or pair.a.prompt_embeds or pair.field == "lora.start":
            continue
        reusable = len(pair.b.tokens) - 1 if pair.parts_at is None else pair.parts_at
        first, second = (ask_for(each, 1000 + number) for each in (pair.a, pair.b))
        cases[pair.story] = Case(first, second, reusable // PAGE * PAGE)
    tokens = list(range(2001, 2100))
    for number, (story, first, second, hit) in enumerate(
        [
            ("one salt", {"cache_salt": "a"}, {"cache_salt": "a"}, 96),
            ("a further weights file", {"lora_path": "sql"}, {"lora_path": "patched"}, 0),
            ("other target modules", {"lora_path": "wide"}, {"lora_path": "wide"}, 0),
        ]
    ):
        prompt = {"input_ids": [3000 + number, *tokens]}
        cases[story] = Case(prompt | first, prompt | second, hit)
    return cases


TEXT_CASES = text_cases()
NEW_WEIGHTS = "one name with new weights"


def serve_text(folder, settings, cases):
    """Between the engines, the LoRA "sql" gets new weights at its old path."""
    settings = settings | {"lora_backend": "torch_native"}
    wide = {"wide": write_lora(folder / "wide", 4, WITH_MLP, targets="all-linear")}
    loras = {"sql": write_lora(folder / "sql", 1)}
    before = generate(folder, LLM, settings | {"lora_paths": loras}, firsts(cases), wide)
    loras = {
        "sql": write_lora(folder / "sql", 2),
        "copy": write_lora(folder / "copy", 1),
        # With it, SGLang also applies the weights that "wide" has for the MLP.
        "chat": write_lora(folder / "chat", 3, WITH_MLP),
        "patched": write_lora(folder / "patched", 1),
    }
    write_weights(folder / "patched/patch.safetensors", 5)
    elsewhere = {"random_seed": 7, "max_total_tokens": 3072, "log_level": "warning", "port": 30007}
    settings = settings | elsewhere | {"lora_paths": loras}
    return before, generate(folder, LLM, settings, seconds_and_cold_runs(cases), wide)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    return folder, *serve_text(folder, OURS, TEXT_CASES)


@pytest.mark.parametrize("story", TEXT_CASES)
def test_text_after_a_restart(text, story):
    _, before, after = text
    assert before[story]["hit"] == 0
    assert distance_of_hit(after, story, TEXT_CASES[story].hit) < CLOSE


@pytest.mark.parametrize("story", ["a further weights file", "other target modules"])
def test_a_lora_that_missed_does_give_other_answers(text, story):
    _, before, after = text
    assert distance(before[story], after[story]) > CLOSE


def test_an_engine_at_its_defaults_has_the_first_releases_namespace(text):
    folder, _, _ = text
    commit = Path(snapshot_download(LLM, allow_patterns=["config.json"])).name
    rope = {"rope_theta": 100000.0, "rope_type": "default"}
    released = KeyEngine(
        {
            "model": LLM,
            "revision": commit,
            "kv_dtype": "bfloat16",
            "chunk_size": PAGE,
            "namespace": {"rope": rope, "weight_version": "default"},
        }
    )
    stored = {file.name.split(".")[1] for file in (folder / "kv").iterdir()}
    assert stored == {released.namespace_id}


def test_without_keyengine_a_lora_is_served_the_kv_of_its_old_weights(tmp_path):
    _, answers = serve_text(tmp_path, {}, {NEW_WEIGHTS: TEXT_CASES[NEW_WEIGHTS]})
    assert distance_of_hit(answers, NEW_WEIGHTS, 160) > CLOSE


def pictured(first_token, *colours, pads=1, **fields):
    """40 tokens of text, then for each colour an image of 38 tokens and 40 more of text."""
    text = list(range(500, 540))
    image = [START, *[IMAGE] * pads, END]
    tokens = [first_token, *text[1:], *(image + text) * len(colours)]
    return {"input_ids": tokens, "colours": colours} | fields


_STRETCHED = {"pads": IMAGE_TOKENS, "positions": list(range(0, 3 * 118, 3))}
OWN_POSITIONS = "a caller's own positions"
IMAGE_CASES = {
    "one image": Case(pictured(1001, "red"), pictured(1001, "red"), 96),
    "two images of one shape": Case(pictured(1002, "red"), pictured(1002, "blue"), 32),
    "two second images": Case(pictured(1003, "red", "red"), pictured(1003, "red", "blue"), 96),
    "swapped images": Case(pictured(1004, "red", "blue"), pictured(1004, "blue", "red"), 32),
    "a prompt continued": Case(pictured(1005, "red"), pictured(1005, "red", "blue"), 96),
    "an image under a salt": Case(pictured(1006, "red"), pictured(1006, "red", cache_salt="a"), 0),
    OWN_POSITIONS: Case(pictured(1007, "red", **_STRETCHED), pictured(1007), 0),
}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    config = write_config(folder / "keyengine.toml", {"revision": "1"})
    model = write_vlm(folder / "model", LLM)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KEYENGINE_CONFIG", str(config))
        before = generate(folder, model, OURS, firsts(IMAGE_CASES))
        return before, generate(folder, model, OURS, seconds_and_cold_runs(IMAGE_CASES))


@pytest.mark.parametrize("story", IMAGE_CASES)
def test_images_after_a_restart(images, story):
    _, after = images
    assert distance_of_hit(after, story, IMAGE_CASES[story].hit) < CLOSE


def test_the_model_tells_the_images_apart(images):
    before, after = images
    assert distance(before["two images of one shape"], after["two images of one shape"]) > CLOSE


def test_without_keyengine_a_caller_shifts_the_positions_of_others(tmp_path):
    cases = {OWN_POSITIONS: IMAGE_CASES[OWN_POSITIONS]}
    asks = {"first": cases[OWN_POSITIONS].first} | seconds_and_cold_runs(cases)
    answers = generate(tmp_path, write_vlm(tmp_path / "model", LLM), {}, asks)
    assert distance_of_hit(answers, OWN_POSITIONS, 32) > CLOSE


def test_a_model_whose_prefixes_sglang_does_not_reuse_is_refused(tmp_path, capfd):
    with pytest.raises(subprocess.CalledProcessError):
        generate(tmp_path, VLM, OURS, {})
    assert "SGLang turned its radix cache off" in capfd.readouterr().err
