"""transformers and a whole vLLM engine serve each other's KV. Run it with `make test-portable-cpu`.

Each engine's answer from the other's KV is compared with its own cold run, in float32.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import peft
import pytest
import torch
import transformers

from engines.transformers.builders import LLM, load, save_adapter, text_inputs
from keyengine import Request
from keyengine.adapters.transformers import PrefixCache, decode_chunk, encode_chunk
from keyengine.stores import open_store
from support import ROOT

BLOCK, CACHED = 32, 96
CLOSE = 1e-3
SETTINGS = {"portable": True, "chunk_size": BLOCK}
FILLER = "The river runs past the old mill and under the bridge. " * 8


class Answer(NamedTuple):
    hit: int
    logprobs: dict  # of the first token; vLLM tells only the likeliest


def gap(answer, cold):
    """The largest change in the log probability of the cold run's three likeliest first tokens."""
    likeliest = sorted(cold.logprobs, key=cold.logprobs.get)[-3:]
    found = max(abs(cold.logprobs[token] - answer.logprobs.get(token, -99)) for token in likeliest)
    print(f"hit {answer.hit} tokens, gap {found:.1e}")
    return found


class Trial:
    """One store, with transformers in this process and vLLM in another."""

    def __init__(self, folder):
        self._folder = folder
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(LLM)
        base = load(LLM)
        self._lora = str(save_adapter(base, folder / "lora", 1, r=8, lora_alpha=8))
        self._model = peft.PeftModel.from_pretrained(base, self._lora).eval()
        self.store = open_store(folder / "store", create=True)
        self._cache = PrefixCache(self._model, self.store, SETTINGS)

    def prompt(self, word):
        return self._tokenizer.encode(f"The secret word is {word}. {FILLER}The secret word is")

    def transformers(self, word, salt=None, lora=False):
        inputs = text_inputs(self.prompt(word)) | {"cache_salt": salt}
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        layers = self._model.base_model
        (layers.enable_adapter_layers if lora else layers.disable_adapter_layers)()
        result = self._cache.generate(inputs, do_sample=False, **options)
        assert result.bypass is None
        logprobs = torch.log_softmax(result.output.logits[0][0], -1)
        return Answer(result.hit_tokens, dict(enumerate(logprobs.tolist())))

    def vllm(self, asks):
        """`asks` maps labels to the arguments of `transformers`."""
        extra = {"store": str(self._folder / "store"), "keyengine.config": SETTINGS}
        job = {
            "engine": {"model": LLM, "dtype": "float32", "enable_lora": True, "max_lora_rank": 8},
            "transfer": {
                "kv_connector": "DirectoryConnector",
                "kv_connector_module_path": "directory_connector",
                "kv_connector_extra_config": extra,
            },
            "asks": [self._ask(**each) for each in asks.values()],
        }
        file = self._folder / "job.json"
        file.write_text(json.dumps(job))
        script = [sys.executable, "-P", Path(__file__).with_name("generate.py"), file]
        paths = {"PYTHONPATH": str(ROOT / "examples/vllm_connector")}
        subprocess.run(script, env=os.environ | paths, check=True, timeout=500)
        answers = json.loads(file.read_text())["answers"]
        return {
            label: Answer(each["hit"], {int(t): value for t, value in each["logprobs"].items()})
            for label, each in zip(asks, answers, strict=True)
        }

    def _ask(self, word, salt=None, lora=False):
        return {"tokens": self.prompt(word), "salt": salt, "lora": lora and ["a", 1, self._lora]}

    def swap(self, word, other):
        """The control: a prompt's entries get the KV of another, as if the two shared keys."""
        engine = self._cache.engine
        names = [engine.stored_names(engine.keys(Request(self.prompt(w)))) for w in (word, other)]
        for name, source in zip(*names, strict=True):
            kv = decode_chunk(source, self.store.get(source))
            self.store.put(name, encode_chunk(name, kv, 0, BLOCK))


TO_VLLM = {
    "text": {"word": "banana"},
    "salt": {"word": "lemon", "salt": "acme"},
    "LoRA": {"word": "banana", "lora": True},
}
FROM_VLLM = {
    "text": {"word": "orange"},
    "salt": {"word": "cherry", "salt": "acme"},
    "LoRA": {"word": "orange", "lora": True},
}


def cold(ask):
    """A salt changes no KV, and nothing is stored under this one."""
    return ask | {"salt": "cold"}


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    return Trial(tmp_path_factory.mktemp("portable"))


@pytest.fixture(scope="module")
def vllm(trial):
    """vLLM's answers, from one run after transformers has stored."""
    for ask in TO_VLLM.values():
        assert trial.transformers(**ask).hit == 0
    trial.swap("apple", "banana")
    to_vllm = TO_VLLM | {"control": {"word": "apple"}}
    return trial.vllm(
        {("hit", kind): ask for kind, ask in to_vllm.items()}
        | {("cold", kind): cold(ask) for kind, ask in to_vllm.items()}
        | {("store", kind): ask for kind, ask in FROM_VLLM.items()}
    )


@pytest.mark.parametrize("kind", TO_VLLM)
def test_vllm_serves_what_transformers_stored(vllm, kind):
    assert (vllm["cold", kind].hit, vllm["hit", kind].hit) == (0, CACHED)
    assert gap(vllm["hit", kind], vllm["cold", kind]) < CLOSE


@pytest.mark.parametrize("kind", FROM_VLLM)
def test_transformers_serves_what_vllm_stored(trial, vllm, kind):
    answer, expected = (
        trial.transformers(**ask) for ask in (FROM_VLLM[kind], cold(FROM_VLLM[kind]))
    )
    assert (vllm["store", kind].hit, expected.hit, answer.hit) == (0, 0, CACHED)
    assert gap(answer, expected) < CLOSE


def test_the_lora_changes_the_answer(vllm):
    assert gap(vllm["cold", "LoRA"], vllm["cold", "text"]) > 100 * CLOSE


def test_another_prompt_s_kv_fails_the_comparison_in_vllm(vllm):
    assert vllm["hit", "control"].hit == CACHED
    assert gap(vllm["hit", "control"], vllm["cold", "control"]) > 100 * CLOSE


def test_another_prompt_s_kv_fails_the_comparison_in_transformers(trial, vllm):
    trial.swap("grape", "orange")
    answer = trial.transformers("grape")
    assert answer.hit == CACHED
    assert gap(answer, trial.transformers("grape", salt="cold")) > 100 * CLOSE
