"""The reader of model configs, held against every config class that transformers has.

transformers itself says where a class keeps its language model and its placeholders.
"""

import copy

import pytest
import transformers
from transformers.models.auto import modeling_auto

from engines.transformers.sweep.exceptions import ARGUMENTS
from keyengine import ConfigError
from keyengine.adapters.common import hf_config as hf

YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 12345.0}
GPTQ = {"quant_method": "gptq", "bits": 4}
PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


@pytest.fixture(scope="module")
def configs():
    classes = transformers.CONFIG_MAPPING.items()
    return {kind: cls(**ARGUMENTS.get(kind, {})) for kind, cls in classes}


def sections(config, path=()):
    yield path, config
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from sections(value, (*path, name))


def language_path(config):
    """Where transformers finds the language model. For a flat config it may give a copy."""
    text = getattr(config, "vlm_config", config).get_text_config(decoder=True)
    return next((path for path, section in sections(config) if section is text), ())


def edited(config, path, **changes):
    """The content of config.json, with one section changed."""
    fields = section = config.to_dict()
    for name in path:
        section = section[name]
    section.update(changes)
    return fields


def test_the_guard_has_every_placeholder_of_every_class(configs):
    checked = []
    for kind, config in configs.items():
        for _, section in sections(config):
            for name in PLACEHOLDERS:
                if hasattr(section, name):
                    vars(section)[section.attribute_map.get(name, name)] = 7_000_000 + len(checked)
                    assert getattr(section, name) in hf.placeholder_ids(config), (kind, name)
                    checked.append(kind)
    assert {"llava", "molmo2", "phi4_multimodal", "qwen2_5_omni"} <= set(checked)


def test_a_multimodal_class_has_a_guard_or_is_refused():
    unguarded = []
    for kind in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES:
        config = transformers.CONFIG_MAPPING[kind](**ARGUMENTS.get(kind, {}))
        try:
            hf.check_guard(config, {})
        except ConfigError as error:
            assert "placeholder_token_ids" in str(error)
            hf.check_guard(config, {"placeholder_token_ids": []})
        else:
            unguarded += [] if hf.placeholder_ids(config) else [kind]
    assert unguarded == ["mistral4"]  # a text model that transformers lists there


def test_a_text_model_needs_no_guard():
    for config in (transformers.LlamaConfig(), transformers.DbrxConfig(), transformers.MptConfig()):
        hf.check_guard(config, {})
        assert hf.placeholder_ids(config) == []


@pytest.mark.parametrize(
    "change",
    [{"rope_parameters": YARN}, {"quantization_config": GPTQ}],
    ids=["rope", "quantization"],
)
def test_a_change_in_the_language_model_of_any_class_changes_the_namespace(configs, change):
    for kind, config in configs.items():
        before = hf.namespace_of(config)
        assert hf.namespace_of(edited(config, ())) == before, kind
        for path in {(), language_path(config)}:
            assert hf.namespace_of(edited(config, path, **change)) != before, (kind, path)


def test_rope_and_dtype_are_those_of_the_language_model_in_every_class(configs):
    for kind, config in configs.items():
        fields = edited(config, language_path(config), rope_parameters=YARN, dtype="float16")
        assert hf.rope_of(fields).items() >= YARN.items(), kind
        assert hf.dtype_of(fields) == "float16" or config.dtype is not None, kind


def test_what_a_save_rewrites_changes_no_namespace(configs):
    for kind, config in configs.items():
        moved = edited(config, language_path(config), _name_or_path="/copy", use_cache=False)
        assert hf.namespace_of(moved) == hf.namespace_of(config), kind


@pytest.mark.parametrize("name", ["llm_config", "language_config", "thinker_config", "brain"])
def test_a_models_own_code_may_name_its_sections(name):
    text = {"rope_theta": 1e6, "torch_dtype": "bfloat16", "img_context_token_id": 92546}
    plain = {"model_type": "custom", name: text}
    assert hf.placeholder_ids(plain) == [92546]
    for change in ({"rope_theta": 5e5}, {"rope_scaling": YARN}, {"compression_config": GPTQ}):
        assert hf.namespace_of({name: text | change}) != hf.namespace_of(plain)
    assert hf.dtype_of(plain) == ("auto" if name == "brain" else "bfloat16")


def test_settings_that_the_top_repeats_add_no_entry():
    text = {"rope_theta": 1e6, "rope_scaling": {"type": "mrope"}, "quantization_config": GPTQ}
    entries = hf.namespace_of(text | {"text_config": copy.deepcopy(text)})
    assert entries == hf.namespace_of(text)
    assert list(entries) == ["rope", "quantization_config"]


def test_a_rope_for_one_kind_of_layer_counts():
    def layered(length):
        rope = {"full_attention": {"rope_type": "dynamic", "factor": 2.0}}
        return {"text_config": {"rope_parameters": rope, "max_position_embeddings": length}}

    assert "dynamic" in hf.rope_types(layered(8))
    assert hf.rope_of(layered(8)) != hf.rope_of(layered(16))


def test_ids_that_are_no_placeholders_stay_out():
    fields = {"image_token_index": -200, "vision_start_token_id": 4, "image_token_len": 576}
    assert hf.placeholder_ids(fields | {"vocabulary_map": {"<image>": 8711, "a": 1}}) == [8711]
