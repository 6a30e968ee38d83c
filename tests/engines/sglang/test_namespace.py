"""Which servers share a namespace, on SGLang's real arguments, variables and model configs."""

import json
import os
import shutil
from types import SimpleNamespace

import msgspec
import pytest
import torch
import transformers
from sglang.srt import environ
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool
from sglang.srt.multimodal.cache.identity import build_processor_fingerprint
from sglang.srt.server_args import ServerArgs, set_global_server_args_for_scheduler

from keyengine import ConfigError, KeyEngine
from keyengine.adapters.common.census import Census, Kind, Role
from keyengine.adapters.sglang import to_config
from keyengine.adapters.sglang.attention import check_layers_are_causal
from keyengine.explain import explain
from release import names

CENSUS = Census.of("sglang")
FP8 = {"kv_cache_dtype": "fp8_e4m3", "pool_dtype": torch.float8_e4m3fn}
LORA = {"enable_lora": True, "max_lora_rank": 8}
EAGLE = {"speculative_algorithm": "EAGLE"}


def load_model(folder, config, **options):
    config.save_pretrained(folder)
    return ModelConfig(str(folder), **options)


def llama(folder, **fields):
    fields |= {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    return load_model(folder, transformers.LlamaConfig(**fields))


@pytest.fixture(scope="module")
def plain_model(tmp_path_factory):
    return llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def config(plain_model):
    """The config of a server. Each call has its own environment, since SGLang writes to it."""

    def config(
        model=plain_model,
        pool_dtype=torch.bfloat16,
        variables=(),
        settings=(),
        arguments_class=ServerArgs,
        pool=None,
        chosen=(),
        **arguments,
    ):
        before = dict(os.environ)
        os.environ.update(variables)
        try:
            given = arguments_class(model_path="dummy", device="cpu", page_size=8, **arguments)
            declare_resolution(given, "the GPU", **dict(chosen))
            set_global_server_args_for_scheduler(given)
            pools = SimpleNamespace(get_kvcache=lambda: pool or SimpleNamespace(dtype=pool_dtype))
            params = SimpleNamespace(page_size=8, is_eagle=False, token_to_kv_pool_allocator=pools)
            return to_config(model, params, {"model": "org/m", "revision": "1"} | dict(settings))
        finally:
            os.environ.clear()
            os.environ.update(before)

    return config


@pytest.fixture
def name(config):
    """The stored name of one page."""
    request = names.requests(8)["text"]
    return lambda **options: KeyEngine(config(**options)).keys(request).texts()[0]


CHANGES = [
    {"training_free_loop": '{"start": 1, "end": 2}'},
    {"inkling2_loop_num_passes": 2},
    {"model_impl": "transformers"},
    {"load_format": "bitsandbytes"},
    {"load_format": "dummy"},
    {"model_loader_extra_config": '{"pattern": "other-{rank}-{part}.safetensors"}'},
    {"modelopt_quant": "fp8"},
    {"enable_quant_communications": True},
    {"enable_flashindexer": True},
    {"enable_decoder_swa_bounded_replay": False},
    {"enable_precise_embedding_interpolation": True},
    {"mamba_ssm_dtype": "bfloat16"},
    {"disable_hybrid_swa_memory": True},
    {"dsv4_attn_backend": "trtllm"},
    LORA | {"lora_target_modules": ["k_proj"]},
    LORA | {"lora_target_modules": ["down_proj"]},
    {"variables": {"SGLANG_SKIP_SOFTMAX_PREFILL_THRESHOLD_SCALE_FACTOR": "0.5"}},
    {"variables": {"SGLANG_FP8_IGNORED_LAYERS": "mlp"}},
    {"variables": {"SGLANG_ROCM_GDN_ONLINE_MXFP4": "0"}},
    {"variables": {"SGLANG_USE_HND_KVCACHE": "1"}},
    {"variables": {"SGLANG_USE_FIA_NZ": "1"}},
    {"variables": {"SGLANG_AITER_FP8_PREFILL_ATTN": "0"}},
    {"variables": {"SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD": "8192"}},
]


def test_each_change_of_kv_has_names_of_its_own(name):
    found = [name(**change) for change in [{}, *CHANGES]]
    assert len(set(found)) == len(found)
    assert [name(**change) for change in CHANGES] == found[1:]


@pytest.mark.parametrize(
    "change",
    [
        {"load_format": "dummy"},
        {"hicache_mem_layout": "layer_first"},
        {"mamba_ssm_dtype": "bfloat16"},
        {"variables": {"SGLANG_USE_HND_KVCACHE": "1"}},
    ],
)
def test_explain_names_the_setting_that_parts_two_servers(config, change):
    [setting] = change.get("variables", change)
    assert setting in str(explain(KeyEngine(config()), other_engine=KeyEngine(config(**change))))


@pytest.mark.parametrize(
    "replica",
    [
        {"host": "::1", "port": 30001, "nccl_port": 30002, "api_key": "secret"},
        {"log_level": "debug", "log_requests": True, "enable_metrics": True},
        {"mem_fraction_static": 0.5, "max_total_tokens": 4096, "hicache_size": 3},
        {"max_running_requests": 7, "chunked_prefill_size": 512, "max_prefill_tokens": 1024},
        {"random_seed": 7, "base_gpu_id": 2, "download_dir": "/elsewhere", "context_length": 99},
        {"attention_backend": "triton", "moe_runner_backend": "triton", "model_impl": "sglang"},
        {"load_format": "safetensors", "model_loader_extra_config": '{"num_threads": 2}'},
        {"decode_attention_backend": "torch_native", "ep_dispatch_algorithm": "dynamic"},
        LORA | {"lora_target_modules": ["all"], "max_device_loras": 2},
        {"variables": {"SGLANG_LOG_MS": "1", "SGLANG_PORT": "4000", "SGLANG_CACHE_DIR": "/c"}},
        {"variables": {"SGLANG_USE_HND_KVCACHE": "false", "SGLANG_USE_FIA_NZ": "0"}},
        {"variables": {"SGLANG_USE_AITER": "1", "ROCM_QUICK_REDUCE_QUANTIZATION": "INT8"}},
        {"variables": {"SGLANG_SERVICE_HOST": "pod-7"}},
    ],
)
def test_a_replica_that_computes_the_same_kv_shares(name, replica):
    assert name(**replica) == name()


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (
            LORA | {"lora_target_modules": ["q_proj", "v_proj"]},
            LORA | {"lora_target_modules": ["k_proj"]},
        ),
        (
            {"training_free_loop": '{"start":1,"end":2}'},
            {"training_free_loop": '{"end": 2, "start": 1}'},
        ),
        (
            {"variables": {"SGLANG_USE_HND_KVCACHE": "1"}},
            {"variables": {"SGLANG_USE_HND_KVCACHE": "True"}},
        ),
    ],
)
def test_two_spellings_of_one_setting_share(name, one, other):
    assert name(**one) == name(**other) != name()


def test_some_settings_count_only_on_the_servers_where_they_act(name, tmp_path):
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    quantized = {"model": llama(tmp_path, quantization_config=fp8)}
    for server, change in [
        (quantized, {"moe_runner_backend": "marlin"}),
        (quantized, {"variables": {"SGLANG_USE_AITER": "1"}}),
        ({"tp_size": 2}, {"variables": {"ROCM_QUICK_REDUCE_QUANTIZATION": "INT4"}}),
        ({"enable_multi_layer_eagle": True}, {"speculative_num_steps": 2}),
    ]:
        assert name(**change) == name()
        assert name(**server, **change) != name(**server)


def test_the_dtype_counts_where_the_checkpoint_asks_for_fp8_kv(name, plain_model):
    half = ModelConfig(plain_model.model_path, dtype="float16")
    fp8 = {"pool_dtype": torch.float8_e4m3fn}
    assert name(model=half, dtype="float16", **fp8) != name(**fp8)
    assert name(dtype="bfloat16") == name()


@pytest.mark.parametrize(
    ("argument", "others"),
    [
        ("quantization_param_path", FP8),
        ("quantization_param_path", {"pool_dtype": torch.float8_e4m3fn}),
        ("modelopt_checkpoint_restore_path", {}),
        ("rl_quant_profile", {}),
        ("decrypted_config_file", {}),
        ("uno_lora_path", {}),
        ("speculative_draft_model_path", EAGLE),
    ],
)
def test_a_path_stands_for_its_content(name, tmp_path, argument, others):
    def with_content(path, content):
        (tmp_path / path).write_text(json.dumps(content))
        return name(**{argument: str(tmp_path / path)}, **others)

    first = with_content("one.json", 0.04)
    assert with_content("copy.json", 0.04) == first
    assert with_content("one.json", 0.5) != first
    with pytest.raises(ConfigError, match="gone.json"):
        name(**{argument: str(tmp_path / "gone.json")}, **others)


def test_a_draft_on_the_hub_is_named_by_its_commit(name):
    def draft(revision):
        source = {"speculative_draft_model_path": "org/draft"}
        return name(speculative_draft_model_revision=revision, **source, **EAGLE)

    with names.hub_cache({"org/draft": names.LLAMA}):
        assert draft("main") == draft(None) == draft(names.COMMIT) != draft("f" * 40)
        with pytest.raises(ConfigError, match="draft model"):
            draft("a-branch")


def test_copies_of_a_checkpoint_with_its_own_draft_layers_share(name, plain_model, tmp_path):
    copy = ModelConfig(str(shutil.copytree(plain_model.model_path, tmp_path / "copy")))
    one, other = (
        name(model=each, speculative_draft_model_path=each.model_path, **EAGLE)
        for each in (plain_model, copy)
    )
    assert one == other != name()


@pytest.mark.parametrize(
    "source", [{"load_format": "remote_instance"}, {"weight_cache_mode": "client"}]
)
def test_weights_from_another_process_need_a_stated_revision(name, source):
    with names.hub_cache({names.MODEL: names.LLAMA}):
        server = {"model": ModelConfig(names.MODEL)}
        inferred = name(settings={"revision": None}, **server)
        with pytest.raises(ConfigError, match="revision"):
            name(settings={"revision": None}, **server, **source)
        assert name(settings={"revision": names.COMMIT}, **server, **source) == inferred


@pytest.mark.parametrize(
    ("server", "named"),
    [
        ({"forward_hooks": [{"hook_factory": "steer:make"}]}, "forward_hooks"),
        ({"dllm_algorithm": "LowConfidence"}, "dllm_algorithm"),
        ({"ep_dispatch_algorithm": "fake"}, "ep_dispatch_algorithm"),
        ({"variables": {"SGLANG_SIMULATE_UNIFORM_EXPERTS": "1"}}, "SIMULATE_UNIFORM_EXPERTS"),
        ({"variables": {"DUMPER_SOURCE_PATCHER_CONFIG": "patch.yaml"}}, "SOURCE_PATCHER"),
    ],
)
def test_what_no_key_can_hold_is_refused(config, server, named):
    with pytest.raises(ConfigError, match=named):
        config(**server)


def test_an_argument_of_a_later_release_counts_unless_it_is_waived(name, caplog):
    later = msgspec.defstruct("Later", [("new_mask", int, 0)], bases=(ServerArgs,), dict=True)
    assert name(arguments_class=later) == name()
    assert "new_mask" not in caplog.text
    assert name(arguments_class=later, new_mask=1) != name()
    assert "new_mask" in caplog.text
    assert name(arguments_class=later, new_mask=1, settings={"waive": ["new_mask"]}) == name()


def test_a_variable_of_a_later_release_counts_unless_it_is_waived(name, monkeypatch, caplog):
    usual = name()
    field = environ.EnvBool(False)
    field.name = "SGLANG_NEW_MASK"
    monkeypatch.setattr(environ.Envs, field.name, field, raising=False)
    assert name() == usual
    assert name(variables={field.name: "1"}) != usual
    assert field.name in caplog.text
    assert name(variables={field.name: "1"}, settings={"waive": [field.name]}) == usual


def test_every_switch_that_the_census_keys_does_part_the_names(name):
    switches = [
        variable
        for role in (Role.NAMESPACE, Role.LAYOUT)
        for variable in CENSUS.names(Kind.ENVIRONMENT, role)
        if isinstance(vars(environ.Envs).get(variable), environ.EnvBool)
    ]
    usual = name()
    idle = [
        variable
        for variable in switches
        if name(variables={variable: str(not vars(environ.Envs)[variable].get())}) == usual
    ]
    assert idle == ["SGLANG_USE_AITER"]  # it counts only on quantized weights


def test_a_warning_says_that_copies_of_a_vlm_do_not_share_images(config, tmp_path, caplog):
    vlm = transformers.Qwen2_5_VLConfig(architectures=["Qwen2_5_VLForConditionalGeneration"])
    one, copy = (load_model(tmp_path / folder, vlm) for folder in ("one", "copy"))
    config()
    config(model=one, settings={"model": None})
    assert "same --model-path" not in caplog.text
    assert config(model=one) == config(model=copy)
    assert "same --model-path" in caplog.text
    assert len({build_processor_fingerprint(None, each.hf_config) for each in (one, copy)}) == 2


def gemma3(**fields):
    return transformers.Gemma3TextConfig(architectures=["Gemma3ForCausalLM"], **fields)


@pytest.mark.parametrize(
    "hf_config",
    [
        gemma3(use_bidirectional_attention=True),
        transformers.LlamaConfig(architectures=["LlamaForCausalLM"], is_causal=False),
        transformers.BertConfig(architectures=["BertModel"]),
    ],
)
def test_a_model_that_attends_both_ways_is_refused(config, tmp_path, hf_config):
    with pytest.raises(ConfigError, match="attends to later tokens"):
        config(model=load_model(tmp_path, hf_config))


def test_a_layer_that_attends_both_ways_is_refused():
    layers = torch.nn.ModuleList([RadixAttention(1, 8, 1.0, 1, number) for number in range(2)])
    check_layers_are_causal(layers)
    layers[1].attn_type = AttentionType.ENCODER_ONLY
    with pytest.raises(ConfigError, match="layer 1 attends to later tokens"):
        check_layers_are_causal(layers)


@pytest.mark.parametrize(
    ("hf_config", "alike"),
    [
        (
            transformers.Gemma3Config(architectures=["Gemma3ForConditionalGeneration"]),
            [(None, "fa3", "fa4", "trtllm_mha"), ("triton",), ("intel_xpu",)],
        ),
        (
            transformers.Gemma4Config(
                architectures=["Gemma4ForConditionalGeneration"],
                text_config={"use_bidirectional_attention": "vision"},
            ),
            [(None, "triton", "fa3", "fa4"), ("trtllm_mha", "aiter"), ("intel_xpu",)],
        ),
    ],
)
def test_kernels_share_where_they_mask_gemmas_images_alike(name, tmp_path, hf_config, alike):
    gemma = {"model": load_model(tmp_path, hf_config)}
    found = [{name(attention_backend=each, **gemma) for each in kernels} for kernels in alike]
    assert [len(each) for each in found] == [1] * len(alike)
    assert len(set().union(*found)) == len(alike)
    for kernel, parts in (("triton", True), ("trtllm_mha", False)):
        server = gemma | {"attention_backend": kernel}
        assert (name(enable_mixed_chunk=True, **server) != name(**server)) is parts


@pytest.mark.parametrize(
    ("hf_config", "exact", "inexact"),
    [
        (transformers.Gemma2Config(architectures=["Gemma2ForCausalLM"]), "fa3", "trtllm_mha"),
        (transformers.Llama4TextConfig(architectures=["Llama4ForCausalLM"]), "fa3", "triton"),
        (transformers.MistralConfig(architectures=["MistralForCausalLM"]), "fa3", "flex_attention"),
        (transformers.LlamaConfig(architectures=["Grok1ForCausalLM"]), "fa3", "torch_native"),
        (
            transformers.LlamaConfig(architectures=["Grok1ForCausalLM"], attn_temperature_len=1024),
            "triton",
            "fa3",
        ),
    ],
)
def test_a_kernel_that_leaves_out_a_part_of_attention_has_names_of_its_own(
    name, tmp_path, hf_config, exact, inexact
):
    model = load_model(tmp_path, hf_config)
    usual = name(model=model, attention_backend=exact)
    assert usual == name(model=model)
    others = {
        name(model=model, attention_backend=exact, prefill_attention_backend=inexact),
        name(model=model, attention_backend=exact, decode_attention_backend=inexact),
        name(model=model, chosen={"attention_backend": inexact}),
    }
    assert len(others - {usual}) == 3
    assert name(attention_backend=inexact) == name()


def test_chunks_count_only_where_a_prompt_can_outgrow_one(name, tmp_path):
    llama4 = transformers.Llama4TextConfig(architectures=["Llama4ForCausalLM"])
    model = load_model(tmp_path, llama4, context_length=llama4.attention_chunk_size)
    assert name(model=model, attention_backend="triton") == name(model=model)


def test_a_kernel_that_stores_fp8_without_its_scales_has_names_of_its_own(name, tmp_path):
    (tmp_path / "scales.json").write_text("0.04")
    scaled = FP8 | {"quantization_param_path": str(tmp_path / "scales.json")}
    triton, fa3, native = (
        name(attention_backend=each, **scaled) for each in ("triton", "fa3", "torch_native")
    )
    assert triton == fa3 != native
    assert name(attention_backend="torch_native", **FP8) == name(**FP8)


@pytest.mark.parametrize(
    ("argument", "usual", "unusual"),
    [
        ("disable_hybrid_swa_memory", False, True),
        ("dsv4_attn_backend", "flashmla", "flashmla_mega"),
        ("enable_decoder_swa_bounded_replay", True, False),
        ("mamba_ssm_dtype", None, "float32"),
        ("prefill_kv_cache_dequant_dtype", "nvfp4", "fp8_e4m3"),
    ],
)
def test_a_format_counts_alike_whether_sglang_or_the_operator_chose_it(
    name, argument, usual, unusual
):
    assert name(chosen={argument: usual}) == name(**{argument: usual}) == name()
    assert name(chosen={argument: unusual}) == name(**{argument: unusual}) != name()


def test_a_model_that_never_has_a_hybrid_pool_keeps_its_names(name, tmp_path):
    gemma = transformers.Gemma3nTextConfig(architectures=["Gemma3nForCausalLM"])
    model = load_model(tmp_path, gemma)
    assert name(model=model, chosen={"disable_hybrid_swa_memory": True}) == name(model=model)


def test_fp8_rows_with_scales_do_not_share_with_those_without(name):
    usual = name(**FP8)
    shape = (8, 8, torch.float8_e4m3fn, 512, 64, 1, "cpu", False)
    raw, scaled = (
        MLATokenToKVPool(*shape, use_dsa=True, override_kv_cache_dim=width) for width in (None, 656)
    )
    assert name(pool=raw, **FP8) == usual != name(pool=scaled, **FP8)
