"""A whole vLLM engine that checks every hit, in this process, and faults to plant in it."""

import time
from contextlib import contextmanager
from typing import NamedTuple

import safetensors.torch
import torch
from huggingface_hub import hf_hub_download

from engines.vllm.generate import (
    LLM,
    KVTransferConfig,
    SamplingParams,
    forget,
    let_stock_lmcache_load,
)
from engines.vllm.whole_engine import VLM, ours


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: dict[int, float]  # of the first token
    hit: int


class CheckingEngine:
    """vLLM's prefix cache and its policy for failed loads are at their defaults."""

    def __init__(self, server, **settings):
        let_stock_lmcache_load()  # a second engine trips on numba in the same way
        transfer = ours(server, {"producers": ["engines.vllm.generate:Blind", "cache_salt"]})
        transfer["kv_connector_extra_config"] |= {
            "keyengine.check_rate": 1,
            "keyengine.trust_new_adapters": True,
        }
        self._llm = LLM(
            dtype="bfloat16",
            enforce_eager=True,
            max_model_len=1024,
            block_size=32,
            kv_cache_memory_bytes=256 << 20,
            kv_transfer_config=KVTransferConfig(kv_role="kv_both", **transfer),
            **settings,
        )
        self.scheduler = self._llm.llm_engine.engine_core.engine_core.scheduler
        self.checker = self.scheduler.connector._planner._checker
        [self.model] = self._llm.apply_model(lambda model: model)
        for module in self.model.modules():
            if hasattr(module, "cpu_linear") and module.weight.numel():
                module.cpu_linear = _linear_of(module.weight)
        self.distances = []
        judge = self.checker.judge

        def note_and_judge(*arguments):
            *_, reading = arguments
            self.distances.append(reading.distance)
            return judge(*arguments)

        self.checker.judge = note_and_judge

    def encode(self, text):
        return self._llm.get_tokenizer().encode(text)

    def ask(self, prompts, *, rate=1, max_tokens=4, lora=None):
        """Any hit is LMCache's."""
        while self.scheduler.connector.has_pending_push_work():
            self._llm.llm_engine.step()
            time.sleep(0.001)
        forget(self._llm)
        self.checker._rate = rate
        sampling = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=5, ignore_eos=True)
        return [
            Answer(
                list(done.outputs[0].token_ids),
                {token: entry.logprob for token, entry in done.outputs[0].logprobs[0].items()},
                done.num_cached_tokens,
            )
            for done in self._llm.generate(prompts, sampling, lora_request=lora, use_tqdm=False)
        ]

    def rename(self, version):
        """A new namespace, with no failures and no entries."""
        self.scheduler.connector.adapter.set_weight_version(version)
        self.ask(["The server learns the new name in this step."], max_tokens=2)
        self.distances.clear()
        self.checker.counts.clear()

    def close(self):
        self._llm.llm_engine.engine_core.shutdown()


def _linear_of(matrix):
    """bfloat16 products that are summed in float32, as a GPU's are. AVX2 is slow at its own."""
    wide = matrix.float()

    def linear(rows, _, bias):
        bias = None if bias is None else bias.float()
        return torch.nn.functional.linear(rows.float(), wide, bias).bfloat16()

    return linear


@contextmanager
def replaced(changes):
    """`changes` holds (owner, attribute, value)."""
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in changes]
    for change in changes:
        setattr(*change)
    yield
    for change in before:
        setattr(*change)


def other_weights(model):
    """The matrices of SmolVLM's language model, which is a fine-tune of this one."""
    weights = safetensors.torch.load_file(hf_hub_download(VLM["model"], "model.safetensors"))
    fused = {
        "self_attn.qkv_proj": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "self_attn.o_proj": ["self_attn.o_proj"],
        "mlp.gate_up_proj": ["mlp.gate_proj", "mlp.up_proj"],
        "mlp.down_proj": ["mlp.down_proj"],
    }
    changes = []
    for number, layer in enumerate(model.model.layers):
        for name, parts in fused.items():
            stem = f"model.text_model.layers.{number}"
            matrix = torch.cat([weights[f"{stem}.{part}.weight"] for part in parts]).bfloat16()
            module = layer.get_submodule(name)
            module = getattr(module, "base_layer", module)
            changes.append((module, "cpu_linear", _linear_of(matrix)))
    return replaced(changes)


def changed_rope(model):
    """Twice the base, as a longer context would have."""
    rope = model.model.layers[0].self_attn.rotary_emb
    with replaced([(rope, "base", 2 * rope.base)]):
        table = rope._compute_cos_sin_cache().to(rope.cos_sin_cache.dtype)
    return replaced([(rope, "cos_sin_cache", table)])


def swapped_layers(model):
    """The model computes rightly, and two neighbours keep their KV in each other's place."""
    one, other = (model.model.layers[number].self_attn.attn for number in (14, 15))
    return replaced([(one, "kv_cache", other.kv_cache), (other, "kv_cache", one.kv_cache)])
