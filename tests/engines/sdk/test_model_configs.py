"""Configs that transformers really loaded, from a hub cache or a folder that the test wrote."""

import json
import logging
from types import SimpleNamespace

import pytest
import transformers
from huggingface_hub import constants
from transformers import AutoConfig

from keyengine import ConfigError, KeyEngine
from keyengine.adapters import sdk, trtllm
from keyengine.adapters.common.revision import draft_weights, hub_checkpoint
from keyengine.explain import explain

MODEL, MAIN, STEP = "org/m", "a" * 40, "b" * 40
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
TEXT = TINY | {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 32}


def mistral():
    return transformers.MistralConfig(**TEXT, dtype="bfloat16", sliding_window=64)


def llava():
    vision = transformers.CLIPVisionConfig(**TINY, num_attention_heads=2, image_size=32)
    return transformers.LlavaConfig(
        text_config=mistral(), vision_config=vision, image_token_index=31, dtype="bfloat16"
    )


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a config into an offline hub cache, as a download does."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--org--m"
    (repository / "refs").mkdir(parents=True)

    def publish(config, branch="main", commit=MAIN):
        (repository / "refs" / branch).write_text(commit)
        config.save_pretrained(repository / "snapshots" / commit)
        return repository / "snapshots" / commit

    return publish


def engine_for(hf_config, **settings):
    return KeyEngine(sdk.to_config(hf_config, settings))


def test_an_engines_branch_gets_its_own_commit(publish):
    publish(mistral())
    publish(mistral(), "step1000", STEP)
    branches = [None, "main", "step1000"]
    assert [hub_checkpoint(MODEL, each).revision() for each in branches] == [MAIN, MAIN, STEP]
    assert hub_checkpoint(MODEL, "step1000").revision("main") == STEP
    assert draft_weights(MODEL, "step1000") == f"{MODEL}@{STEP}"
    with pytest.raises(ConfigError, match="set 'revision'"):
        hub_checkpoint(MODEL, "step2000").revision()


def test_a_folder_does_not_get_the_commit_of_a_repository_with_its_name(
    publish, tmp_path, monkeypatch
):
    publish(mistral())
    monkeypatch.chdir(tmp_path)
    mistral().save_pretrained(MODEL)
    with pytest.raises(ConfigError, match="set 'revision'"):
        hub_checkpoint(MODEL, None).revision()
    with pytest.raises(ConfigError, match="set 'revision'"):
        engine_for(AutoConfig.from_pretrained(MODEL))


def test_tensorrt_llm_gets_the_commit_of_its_branch_and_refuses_another(publish):
    publish(mistral())
    publish(mistral(), "step1000", STEP)
    arguments = SimpleNamespace(
        model=MODEL,
        revision="step1000",
        dtype="auto",
        kv_cache_config=SimpleNamespace(tokens_per_block=32),
        tensor_parallel_size=1,
        pipeline_parallel_size=1,
    )
    assert trtllm.to_config(arguments, mistral()).revision == STEP
    with pytest.raises(ConfigError, match="sets revision to"):
        trtllm.to_config(arguments, mistral(), {"revision": MAIN})


@pytest.mark.parametrize(("branch", "commit"), [("main", MAIN), ("step1000", STEP)])
def test_a_config_gets_the_only_commit_that_it_can_be_from(publish, branch, commit):
    publish(mistral(), branch, commit)
    loaded = AutoConfig.from_pretrained(MODEL, revision=branch)
    assert engine_for(loaded).config.revision == commit
    assert engine_for(loaded, revision="main").config.revision == commit


def test_a_config_that_may_be_from_either_of_two_commits_needs_a_stated_one(publish):
    publish(mistral())
    later = mistral()
    later.sliding_window = 32
    publish(later, "step1000", STEP)
    loaded = AutoConfig.from_pretrained(MODEL, revision="step1000")
    for settings in ({}, {"revision": "main"}):
        with pytest.raises(ConfigError, match="holds 2 commits"):
            engine_for(loaded, **settings)
    assert set(engine_for(loaded, revision=STEP).config.namespace) == {"rope"}
    main = AutoConfig.from_pretrained(MODEL)
    labelled = [engine_for(each, revision="2026-01").namespace_id for each in (main, loaded)]
    assert labelled[0] != labelled[1]
    loaded._commit_hash = STEP  # which transformers 4 records
    assert engine_for(loaded).config.revision == STEP


def test_a_fine_tunes_file_does_not_get_the_commit_of_the_model_that_it_names(publish):
    written = json.loads((publish(mistral()) / "config.json").read_text())
    assert engine_for(written | {"_name_or_path": MODEL}).config.revision == MAIN
    with pytest.raises(ConfigError, match="set 'revision'"):
        engine_for(written | {"_name_or_path": MODEL, "transformers_version": "4.36.2"})


@pytest.mark.parametrize("make", [mistral, llava])
def test_an_untouched_config_has_the_released_namespace_in_every_form(publish, make, caplog):
    folder = publish(make())
    transformers.AutoModel.from_config(make()).save_pretrained(folder)
    loaded = AutoConfig.from_pretrained(MODEL)
    forms = [
        loaded,
        loaded.to_dict(),
        json.loads((folder / "config.json").read_text()),
        type(loaded).from_pretrained(MODEL),
        AutoConfig.from_pretrained(folder),
        AutoConfig.from_pretrained(MODEL, use_cache=False, output_attentions=True, num_labels=3),
        transformers.AutoModel.from_pretrained(MODEL).config,
    ]
    caplog.clear()
    configs = [engine_for(form, model=MODEL, revision=MAIN).config for form in forms]
    assert [set(config.namespace) for config in configs] == [{"rope"}] * len(forms)
    assert configs == [engine_for(loaded).config] * len(forms)
    assert not caplog.records


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("sliding_window", 8),
        ("sliding_window", None),
        ("num_hidden_layers", 1),
        ("rms_norm_eps", 0.5),
        ("hidden_act", "gelu"),
        ("attention_dropout", 0.5),
    ],
)
def test_an_override_or_an_edit_parts_the_namespace(publish, field, value):
    folder = publish(mistral())
    untouched = engine_for(AutoConfig.from_pretrained(MODEL))
    edited = AutoConfig.from_pretrained(MODEL)
    setattr(edited, field, value)
    forms = [
        edited,
        edited.to_dict(),
        AutoConfig.from_pretrained(MODEL, **{field: value}),
        AutoConfig.from_pretrained(folder, **{field: value}),
        transformers.MistralConfig.from_pretrained(MODEL, **{field: value}),
        json.loads((folder / "config.json").read_text()) | {field: value},
    ]
    changed = engine_for(edited)
    assert changed.namespace_id != untouched.namespace_id
    assert {engine_for(f, model=MODEL, revision=MAIN).namespace_id for f in forms} == {
        changed.namespace_id
    }
    assert field in str(explain(untouched, other_engine=changed))


@pytest.mark.parametrize("section", ["text_config", "vision_config"])
def test_an_edit_below_the_top_counts_and_can_be_waived_only_if_unlisted(publish, section):
    publish(llava())
    untouched, edited = (AutoConfig.from_pretrained(MODEL) for _ in range(2))
    getattr(edited, section).num_hidden_layers = 1
    name = f"hf_config.{section}.num_hidden_layers"
    assert engine_for(edited).config.namespace == engine_for(untouched).config.namespace | {
        name: "1"
    }
    assert engine_for(edited, waive=[name]).config.namespace[name] == "1"
    untouched.my_note = "x"
    assert set(engine_for(untouched).config.namespace) == {"rope", "hf_config.my_note"}
    assert set(engine_for(untouched, waive=["hf_config.my_note"]).config.namespace) == {"rope"}


def test_an_edit_that_has_its_own_entry_adds_no_other(publish):
    publish(mistral())
    yarn = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
    changes = {"rope_parameters": yarn, "max_position_embeddings": 512, "dtype": "float16"}
    config = engine_for(AutoConfig.from_pretrained(MODEL, **changes)).config
    assert (set(config.namespace), config.kv_dtype) == ({"rope"}, "float16")
    assert config.namespace["rope"]["factor"] == 4


def test_another_dtype_counts_even_if_the_kv_has_its_own(publish):
    publish(mistral())
    configs = [AutoConfig.from_pretrained(MODEL, dtype=each) for each in ("bfloat16", "float16")]
    plain, other = (engine_for(config, kv_dtype="fp8").config.namespace for config in configs)
    assert other == plain | {"dtype": "float16"} != plain


def test_a_config_whose_file_is_gone_gets_a_warning(tmp_path, caplog):
    mistral().save_pretrained(tmp_path)
    loaded = AutoConfig.from_pretrained(tmp_path)
    (tmp_path / "config.json").unlink()
    with caplog.at_level(logging.WARNING, "keyengine"):
        engine_for(loaded, revision="1")
    assert "cannot tell whether the config was changed" in caplog.text
