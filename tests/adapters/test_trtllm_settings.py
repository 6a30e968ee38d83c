"""TensorRT-LLM's arguments and their census, on stand-ins. TensorRT-LLM itself is not run."""

import dataclasses
import enum
import sys
from types import SimpleNamespace

import pytest

from adapters.builders import llm_request, write_adapter
from keyengine import ConfigError, KeyEngine
from keyengine.adapters import sdk, trtllm
from keyengine.adapters.common.census import Census, Kind, Role
from keyengine.explain import explain

CENSUS = Census.of("trtllm")
COMMIT = "a" * 40
EAGLE = {"speculative_config.decoding_type": "Eagle3"}
MTP = {"speculative_config.decoding_type": "MTP"}
FP4 = {"quant_config.quant_algo": "NVFP4"}
LONGROPE = {"rope_scaling": {"type": "longrope", "factor": 4}}


class LoadFormat(enum.Enum):
    AUTO = 0
    DUMMY = 1


def llm_args(changes=()):
    """Each change is named as in the census."""
    arguments = SimpleNamespace(
        model="org/vlm",
        dtype="auto",
        kv_cache_config=SimpleNamespace(dtype="auto", tokens_per_block=32),
        tensor_parallel_size=1,
        pipeline_parallel_size=1,
    )
    for name, value in dict(changes).items():
        *sections, field = name.split(".")
        record = arguments
        for section in sections:
            record = vars(record).setdefault(section, SimpleNamespace())
        setattr(record, field, value)
    return arguments


def engine_for(changes=(), hf_config=(), **settings):
    model = {"torch_dtype": "bfloat16"} | dict(hf_config)
    settings = {"revision": "1", "chunk_size": 8} | settings
    return KeyEngine(trtllm.to_config(llm_args(changes), model, settings))


def carried(engine):
    """All that LMCache's stock connectors see of a config."""
    return trtllm.CarrierRequests(engine).wrap(llm_request(range(24))).get_tokens(0)[:8]


@pytest.mark.parametrize(
    ("base", "name", "value"),
    [
        ({}, "dtype", "float16"),
        ({}, "kv_cache_config.dtype", "fp8"),
        ({}, "kv_cache_config.dtype", "nvfp4"),
        ({}, "quant_config.quant_algo", "W4A16"),
        ({}, "model_kwargs", {"num_hidden_layers": 1}),
        ({}, "load_format", "dummy"),
        ({}, "checkpoint_format", "mistral"),
        ({}, "attn_backend", "VANILLA"),
        ({}, "pipeline_parallel_size", 2),
        ({"pipeline_parallel_size": 2}, "pp_partition", [1, 3]),
        ({}, "enable_attention_dp", True),
        ({}, "kv_cache_config.max_attention_window", [128]),
        ({}, "sparse_attention_config", SimpleNamespace(algorithm="dsa", index_topk=64)),
        ({}, "force_dynamic_quantization", True),
        ({}, "allreduce_strategy", "LOWPRECISION"),
        (FP4, "moe_config.backend", "MARLIN"),
        (FP4, "nvfp4_gemm_config.allowed_backends", ["marlin"]),
        ({}, "multimodal_config.video_pruning_rate", 0.5),
        ({}, "lora_config.lora_target_modules", ["attn_q"]),
        ({}, "lora_config.swap_gate_up_proj_lora_b_weight", False),
        ({}, "speculative_config.decoding_type", "Eagle3"),
        (EAGLE, "speculative_config.eagle3_one_model", False),
        (EAGLE, "speculative_config.eagle3_layers_to_capture", {1, 5}),
        (MTP, "speculative_config.use_mtp_vanilla", True),
    ],
)
def test_an_argument_that_changes_kv_parts_the_tokens_and_explain_names_it(base, name, value):
    plain, changed = engine_for(base), engine_for(base | {name: value})
    assert carried(plain) != carried(changed) == carried(engine_for(base | {name: value}))
    assert name in str(explain(plain, other_engine=changed))


def test_the_models_config_the_commit_and_the_block_size_count_too():
    engines = [
        engine_for(),
        engine_for({"revision": COMMIT}, revision=None),
        engine_for(hf_config={"rope_scaling": {"type": "yarn", "factor": 4}}),
    ]
    assert len({engine.namespace_id for engine in engines}) == len(engines)
    other_blocks = engine_for({"kv_cache_config.tokens_per_block": 64})
    assert sdk.model_name(other_blocks) != sdk.model_name(engines[0])
    with pytest.raises(ConfigError, match="set 'revision'"):
        engine_for({"revision": "main"}, revision=None)


def test_two_ways_to_split_a_model_over_as_many_ranks_do_not_share():
    by_heads = engine_for({"tensor_parallel_size": 2})
    by_layers = engine_for({"pipeline_parallel_size": 2})
    assert by_heads.config.world_size == by_layers.config.world_size
    assert carried(by_heads) != carried(by_layers)


def test_defaults_that_are_spelled_out_or_filled_in_change_nothing():
    spelled_out = {
        "dtype": "bfloat16",
        "load_format": LoadFormat.AUTO,
        "checkpoint_format": "HF",
        "attn_backend": "TRTLLM",
        "backend": "pytorch",
        "context_parallel_size": 1,
        "enable_attention_dp": False,
        "pp_partition": None,
        "speculative_config": None,
        "lora_config.lora_dir": [],
        "quant_config.exclude_modules": ["lm_head"],
    }
    assert engine_for(spelled_out).config == engine_for().config
    as_word, as_member = (engine_for({"load_format": v}) for v in ("dummy", LoadFormat.DUMMY))
    assert as_word.config == as_member.config


def test_replicas_share_whatever_their_ports_logs_memory_and_limits(monkeypatch, caplog):
    plain = engine_for()
    monkeypatch.setenv("TLLM_LOG_LEVEL", "debug")
    monkeypatch.setenv("TRTLLM_NIXL_PORT", "5001")
    monkeypatch.setenv("TRTLLM_SERVICE_HOST", "10.0.0.7")
    monkeypatch.setenv("TRTLLM_PORT_8000_TCP_ADDR", "10.0.0.7")
    replica = {
        "kv_connector_config.server_url": "tcp://localhost:5556",
        "print_iter_log": True,
        "kv_cache_config.free_gpu_memory_fraction": 0.5,
        "kv_cache_config.host_cache_size": 1 << 30,
        "max_batch_size": 4,
        "max_num_tokens": 512,
        "max_seq_len": 1024,
        "cuda_graph_config.batch_sizes": [1, 2],
        "tokenizer": object(),
        "allreduce_strategy": "NCCL",
        "moe_config.backend": "TRTLLM",
        "lora_config.max_loras": 4,
        "env_overrides": {"TLLM_NVTX_DEBUG": "1", "NCCL_DEBUG": "INFO"},
    }
    assert engine_for(replica).config == plain.config
    assert not caplog.records


def test_max_seq_len_counts_where_rope_follows_it():
    short, same, long = (engine_for({"max_seq_len": n}, LONGROPE) for n in (4096, 4096, 8192))
    assert carried(short) == carried(same) != carried(long)


@pytest.mark.parametrize("name", ["speculative_config.speculative_model", "lora_config.lora_dir"])
def test_a_path_stands_for_its_content(name, tmp_path):
    def tokens(folder, weights):
        path = write_adapter(tmp_path / folder, weights)
        return carried(engine_for(EAGLE | {name: [path] if name.endswith("dir") else path}))

    assert tokens("a", b"1") == tokens("b", b"1") != tokens("a", b"2")


def test_copies_of_a_model_share_under_the_operators_name(tmp_path):
    copies = [{"model": write_adapter(tmp_path / folder, b"1")} for folder in "ab"]
    assert [engine_for(copy, model="org/vlm").config for copy in copies] == [
        engine_for().config
    ] * 2
    assert engine_for(copies[0]).namespace_id != engine_for(copies[1]).namespace_id


def test_a_draft_model_needs_a_version_of_its_own():
    with pytest.raises(ConfigError, match="the draft model 'org/not-in-any-cache'"):
        engine_for(EAGLE | {"speculative_config.speculative_model": "org/not-in-any-cache"})
    in_the_checkpoint = MTP | {"speculative_config.speculative_model": "org/vlm"}
    assert engine_for(in_the_checkpoint).config == engine_for(MTP).config


def test_each_mtp_layer_looks_one_token_further():
    three = MTP | {"speculative_config.max_draft_len": 3}
    engines = [
        engine_for({"speculative_config.decoding_type": "NGram"}),
        engine_for(three, {"num_nextn_predict_layers": 1}),
        engine_for(MTP, {"num_nextn_predict_layers": 2}),
        engine_for(three | {"speculative_config.use_mtp_vanilla": True}),
    ]
    assert [engine.config.lookahead for engine in engines] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("changes", "name", "wrong", "right"),
    [
        (EAGLE, "lookahead", 0, 1),
        ({"tensor_parallel_size": 2}, "world_size", 1, 2),
        ({}, "kv_dtype", "float16", "bf16"),
        ({"kv_cache_config.dtype": "fp8"}, "kv_dtype", "bfloat16", "fp8"),
        ({}, "mla", True, False),
        ({"revision": COMMIT}, "revision", "b" * 40, COMMIT),
        ({}, "phase", "dual", "native"),
    ],
)
def test_a_setting_that_contradicts_the_engine_is_refused(changes, name, wrong, right):
    with pytest.raises(ConfigError, match=f"sets {name} to"):
        engine_for(changes, **{name: wrong})
    assert engine_for(changes, **{name: right})


def test_the_operator_names_a_dtype_that_nothing_else_tells():
    with pytest.raises(ConfigError, match="resolved dtype"):
        engine_for(hf_config={"torch_dtype": None})
    assert (
        engine_for(hf_config={"torch_dtype": None}, kv_dtype="bf16").config == engine_for().config
    )


@pytest.mark.parametrize("name", ["new_mask", "kv_cache_config.new_scale", "new_config.depth"])
def test_an_unlisted_argument_is_keyed_with_a_warning_unless_waived(name, caplog):
    assert carried(engine_for({name: 2})) == carried(engine_for({name: 2}))
    assert len({tuple(carried(engine_for(each))) for each in ({}, {name: 2}, {name: 3})}) == 3
    unlisted = name.removesuffix(".depth")
    assert f"whether {unlisted} changes KV" in caplog.text
    assert engine_for({name: 2}, waive=[unlisted]).namespace_id == engine_for().namespace_id


def test_a_dataclass_is_compared_with_its_own_defaults():
    @dataclasses.dataclass
    class LoraConfig:
        new_flag: bool = True
        new_sizes: list = dataclasses.field(default_factory=lambda: [8])

    assert engine_for({"lora_config": LoraConfig()}).config == engine_for().config
    changed = engine_for({"lora_config": LoraConfig(new_flag=False)})
    assert changed.config.namespace["lora_config.new_flag"] is False


@pytest.mark.parametrize("name", ["TLLM_OVERRIDE_LAYER_NUM", "TRTLLM_NEW_KERNEL"])
def test_a_variable_counts_from_the_environment_and_from_env_overrides(name, monkeypatch):
    plain, overridden = engine_for(), engine_for({"env_overrides": {name: "2"}})
    monkeypatch.setenv(name, "2")
    assert carried(plain) != carried(engine_for()) == carried(overridden)


def test_a_benchmark_that_accepts_wrong_guesses_is_refused():
    name = "TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS"
    assert engine_for(EAGLE | {"env_overrides": {name: "0"}}).config == engine_for(EAGLE).config
    with pytest.raises(ConfigError, match=name):
        engine_for(EAGLE | {"env_overrides": {name: "2"}})


def test_a_gpu_that_keeps_fp8_for_nvfp4_shares_only_its_other_formats(monkeypatch):
    def tokens(capability, kv_format):
        cuda = SimpleNamespace(is_available=lambda: True, get_device_capability=lambda: capability)
        monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
        return carried(engine_for({"kv_cache_config.dtype": kv_format}))

    assert tokens((10, 0), "nvfp4") == tokens((10, 3), "nvfp4") != tokens((10, 7), "nvfp4")
    assert tokens((10, 0), "fp8") == tokens((10, 7), "fp8")


def test_every_refused_argument_is_refused_even_if_waived():
    refused = CENSUS.names(Kind.SETTING, Role.REFUSED)
    assert "context_parallel_size" in refused
    for name in refused:
        with pytest.raises(ConfigError, match=name):
            engine_for({name: 2}, waive=[name])


@pytest.mark.parametrize(
    ("hf_config", "changes"),
    [
        ({"architectures": ["BertForSequenceClassification"]}, {}),
        ({"architectures": ["Qwen2ForRewardModel"]}, {}),
        ({"architectures": ["NewKindOfModel"]}, {}),
        ({"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True}, {}),
        ({"model_type": "bert", "type_vocab_size": 2}, {}),
        ({"model_type": "paligemma"}, {}),
        ({"text_config": {"use_bidirectional_attention": "all"}}, {}),
        ({}, {"model_kwargs": {"is_causal": False}}),
        ({"attn_config": {"prefix_lm": True}}, {}),
        ({"mamba_num_heads": 8}, {}),
        ({"layer_types": ["hybrid_sliding", "hybrid"]}, {}),
        ({"block_types": ["recurrent", "attention"]}, {}),
        ({"text_config": {"layer_types": ["linear_attention", "full_attention"]}}, {}),
        ({}, {"attn_backend": "FLASHINFER_STAR_ATTENTION"}),
        ({}, {"sparse_attention_config.algorithm": "rocket"}),
    ],
)
def test_a_model_whose_prefix_is_not_reusable_is_refused(hf_config, changes):
    with pytest.raises(ConfigError, match="cannot be reused"):
        engine_for(changes, hf_config)


@pytest.mark.parametrize(
    "hf_config",
    [
        {"architectures": ["LlamaForCausalLM"], "is_decoder": False},
        {"architectures": ["GptOssForCausalLM"], "layer_types": ["sliding_attention"]},
        {"architectures": ["Qwen2VLForConditionalGeneration"]},
        {"text_config": {"use_bidirectional_attention": "vision"}},
        {"vision_config": {"is_causal": False}},
        {"attn_config": {"prefix_lm": False}},
    ],
)
def test_a_causal_model_is_let_in(hf_config):
    assert engine_for(hf_config=hf_config).config == engine_for().config
