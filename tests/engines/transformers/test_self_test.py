"""The self-test refuses models that cannot resume, lets sound ones in, and leaves no trace."""

import random

import numpy
import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

from engines.transformers.builders import (
    PROMPT,
    WITH_LOGITS,
    bypass_of,
    cache_of,
    drift,
    hits,
    text_inputs,
    tiny_llm,
)
from keyengine import ConfigError
from keyengine.adapters.transformers import cache as cache_module

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
GEMMA = {"kind": "Gemma", "head_dim": 8}
TWO_WAY = {
    "BERT": {"kind": "Bert"},
    "BERT with small weights": {"kind": "Bert", "initializer_range": 0.02},
    "RoBERTa": {"kind": "Roberta"},
    "Gemma": GEMMA | {"use_bidirectional_attention": True},
}
SOUND = {
    "Llama": {},
    "a deep Llama": {"num_hidden_layers": 12, "initializer_range": 0.1},
    "BERT as a decoder": {"kind": "Bert", "is_decoder": True},
    "Gemma": GEMMA,
    "Mixtral": {"kind": "Mixtral", "num_hidden_layers": 4},
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", TWO_WAY)
def test_attention_that_looks_ahead_is_refused(store, name, dtype):
    with pytest.raises(ConfigError, match="from the tokens after it.*call its generate directly"):
        cache_of(tiny_llm(**TWO_WAY[name]).to(dtype), store)


def test_without_the_self_test_such_a_model_gets_a_wrong_hit(store, monkeypatch):
    monkeypatch.setattr(cache_module, "check_resuming", lambda model, from_embeds: None)
    model, other = tiny_llm(**TWO_WAY["Gemma"]), text_inputs([*range(3, 27), *range(70, 80)])
    cache = cache_of(model, store)
    cache.generate(PROMPT, max_new_tokens=1)
    result = cache.generate(other, **WITH_LOGITS)
    assert result.hit_tokens == 24
    assert drift(result.output, model.generate(**other, **WITH_LOGITS)) > 0.1


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", SOUND)
def test_rounding_refuses_no_sound_model(store, name, dtype):
    for seed in range(3):
        cache = cache_of(tiny_llm(seed, **SOUND[name]).to(dtype), store)
        assert [cache.generate(PROMPT, max_new_tokens=1).hit_tokens for _ in range(2)] == [0, 24]


@pytest.mark.parametrize(
    "config",
    [
        transformers.OpenAIGPTConfig(vocab_size=128, n_embd=32, n_layer=2, n_head=4),
        transformers.XLMConfig(vocab_size=128, emb_dim=32, n_layers=2, n_heads=4),
        transformers.ProphetNetConfig(
            vocab_size=128, hidden_size=32, num_decoder_layers=2, decoder_ffn_dim=32
        ),
    ],
    ids=lambda config: config.model_type,
)
def test_a_model_that_takes_no_such_cache_is_refused(store, config):
    with pytest.raises(ConfigError, match=f"{config.model_type}.*call its generate directly"):
        cache_of(transformers.AutoModelForCausalLM.from_config(config).eval(), store)


class Miscounting(modeling_llama.LlamaRotaryEmbedding):
    """Counts positions from 0 in each step of a size that `is_wrong_at` accepts."""

    def forward(self, states, position_ids):
        if self.is_wrong_at(position_ids.shape[1]):
            position_ids = position_ids - position_ids[0, 0]
        return super().forward(states, position_ids)


def miscounting(model, is_wrong_at):
    model.model.rotary_emb = Miscounting(model.config).eval()
    model.model.rotary_emb.is_wrong_at = is_wrong_at
    return [f"{__name__}.Miscounting", f"{__name__}.{is_wrong_at.__qualname__}"]


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("step", ["prefill", "decode"])
def test_a_causal_model_that_resumes_wrongly_is_refused(model, store, step, dtype):
    waive = miscounting(model, lambda size: (size == 1) == (step == "decode"))
    with pytest.raises(ConfigError, match="other results after a loaded prefix"):
        cache_of(model.to(dtype), store, waive=waive)
    waive = miscounting(model, lambda size: False)
    assert cache_of(model, store, waive=waive).generate(PROMPT, max_new_tokens=1).bypass is None


def test_a_model_that_turns_two_way_later_runs_cold_until_it_turns_back(model, store):
    cache = cache_of(model, store)
    assert hits(cache, model) == [0, 24]
    for holders in ([model.config], [layer.self_attn for layer in model.model.layers]):
        for holder in holders:
            holder.is_causal = False
        assert bypass_of(cache, model) == "unsupported_model"
        for holder in holders:
            holder.is_causal = True
        vars(model.config).pop("is_causal", None)
        assert hits(cache, model) == [24, 24]


def test_a_model_that_attends_otherwise_to_a_long_prompt_is_refused(store):
    with pytest.raises(ConfigError, match="swaps its own modules"):
        cache_of(tiny_llm(kind="BigBird", is_decoder=True), store)
    model = tiny_llm(kind="BigBird", is_decoder=True, attention_type="original_full")
    assert hits(cache_of(model, store), model) == [0, 24]


def test_a_hook_only_puts_the_self_test_off(store):
    model, calls = tiny_llm(**TWO_WAY["Gemma"]), []
    hook = model.register_forward_hook(lambda *_: calls.append(1))
    cache = cache_of(model, store)
    assert calls == []
    hook.remove()
    assert bypass_of(cache, model) == "unsupported_model"


def state_of(model):
    tables = [vars(module) for module in model.modules()]
    return [
        [{name: id(value) for name, value in table.items()} for table in tables],
        [module.training for module in model.modules()],
        [(weight._version, weight.grad) for weight in model.parameters()],
        model.config.to_dict(),
        model.generation_config.to_dict(),
        torch.get_rng_state().tolist(),
        random.getstate(),
        numpy.random.get_state()[1].tolist(),
        (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")),
    ]


@pytest.mark.parametrize("kind", ["Llama", "OPT", "BigBird"])
def test_the_self_test_leaves_everything_as_it_was(store, kind):
    """BigBird swaps its attention modules when it sees a short prompt."""
    model = tiny_llm(kind=kind, attention_dropout=0.5).train()
    model.get_input_embeddings().eval()
    model.generation_config.update(num_beams=3, do_sample=True, stop_strings=["."])
    with torch.autocast("cpu"):
        before = state_of(model)
        if kind == "BigBird":
            with pytest.raises(ConfigError, match="from the tokens after it"):
                cache_of(model, store)
        else:
            cache_of(model, store)
        assert state_of(model) == before
    assert list(store.scan()) == []


def test_a_cache_is_built_and_used_in_inference_mode(store):
    with torch.inference_mode():
        model = tiny_llm()
        assert hits(cache_of(model, store), model) == [0, 24]
