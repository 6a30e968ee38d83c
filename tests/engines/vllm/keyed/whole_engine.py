"""`KeyedScheduler` in a whole vLLM engine on a CPU. Run it with `make test-keyed-cpu`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from engines.vllm.whole_engine import CLOSE, distance, write_lora
from support import ROOT

KEYED = "keyengine.adapters.vllm.scheduler.KeyedScheduler"
STORY = "The ferry left the harbour at dawn, and the gulls followed it out to sea. " * 4


def reload_in_place(folder, scheduler_cls):
    """Adds a LoRA to a running engine, then replaces its weights. Gives each request's answer."""
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    engine = LLM(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        dtype="bfloat16",
        enforce_eager=True,
        max_model_len=1024,
        block_size=32,
        kv_cache_memory_bytes=128 << 20,
        enable_lora=True,
        max_lora_rank=8,
        enable_prefix_caching=True,
        scheduler_cls=scheduler_cls,
    )
    sampling = SamplingParams(temperature=0, max_tokens=4, logprobs=5)
    lora = LoRARequest("a", 1, str(folder / "a"))

    def ask(lora_request, **more):
        prompt = {"prompt": STORY + "Then the captain", **more}
        [done] = engine.generate(prompt, sampling, lora_request=lora_request, use_tqdm=False)
        best = done.outputs[0].logprobs[0]
        logprobs = {token: entry.logprob for token, entry in best.items()}
        return {"hit": done.num_cached_tokens, "logprobs": logprobs}

    answers = {"base": ask(None), "base again": ask(None)}
    write_lora(folder / "a", 1)
    engine.llm_engine.add_lora(lora)
    answers |= {"old": ask(lora), "old again": ask(lora)}
    write_lora(folder / "b", 2)
    shutil.copytree(folder / "b", folder / "a", dirs_exist_ok=True)
    engine.llm_engine.add_lora(LoRARequest("a", 1, lora.lora_path, load_inplace=True))
    answers |= {"new": ask(lora), "new again": ask(lora), "cold": ask(lora, cache_salt="cold")}
    engine.llm_engine.engine_core.shutdown()
    return answers


@pytest.fixture
def run(tmp_path):
    def in_a_process_of_its_own(*scheduler_cls):
        variables = {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
        variables["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
        script = [sys.executable, "-P", __file__, tmp_path, *scheduler_cls]
        subprocess.run(script, env=os.environ | variables, check=True, timeout=500)
        answers = json.loads((tmp_path / "answers.json").read_text())
        print({name: answer["hit"] for name, answer in answers.items()})
        return answers

    return in_a_process_of_its_own


def test_a_lora_hits_when_added_and_when_reloaded_in_place(run):
    answers = run(KEYED)
    assert [answer["hit"] for answer in answers.values()] == [0, 64, 0, 64, 0, 64, 0]
    for first, second in (("base", "base again"), ("old", "old again"), ("cold", "new again")):
        assert distance(answers[second], answers[first]) < CLOSE


def test_stock_serves_the_old_lora_s_kv(run):
    answers = run()
    assert answers["new"]["hit"] == 64 and distance(answers["new"], answers["cold"]) > CLOSE


if __name__ == "__main__":
    results = reload_in_place(Path(sys.argv[1]), next(iter(sys.argv[2:]), None))
    Path(sys.argv[1], "answers.json").write_text(json.dumps(results))
