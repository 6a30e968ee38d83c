"""Real `VllmConfig`s: what moves the namespace, what does not, and what is refused."""

import re

import pytest
from vllm.config import LoadConfig, LoRAConfig
from vllm.config.weight_transfer import WeightTransferConfig

from engines.vllm.builders import LLM, VLM, build_config
from engines.vllm.configs import LONG_ROPE, checkpoint, namespace, speculating
from keyengine import Config, ConfigError, KeyEngine
from keyengine.adapters.vllm import VLLMAdapter, to_config


def test_the_revision_is_a_commit_and_the_dtype_is_resolved():
    config = to_config(build_config(LLM, dtype="auto"))
    assert re.fullmatch("[0-9a-f]{40}", config.revision)
    assert (config.model, config.kv_dtype, config.lookahead) == (LLM, "bfloat16", 0)


def test_each_setting_that_changes_kv_has_its_own_namespace():
    variants = [
        {},
        {"dtype": "float16"},
        {"cache": {"cache_dtype": "fp8_e4m3"}},
        {"cache": {"cache_dtype": "fp8_e5m2"}},
        {"cache": {"cache_dtype": "fp8_e5m2"}, "dtype": "float16"},
        {"hf_overrides": {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}},
        {"hf_overrides": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}},
        {"hf_overrides": lambda config: config.update({"rms_norm_eps": 0.1}) or config},
        {"hf_overrides": lambda config: config.update({"rms_norm_eps": 0.2}) or config},
        {"parts": {"load_config": LoadConfig(load_format="dummy")}},
        {"parts": {"lora_config": LoRAConfig(enable_tower_connector_lora=True)}},
        {"settings": {"namespace": {"patched": True}}},
        {"model": VLM},
        {"model": VLM, "mm_processor_kwargs": {"do_image_splitting": False}},
        {"model": VLM, "media_io_kwargs": {"video": {"num_frames": 4}}},
    ]
    assert len({namespace(**variant) for variant in variants}) == len(variants)


def test_quantization_has_its_own_namespace():
    config = build_config(LLM)
    config.model_config.quantization = "fp8"  # a CPU cannot be configured with it
    assert KeyEngine(to_config(config)).namespace_id != namespace()


def test_settings_that_change_no_kv_share_the_namespace():
    variants = [
        {"dtype": "auto"},
        {"revision": "main"},
        {"max_model_len": 512, "seed": 3, "served_model_name": "other"},
        {"cache": {"enable_prefix_caching": False, "block_size": 32}},
        {"parts": {"lora_config": LoRAConfig(max_loras=3)}},
    ]
    assert {namespace(**variant) for variant in variants} == {namespace()}


def test_longrope_is_split_at_the_length_where_vllm_switches_factors(tmp_path):
    model = checkpoint(tmp_path, rope_scaling=LONG_ROPE, original_max_position_embeddings=1024)
    short, edge, long = (namespace(model, max_model_len=size) for size in (512, 1024, 1025))
    assert short == edge != long


def test_a_local_checkpoint_is_renamed_when_rewritten_unless_the_operator_names_it(tmp_path):
    one, two = checkpoint(tmp_path / "one"), checkpoint(tmp_path / "two")
    named, before = {"model": "org/llm", "revision": "v1"}, namespace(one)
    assert namespace(one) == before
    assert namespace(one, named) == namespace(two, named)
    assert namespace(checkpoint(one, 1.0)) != before


def test_eagle_looks_ahead_and_names_its_draft_while_ngram_changes_nothing(tmp_path):
    draft = str(checkpoint(tmp_path, num_hidden_layers=1))
    eagle = to_config(speculating(method="eagle", model=draft))
    assert eagle.lookahead == 1 and str(tmp_path) in eagle.namespace["draft"]
    ngram = to_config(speculating(method="ngram", prompt_lookup_max=3))
    assert KeyEngine(ngram).namespace_id == namespace()


def test_counter_ids_are_refused_at_start_up():
    off = {"enable_prefix_caching": False}
    with pytest.raises(ConfigError, match="enable prefix caching") as refusal:
        namespace(VLM, cache=off, mm_processor_cache_gb=0)
    assert refusal.value.reason == "counter_id"
    assert namespace(VLM, cache=off) == namespace(VLM, mm_processor_cache_gb=0)
    assert namespace(LLM, cache=off, mm_processor_cache_gb=0)


def test_weight_updates_are_refused_without_a_version_file(tmp_path):
    parts = {"weight_transfer_config": WeightTransferConfig()}
    with pytest.raises(ConfigError, match="keyengine.weight_version_file"):
        VLLMAdapter(build_config(LLM, parts=parts))
    (tmp_path / "version").write_text("7\n")
    options = {"keyengine.weight_version_file": str(tmp_path / "version")}
    adapter = VLLMAdapter(build_config(LLM, parts=parts, options=options))
    assert adapter.engine.config.namespace["weight_version"] == "7"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keyengine.config": {"kv_dtype": "float16"}}, "sets kv_dtype to 'float16'"),
        ({"keyengine.config": {"revision": "old"}}, "sets revision to 'old'"),
        ({"keyengine.config": {"layout": {"device": "x"}}}, "sets layout.device"),
        ({"keyengine.config": {"chunk": 3}}, "unknown setting 'chunk'"),
        ({"keyengine.config": {"separator": [1]}}, "remove separator"),
        ({"keyengine.config": "/no/such.toml"}, "cannot read config"),
        ({"keyengine.requests_log": "x"}, "did you mean 'keyengine.request_log'"),
        ({"keyengine.trust_new_adapters": "no"}, "keyengine.trust_new_adapters"),
        ({"keyengine.write_config": "/no/such/folder/x"}, "cannot write the config"),
    ],
)
def test_a_wrong_option_stops_the_start(options, message):
    with pytest.raises(ConfigError, match=message):
        VLLMAdapter(build_config(LLM, options=options))


def test_the_written_config_reads_back_and_can_be_given_back(tmp_path):
    file, notes = str(tmp_path / "keyengine.toml"), {"note": 'é "😀"\n', "table": {"x": [1.5]}}
    options = {"keyengine.write_config": file, "keyengine.config": {"namespace": notes}}
    config = VLLMAdapter(build_config(VLM, options=options), chunk_size=64).engine.config
    assert Config.load(file) == config
    again = VLLMAdapter(build_config(VLM, options={"keyengine.config": file}))
    assert again.engine.config == config
