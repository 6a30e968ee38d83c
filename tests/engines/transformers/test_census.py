"""The census lists all that the installed transformers has, and the cache acts on it."""

import functools

import pytest
import torch
import transformers

from engines.transformers import declared
from engines.transformers.builders import (
    PROMPT,
    WITH_LOGITS,
    bypass_of,
    cache_of,
    checked,
    drift,
    hits,
    tiny_llm,
)
from keyengine import ConfigError
from keyengine.adapters.common.census import Census, Kind, Role
from keyengine.explain import explain

CENSUS = Census.of("transformers")
# Two modules and a method, which the checks of a model's structure and code judge.
NO_SETTINGS = {"generate", "lm_head", "model"}
# These are set or read elsewhere: by torch, accelerate, kernels, PEFT, a quantizer or the hub.
OF_OTHER_LIBRARIES = {
    *("fp32_precision", "model._kernel_repo", "model.ct_decompress_hook"),
    *("model.__class__", "model._compiled_call_impl", "model._hf_hook", "model._kernel_funcs"),
    *(
        "model._old_forward",
        "model.hf_device_map",
        "model.peft_config",
        "TRANSFORMERS_CACHE",
        "TRANSFORMERS_OFFLINE",
    ),
}
# The newest supported release, which the tests install, no longer has these.
OF_EARLIER_RELEASES = {
    *("acoustic_tokenizer_chunk_size", "cache_params", "encoder_past_key_values"),
    *("past_key_values", "vision_feature_layers"),
}


@functools.cache
def installed(kind):
    if kind is Kind.ENVIRONMENT:
        return declared.environment_variables()
    if kind is Kind.SETTING:
        attributes = declared.model_attributes() - NO_SETTINGS
        return declared.loading_arguments() | {f"model.{name}" for name in attributes}
    arguments = declared.generate_arguments() | declared.forward_arguments()
    return arguments | declared.generation_fields()


KINDS = [Kind.REQUEST, Kind.SETTING, Kind.ENVIRONMENT]


@pytest.mark.parametrize("kind", KINDS)
def test_the_census_lists_every_name(kind):
    assert CENSUS.unlisted(kind, installed(kind)) == []


@pytest.mark.parametrize("kind", KINDS)
def test_the_census_lists_no_name_that_transformers_lacks(kind):
    assert (
        set(CENSUS.names(kind)) - installed(kind) - OF_OTHER_LIBRARIES - OF_EARLIER_RELEASES
        == set()
    )


def test_every_refused_argument_makes_a_call_run_cold(model, store, monkeypatch):
    cache = cache_of(model, store, waive=CENSUS.names(Kind.REQUEST))
    # One model takes few of them, so its generate only has to be reached.
    monkeypatch.setattr(model, "generate", lambda **arguments: arguments)
    refused = CENSUS.names(Kind.REQUEST, Role.REFUSED)
    outright = [name for name in refused if not CENSUS.group(Kind.REQUEST, name).checked]
    assert {"position_ids", "is_causal", "token_type_ids", "custom_generate"} <= set(outright)
    for name in outright:
        result = cache.generate(PROMPT, **{name: False})
        assert (result.bypass, result.output[name]) == ("unknown_field", False)


def test_an_unlisted_argument_runs_cold_unless_it_is_waived(model, store, caplog):
    checked(cache_of(model, store), model, PROMPT)
    settings = transformers.GenerationConfig(max_new_tokens=1, mood="calm")
    assert (
        cache_of(model, store).generate(PROMPT, generation_config=settings).bypass
        == "unknown_field"
    )
    assert "'mood'" in caplog.text
    waiving = cache_of(model, store, waive=["mood"])
    assert waiving.generate(PROMPT, generation_config=settings).hit_tokens == 24
    # Entries that a checkpoint adds to its own defaults reach nothing.
    model.generation_config.mood = "calm"
    assert checked(cache_of(model, store), model, PROMPT) == 24
    assert bypass_of(cache_of(model, store), model, mood="wild") == "unknown_field"
    assert waiving.generate(PROMPT, max_new_tokens=1, mood="wild").hit_tokens == 24


def test_the_checkpoints_own_generation_config_can_be_passed_back(model, store, tmp_path):
    transformers.GenerationConfig(max_new_tokens=1, chat_format="chatml").save_pretrained(tmp_path)
    model.generation_config = transformers.GenerationConfig.from_pretrained(tmp_path)
    loaded = transformers.GenerationConfig.from_pretrained(tmp_path)
    assert loaded.chat_format == "chatml"
    cache = cache_of(model, store)
    calls = [cache.generate(PROMPT, generation_config=loaded) for _ in range(2)]
    assert [(call.hit_tokens, call.bypass) for call in calls] == [(0, None), (24, None)]


def test_a_field_of_a_later_release_runs_cold_once_it_is_set(model, store, monkeypatch):
    build = transformers.GenerationConfig.__init__

    def build_with_mood(self, **fields):
        self.mood = None
        build(self, **fields)

    monkeypatch.setattr(transformers.GenerationConfig, "__init__", build_with_mood)
    cache = cache_of(model, store)
    assert hits(cache, model) == [0, 24]
    model.generation_config.mood = "calm"
    assert bypass_of(cache, model) == "unknown_field"


SHARING = [
    {"do_sample": True, "temperature": 0.7, "top_k": 9, "top_p": 0.9, "min_p": 0.01},
    {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "bad_words_ids": [[7]]},
    {"guidance_scale": 2.0, "negative_prompt_ids": torch.tensor([[5, 6]])},
    {"max_time": 600.0, "eos_token_id": 99, "pad_token_id": 98, "output_scores": True},
    {"logits_to_keep": 1, "num_beams": 1, "use_cache": True, "output_attentions": False},
    {"position_ids": None, "disable_compile": True, "max_cache_len": 64},
]


@pytest.mark.parametrize("options", SHARING, ids=lambda options: next(iter(options)))
def test_harmless_arguments_share(model, store, options):
    cache = cache_of(model, store)
    checked(cache, model, PROMPT)
    torch.manual_seed(1)
    result = cache.generate(PROMPT, **WITH_LOGITS | options)
    torch.manual_seed(1)
    cold = model.generate(**PROMPT, **WITH_LOGITS | options)
    assert result.hit_tokens == 24
    assert torch.equal(result.output.sequences, cold.sequences)
    assert drift(result.output, cold) < 1e-3


def test_ways_to_load_one_checkpoint_share(model, store, tmp_path):
    checked(cache_of(model, store), model, PROMPT)
    model.save_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="20KB", variant="small")
    for folder, settings in [
        ("whole", {}),
        ("whole", {"device_map": "cpu", "use_kernels": False, "disable_mmap": True}),
        ("whole", {"attn_implementation": "eager", "cache_dir": tmp_path / "downloads"}),
        ("sharded", {"variant": "small"}),
    ]:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder, **settings)
        assert checked(cache_of(loaded, store, model="llama"), loaded, PROMPT) == 24, settings


def as_mistral(model):
    model.__class__ = transformers.MistralForCausalLM
    return model


PARTING = {
    "torch_dtype": lambda: tiny_llm().to(torch.bfloat16),
    "engine's config": lambda: tiny_llm(rope_parameters={"rope_type": "linear", "factor": 2.0}),
    "variant": lambda: tiny_llm(seed=1),
    "model.__class__": lambda: as_mistral(tiny_llm()),
}


@pytest.mark.parametrize("setting", PARTING)
def test_explain_names_the_setting_that_parts_two_models(model, store, setting):
    one, other = (cache_of(each, store).engine for each in (model, PARTING[setting]()))
    assert setting in str(explain(one, other_engine=other))


@pytest.mark.parametrize("name", ["kernel_config", "_tp_size"])
def test_a_refused_loading_setting_is_named(store, name):
    model = tiny_llm()
    setattr(model, name, 2)
    with pytest.raises(ConfigError, match=f"model.{name}"):
        cache_of(model, store)


def test_variables_split_only_where_they_may_change_kv(model, store, monkeypatch, caplog):
    checked(cache_of(model, store), model, PROMPT)
    for name in ("TRANSFORMERS_VERBOSITY", "HF_MODULES_CACHE", "RANK", "WANDB_PROJECT", "PORT"):
        monkeypatch.setenv(name, "7")
    monkeypatch.setenv("XLA_USE_BF16", "0")
    assert checked(cache_of(model, store), model, PROMPT) == 24
    monkeypatch.setenv("TRANSFORMERS_MOOD", "calm")
    assert hits(cache_of(model, store), model) == [0, 24]
    assert "TRANSFORMERS_MOOD" in caplog.text
    waived = {"waive": ["TRANSFORMERS_MOOD"]}
    assert checked(cache_of(model, store, **waived), model, PROMPT) == 24
    monkeypatch.setenv("XLA_USE_BF16", "1")
    assert hits(cache_of(model, store, **waived), model) == [0, 24]
