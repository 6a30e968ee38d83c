"""PEFT keeps state in its layers that a LoRA's files do not show."""

import peft
import pytest
import torch

from engines.transformers.builders import (
    PROMPT,
    bypass_of,
    cache_of,
    checked,
    hits,
    save_adapter,
    tiny_llm,
)
from keyengine import adapter_digest
from keyengine.adapters.transformers import to_request


def adapted(seed=0, base=None, **settings):
    base = base or tiny_llm()
    torch.manual_seed(seed)
    defaults = {"r": 4, "target_modules": ["k_proj", "v_proj"], "task_type": "CAUSAL_LM"}
    config = peft.LoraConfig(init_lora_weights=False, **defaults | settings)
    return peft.get_peft_model(base, config).eval()


def first_layer(model):
    return model.get_base_model().model.layers[0].self_attn.k_proj


def test_an_edited_alpha_is_not_taken_for_a_lora_built_with_it(store):
    built, edited = adapted(lora_alpha=32), adapted(lora_alpha=8)
    checked(cache_of(built, store), built, PROMPT)
    edited.peft_config["default"].lora_alpha = 32
    assert hits(cache_of(edited, store), edited) == [0, 24]


def test_a_layers_alpha_and_scale_changed_together_miss(store):
    model = adapted()
    cache, layer = cache_of(model, store), first_layer(model)
    checked(cache, model, PROMPT)
    layer.lora_alpha["default"] *= 2
    layer.set_scale("default", 1)
    assert hits(cache, model) == [0, 24]


@pytest.mark.parametrize(
    "settings",
    [
        {"alpha_pattern": {"layers.1.self_attn.k_proj": 3}, "rank_pattern": {"v_proj": 2}},
        {"use_rslora": True, "lora_dropout": 0.5},
        {"trainable_token_indices": [4, 5]},
        {"target_modules": "all-linear"},
    ],
    ids=["patterns", "rsLoRA", "trainable tokens", "all linear"],
)
def test_a_lora_as_peft_builds_it_has_its_folders_digest_and_hits(store, tmp_path, settings):
    folder = save_adapter(tiny_llm(), tmp_path / "sql", 0, **settings)
    model = peft.PeftModel.from_pretrained(tiny_llm(), folder).eval()
    assert to_request(PROMPT, model).lora.digest == adapter_digest(folder)
    assert hits(cache_of(model, store), model) == [0, 24]


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "targets", [["embed_tokens", "k_proj"], ["lm_head"], r".*\.(embed_tokens|v_proj)"], ids=str
)
def test_a_lora_on_the_embeddings_has_its_folders_digest(store, tmp_path, caplog, targets, is_tied):
    model = adapted(base=tiny_llm(tie_word_embeddings=is_tied), target_modules=targets)
    model.save_pretrained(tmp_path / "sql")
    loaded = peft.PeftModel.from_pretrained(tiny_llm(tie_word_embeddings=is_tied), tmp_path / "sql")
    for each in (model, loaded):
        assert to_request(PROMPT, each).lora.digest == adapter_digest(tmp_path / "sql")
    assert "save_embedding_layers=False has another digest" in caplog.text
    assert [checked(cache_of(each, store), each, PROMPT) for each in (model, loaded)] == [0, 24]


def claim_an_invocation(model):
    model.peft_config["default"].alora_invocation_tokens = [21, 22]


CHANGES = {
    "one layer merged": lambda model: first_layer(model).merge(),
    "one layer disabled": lambda model: first_layer(model).enable_adapters(False),
    "a variant that only the config has": claim_an_invocation,
    "a dropout that is none": lambda model: first_layer(model).lora_dropout.update(
        {"default": torch.nn.ReLU().eval()}
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_layers_that_no_folder_would_give_run_cold(store, name):
    model = adapted()
    earlier = cache_of(model, store)
    checked(earlier, model, PROMPT)
    CHANGES[name](model)
    for cache in (earlier, cache_of(model, store)):
        assert bypass_of(cache, model) == "adapter_unsupported"


def test_building_a_cache_does_not_unmerge_a_disabled_lora(store):
    model = adapted()
    model.merge_adapter()
    model.base_model.disable_adapter_layers()
    cache_of(model, store)
    assert first_layer(model).merged


def test_a_lora_in_a_part_of_the_model_is_not_served_the_base_models_kv(model, store):
    cache = cache_of(model, store)
    checked(cache, model, PROMPT)
    config = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, model.model)
    assert bypass_of(cache, model.eval()) == "adapter_unsupported"


def test_a_hook_inside_a_lora_runs_cold(store):
    model = adapted()
    cache = cache_of(model, store)
    with first_layer(model).lora_B["default"].register_forward_hook(lambda _, __, out: out * 2):
        assert bypass_of(cache, model) == "modified_model"
    assert hits(cache, model) == [0, 24]


def test_an_unloaded_lora_shares_with_the_plain_model(model, store):
    checked(cache_of(model, store), model, PROMPT)
    unloaded = adapted().unload()
    assert checked(cache_of(unloaded, store), unloaded, PROMPT) == 24


@pytest.mark.parametrize("is_widened", [False, True])
def test_a_16_bit_lora_has_its_folders_digest_unless_peft_widens_it(tmp_path, is_widened):
    adapted().to(torch.bfloat16).save_pretrained(tmp_path)
    base = tiny_llm().to(torch.bfloat16)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path, autocast_adapter_dtype=is_widened)
    assert (to_request(PROMPT, loaded).lora.digest != adapter_digest(tmp_path)) == is_widened
