"""The census at work: which settings and variables part two engines, and which do not."""

import dataclasses
import logging
import os
import pickle
from types import SimpleNamespace

import pytest
import torch
from vllm import envs
from vllm.config import CacheConfig, LoRAConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from engines.vllm.builders import LLM, VLM, build_config
from engines.vllm.configs import (
    LONG_ROPE,
    NAMED,
    built_once,
    changed,
    checkpoint,
    has_setting,
    ids_of,
    write_model,
)
from engines.vllm.declared import CENSUS
from keyengine import ConfigError, KeyEngine, Request
from keyengine.adapters.common.census import Kind, Role
from keyengine.adapters.vllm import VLLMAdapter, to_config
from keyengine.explain import explain

QUANTIZED = {"model_config.quantization": "fp8", "cache_config.cache_dtype": "fp8"}
PARTING = {
    "attention_config.backend": AttentionBackendEnum.ROCM_ATTN,
    "attention_config.indexer_kv_dtype": "mxfp4",
    "attention_config.use_fp4_indexer_cache": True,
    "attention_config.use_prefill_query_quantization": True,
    "cache_config.kv_cache_dtype_skip_layers": ["0"],
    "cache_config.kv_sharing_fast_prefill": True,
    "cache_config.swa_bounded_replay": False,
    "compilation_config.inductor_passes": {"mine": "my.module.rewrite"},
    "kernel_config.linear_backend": "marlin",
    "kernel_config.moe_backend": "marlin",
    "load_config.ignore_patterns": ["*.safetensors"],
    "load_config.load_format": "pt",
    "lora_config.enable_embedding_modules": True,
    "lora_config.enable_moe_shared_loras": True,
    "lora_config.target_modules": ["o_proj"],
    "model_config.config_format": "mistral",
    "model_config.disable_sliding_window": True,
    "model_config.model_impl": "transformers",
    "model_config.multimodal_config.mm_encoder_attn_dtype": "fp8",
    "model_config.multimodal_config.mm_encoder_only": True,
    "model_config.multimodal_config.video_pruning_rate": 0.5,
    "model_config.override_attention_dtype": "fp8",
    "parallel_config.worker_cls": "mine.Worker",
    "parallel_config.worker_extension_cls": "mine.Steering",
}
PARTING_VARIABLES = {
    "VLLM_FLOAT32_MATMUL_PRECISION": "medium",
    "VLLM_FP8_MOE_REQUANT": "mxfp4",
    "VLLM_MARLIN_INPUT_DTYPE": "int8",
    "VLLM_ROCM_FP8_MFMA_PAGE_ATTN": "1",
    "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION": "INT4",
    "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": "1",
    "VLLM_ROCM_USE_AITER": "1",
    "VLLM_USE_DEEP_GEMM_E8M0": "0",
    "VLLM_VIDEO_LOADER_BACKEND": "opencv_dynamic",
}


def with_everything_on():
    return changed(built_once(VLM), lora_config=LoRAConfig(), **QUANTIZED)


def assert_parted(name, before, after):
    one, other = KeyEngine(before), KeyEngine(after)
    request = Request(range(256))
    assert one.stored_names(one.keys(request)) != other.stored_names(other.keys(request)), name
    assert name in str(explain(one, other_engine=other))


def test_a_setting_that_changes_kv_parts_two_engines_and_explain_names_it():
    base = with_everything_on()
    known = {name: value for name, value in PARTING.items() if has_setting(base, name)}
    assert len(known) >= 15
    for name, value in known.items():
        assert_parted(name, to_config(base), to_config(changed(base, **{name: value})))


def test_a_variable_that_changes_kv_parts_two_engines_and_explain_names_it(monkeypatch):
    base = with_everything_on()
    known = PARTING_VARIABLES.keys() & envs.environment_variables.keys()
    assert len(known) >= 7
    for name in known:
        before = to_config(base)
        with monkeypatch.context() as patch:
            patch.setenv(name, PARTING_VARIABLES[name])
            assert_parted(name, before, to_config(base))


def test_a_variable_that_is_set_to_its_default_parts_nothing(monkeypatch):
    before = ids_of(with_everything_on())
    monkeypatch.setenv("VLLM_FLOAT32_MATMUL_PRECISION", "highest")
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "False")
    assert ids_of(with_everything_on()) == before
    assert envs.VLLM_FLOAT32_MATMUL_PRECISION == "highest"


def test_a_setting_for_what_the_model_lacks_parts_nothing(monkeypatch):
    before = ids_of(built_once(LLM))
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM_E8M0", "0")
    monkeypatch.setenv("VLLM_VIDEO_LOADER_BACKEND", "opencv_dynamic")
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
    unused = {
        "kernel_config.moe_backend": "marlin",
        "attention_config.use_prefill_query_quantization": True,
        "cache_config.mamba_ssm_cache_dtype": "float32",  # as vLLM sets it on some CPUs
    }
    assert ids_of(changed(built_once(LLM), **unused)) == before


def test_replicas_that_differ_in_ports_logs_sizes_and_limits_share(monkeypatch, caplog, tmp_path):
    def replica(**arguments):
        with monkeypatch.context() as patch:
            # This wheel finds no platform here, and the arguments cannot name a device.
            patch.setattr("vllm.engine.arg_utils.current_platform.device_type", "cpu")
            return EngineArgs(VLM, dtype="bfloat16", **arguments).create_engine_config()

    first = ids_of(replica(max_model_len=2048))
    assert first[0] == ids_of(built_once(VLM))[0]  # whose names are pinned
    variables = {
        "VLLM_PORT": "23456",
        "VLLM_LOGGING_LEVEL": "DEBUG",
        "VLLM_CACHE_ROOT": str(tmp_path),
        "VLLM_NIXL_SIDE_CHANNEL_PORT": "5601",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_SERVICE_HOST": "10.0.0.1",  # from Kubernetes, for a service named vllm
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    other = replica(
        max_model_len=1024,
        max_num_seqs=3,
        max_num_batched_tokens=512,
        gpu_memory_utilization=0.5,
        num_gpu_blocks_override=100,
        cpu_offload_gb=1,
        mm_processor_cache_gb=1,
        limit_mm_per_prompt={"image": 1},
        master_port=23457,
        data_parallel_rpc_port=23458,
        download_dir=str(tmp_path),
        load_format="safetensors",
        model_loader_extra_config={"enable_multithread_load": True, "num_threads": 2},
        additional_config={"gdn_prefill_backend": "triton"},
        attention_backend="TRITON_ATTN",
        served_model_name="other",
        model_impl="vllm",
        seed=7,
        enforce_eager=True,
        enable_prefix_caching=False,
        enable_lora=True,
        max_loras=4,
        kv_cache_metrics=True,
    )
    with caplog.at_level(logging.WARNING, "keyengine"):
        assert ids_of(other) == first
    assert [record for record in caplog.records if record.name == "keyengine"] == []


def test_no_harmless_variable_parts_two_engines(monkeypatch):
    """`to_config` must not even parse them."""
    base = with_everything_on()
    before = ids_of(base)
    with monkeypatch.context() as patch:
        for name in CENSUS.names(Kind.ENVIRONMENT, Role.HARMLESS):
            patch.setenv(name, "1")
        after = ids_of(base)
    assert after == before


def test_a_worker_s_copy_of_the_config_gives_the_scheduler_s_names():
    config = build_config(VLM)
    rewritten = {
        "parallel_config.rank": 1,
        "parallel_config.worker_cls": "vllm.v1.worker.gpu_worker.Worker",
        "cache_config.num_gpu_blocks": 99,
        "cache_config.sliding_window": 7,
        "cache_config.enable_prefix_caching": False,
        "compilation_config.static_forward_context": {"layer": object()},
    }
    in_worker = changed(pickle.loads(pickle.dumps(config)), **rewritten)
    for name in dir(type(in_worker.model_config)):
        if "cached_property" in str(type(getattr(type(in_worker.model_config), name, None))):
            vars(in_worker.model_config).setdefault(name, getattr(config.model_config, name))
    assert ids_of(in_worker) == ids_of(build_config(VLM))


@dataclasses.dataclass
class Feature:
    strength: float = 1.0


@dataclasses.dataclass
class NextCacheConfig(CacheConfig):
    """What a later release may bring."""

    novel: int = 3
    always: Feature = dataclasses.field(default_factory=Feature)
    optional: Feature | None = None


def next_release(**settings):
    cache = object.__new__(NextCacheConfig)
    vars(cache).update(vars(built_once(LLM).cache_config), always=Feature())
    vars(cache).update(settings)
    return changed(built_once(LLM), cache_config=cache)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("cache_config.novel", lambda: next_release(novel=4)),
        ("cache_config.always.strength", lambda: next_release(always=Feature(2.0))),
        ("cache_config.optional", lambda: next_release(optional=Feature())),
        ("cache_config.patched", lambda: next_release(patched="yes")),
        (
            "additional_config.x",
            lambda: changed(built_once(LLM), additional_config={"x": {"a": 1}}),
        ),
        (
            "load_config.model_loader_extra_config.x",
            lambda: changed(built_once(LLM), **{"load_config.model_loader_extra_config": {"x": 1}}),
        ),
    ],
)
def test_an_unlisted_setting_is_keyed_with_a_warning_unless_waived(name, make, caplog):
    assert ids_of(next_release()) == ids_of(built_once(LLM))
    assert name in to_config(make()).namespace
    assert name in caplog.text
    assert ids_of(make(), {"waive": [name]}) == ids_of(built_once(LLM))


def test_an_unlisted_variable_is_keyed_unless_waived(monkeypatch, caplog):
    before = ids_of(built_once(LLM))
    monkeypatch.setitem(envs.environment_variables, "VLLM_NEW", lambda: os.getenv("VLLM_NEW", "a"))
    monkeypatch.setenv("VLLM_NEW", "a")
    assert ids_of(built_once(LLM)) == before
    monkeypatch.setenv("VLLM_NEW", "b")
    assert ids_of(built_once(LLM)) != before and "VLLM_NEW" in caplog.text
    assert ids_of(built_once(LLM), {"waive": ["VLLM_NEW"]}) == before


def test_random_routing_is_refused_and_cannot_be_waived(monkeypatch):
    name = "VLLM_MOE_ROUTING_SIMULATION_STRATEGY"
    monkeypatch.setenv(name, "uniform_random")
    with pytest.raises(ConfigError, match=name):
        to_config(built_once(LLM), {"waive": [name]})


def test_a_file_of_scales_is_keyed_by_what_it_holds(tmp_path):
    def with_scales(name, text):
        (tmp_path / name).write_text(text)
        path = {"model_config.multimodal_config.mm_encoder_fp8_scale_path": str(tmp_path / name)}
        return ids_of(changed(built_once(VLM), **path))

    assert with_scales("a", "1") == with_scales("b", "1") != with_scales("a", "2")


def test_another_config_is_keyed_by_what_it_holds_and_lends_no_commit(tmp_path):
    def with_config(name, **changes):
        return to_config(
            build_config(LLM, hf_config_path=str(checkpoint(tmp_path / name, **changes)))
        )

    first = with_config("a")
    assert first == with_config("b") != with_config("a", rms_norm_eps=0.5)
    assert first.revision == to_config(built_once(LLM)).revision


def test_longrope_keeps_the_workers_choice_when_the_length_is_fitted_to_memory(tmp_path):
    model = checkpoint(tmp_path, rope_scaling=LONG_ROPE)
    fitted = changed(build_config(model, max_model_len=-1), **{"model_config.max_model_len": 512})
    long, short = (ids_of(build_config(model, max_model_len=size)) for size in (2048, 512))
    assert ids_of(fitted) == long != short


def test_longrope_further_down_is_split_at_the_same_length(tmp_path):
    settings = built_once(LLM).model_config.hf_config.to_dict()
    model = write_model(tmp_path, settings | {"language_config": {"rope_scaling": LONG_ROPE}})
    short, edge, long = (
        ids_of(build_config(model, max_model_len=size), NAMED) for size in (512, 1024, 1025)
    )
    assert short == edge != long


def test_the_cache_s_own_entries_go_beside_the_engine_s():
    own = to_config(built_once(LLM))
    both = to_config(built_once(LLM), namespace={"serde": "lossy"}, layout={"order": False})
    assert both.namespace == {**own.namespace, "serde": "lossy"}
    assert both.layout == {**own.layout, "order": False}
    with pytest.raises(ConfigError, match="sets layout.order"):
        to_config(built_once(LLM), {"layout": {"order": True}}, layout={"order": False})


def test_a_stand_in_needs_no_more_than_the_first_release_read(tmp_path):
    unset = ("multimodal_config", "hf_overrides", "quantization", "hf_config_path", "code_revision")
    model = SimpleNamespace(
        model=str(tmp_path),
        dtype=torch.bfloat16,
        hf_text_config=SimpleNamespace(),
        convert_type="none",
        disable_sliding_window=False,
        **dict.fromkeys(unset),
    )
    stand_in = SimpleNamespace(
        model_config=model,
        cache_config=SimpleNamespace(cache_dtype="auto"),
        parallel_config=SimpleNamespace(world_size=1, pipeline_parallel_size=1),
        load_config=SimpleNamespace(load_format="auto"),
        device_config=SimpleNamespace(device_type="cuda"),
        **dict.fromkeys(("speculative_config", "lora_config", "kv_transfer_config")),
    )
    config = VLLMAdapter(stand_in).engine.config
    assert (config.namespace, config.layout) == ({}, {"device": "cuda"})
