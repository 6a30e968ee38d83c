"""The portable namespace on real models, which must be as their checkpoint loads."""

import os
import shutil
import tempfile
from pathlib import Path

import peft
import pytest
import torch
import transformers

from adapters.portable.suite import NAMED, PORTABLE, Suite
from adapters.portable.vectors import COMMIT, MODEL, TEXT, VECTORS, digests
from engines.transformers.builders import (
    LLM,
    PROMPT,
    checked,
    engine_request,
    save_adapter,
    tiny_llm,
)
from keyengine import KeyEngine
from keyengine.adapters import sdk
from keyengine.adapters.common.revision import cached_file
from keyengine.adapters.transformers import PrefixCache, to_request
from keyengine.stores import open_store

SHARED = VECTORS["llama"]["digests"]


@pytest.fixture(autouse=True)
def store(tmp_path):
    with open_store(tmp_path / "store", create=True) as opened:
        TestTransformers.store = opened
        yield opened


def auto_class(config):
    is_text = not hasattr(config, "vision_config")
    return (
        transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
    )


def add_weights(folder, seed=0):
    """Random ones, beside a config.json that stays as it is."""
    if not Path(folder, "model.safetensors").exists():
        config = transformers.AutoConfig.from_pretrained(folder)
        torch.manual_seed(seed)
        with tempfile.TemporaryDirectory() as saved:
            auto_class(config).from_config(config).save_pretrained(saved)
            shutil.move(Path(saved, "model.safetensors"), folder)


def load(source, overrides=None, **options):
    add_weights(source if os.path.isdir(source) else cached_file(source, "config.json").parent)
    config = transformers.AutoConfig.from_pretrained(source)
    config.update(overrides or {})
    return auto_class(config).from_pretrained(source, config=config, **options)


def nudge(model):
    model.model.layers[1].mlp.up_proj.weight.data[3, 5] += 1


def stretch(model):
    model.model.rotary_emb.inv_freq /= 2


def rescale(model):
    model.model.layers[0].self_attn.scaling *= 2


def tie(model):
    first, second = (layer.self_attn.k_proj for layer in model.model.layers)
    second.weight = first.weight


class TestTransformers(Suite):
    name = "transformers"
    cannot_run = ("quantized", "window", "wider window")
    changes = tuple(
        {"edit": edit} for edit in (nudge, stretch, rescale, tie, lambda model: model.bfloat16())
    )
    harmless = ({"attn_implementation": "eager"},)

    def start(self, source, settings, overrides=None, edit=None, **options):
        model = load(source, overrides, **options)
        if edit:
            edit(model)
        return PrefixCache(model, self.store, settings).engine

    def keys(self, source, settings, request, lora=None):
        model = peft.PeftModel.from_pretrained(load(source), lora) if lora else load(source)
        engine = PrefixCache(model, self.store, settings).engine
        return engine.keys(to_request(engine_request(request), model))

    def write_lora(self, folder, source, seed=0, **options):
        return save_adapter(load(source), folder, seed, **options)

    def test_an_edit_before_the_first_call_costs_a_hub_model_its_commit(self, snapshot, caplog):
        engine = self.start(MODEL, PORTABLE, edit=nudge)
        assert engine.config.revision.startswith("weights:")
        assert "model.layers.1.mlp.up_proj.weight differs" in caplog.text

    def test_an_edit_between_calls_parts_it_until_it_is_undone(self, folder, store):
        model = load(folder)
        weight = model.model.layers[0].self_attn.k_proj.weight
        cache = PrefixCache(model, store, PORTABLE | NAMED)
        is_shared = []
        for factor in (1, 2, 0.5):
            with torch.no_grad():
                weight *= factor
            cache.generate(PROMPT, max_new_tokens=1)
            is_shared.append(digests(cache.engine.keys(TEXT)) == SHARED)
        assert is_shared == [True, False, True]

    def test_the_commit_is_the_one_whose_weights_it_has(self, snapshot, store):
        add_weights(snapshot)
        older = Path(snapshot).with_name("f" * 40)
        older.mkdir()
        try:
            shutil.copy(Path(snapshot, "config.json"), older)
            add_weights(older, seed=1)
            model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, revision=older.name)
            assert PrefixCache(model, store, PORTABLE).engine.config.revision == older.name
            claimed = PrefixCache(model, store, PORTABLE | {"revision": COMMIT}).engine
            assert digests(claimed.keys(TEXT)) != SHARED
        finally:
            shutil.rmtree(older)

    def test_a_copy_that_was_saved_again_in_shards_is_shared(self, folder, tmp_path, store):
        load(folder).save_pretrained(tmp_path / "copy", max_shard_size="100KB")
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "copy")
        assert digests(PrefixCache(model, store, PORTABLE | NAMED).engine.keys(TEXT)) == SHARED
        nudge(model)
        assert digests(PrefixCache(model, store, PORTABLE | NAMED).engine.keys(TEXT)) != SHARED

    def test_a_damaged_weight_file_costs_only_the_sharing(self, folder, store, caplog):
        model = load(folder)
        Path(folder, "model.safetensors").unlink()
        Path(folder, "model.safetensors").write_text("half a download")
        assert digests(PrefixCache(model, store, PORTABLE | NAMED).engine.keys(TEXT)) != SHARED
        assert "the comparison failed" in caplog.text


class TestSDKWithObjects(Suite):
    name = "sdk"

    def start(self, source, settings, overrides=None, dtype=None):
        config = transformers.AutoConfig.from_pretrained(source)
        config.update((overrides or {}) | ({"dtype": dtype} if dtype else {}))
        return KeyEngine(sdk.to_config(config, settings))

    # The SDK's requests and settings do not depend on the form of the config.
    test_text_salts_and_loras_have_the_pinned_keys = None
    test_a_lora_that_it_may_apply_otherwise_is_its_own = None
    test_harmless_settings_change_nothing = None


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("Llama", {"tie_word_embeddings": True}),
        ("Mixtral", {"num_local_experts": 2}),  # a load fuses its experts
        ("Gemma", {"head_dim": 16}),  # it computes its embeddings' scale
    ],
)
def test_a_model_shares_with_the_folder_that_it_is_saved_to(tmp_path, store, kind, changes):
    model = tiny_llm(kind=kind, **changes)
    model.save_pretrained(tmp_path / "model")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    caches = [PrefixCache(each, store, PORTABLE | NAMED) for each in (model, loaded)]
    assert [checked(cache, model, PROMPT) for cache in caches] == [0, 24]
    assert caches[1].engine.config.namespace.keys() == {"portable", "config"}


def test_models_without_a_folder_part_by_their_whole_config(store):
    models = [tiny_llm(), tiny_llm(), tiny_llm(hidden_act="gelu")]
    first, same, other = (PrefixCache(each, store, PORTABLE | NAMED).engine for each in models)
    assert first.namespace_id == same.namespace_id != other.namespace_id


def test_a_real_hub_model_has_the_sdk_s_namespace(store):
    model = transformers.AutoModelForCausalLM.from_pretrained(LLM)
    theirs = KeyEngine(sdk.to_config(transformers.AutoConfig.from_pretrained(LLM), PORTABLE))
    assert PrefixCache(model, store, PORTABLE).engine.namespace_id == theirs.namespace_id
