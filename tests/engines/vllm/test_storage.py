"""The format and the order of stored KV, as the platform and the workers resolve them."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.platforms import current_platform
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from engines.vllm.builders import LLM, RELEASE, build_config
from engines.vllm.configs import DEEPSEEK, built_once, changed, ids_of, speculating, write_model
from keyengine import ConfigError
from keyengine.adapters.vllm import to_config

FORMAT = "cache_config.cache_dtype"
BACKEND = "attention_config.backend"
BLOCK_SIZE = "cache_config.block_size"


def kv_cache_config(spec):
    """What vLLM gives a connector, for a model of one layer."""
    if hasattr(specs, "KVCacheGroup"):
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

        group = specs.KVCacheGroup.from_layers({"layer": FullAttentionManager.layer_config(spec)})
    else:
        group = specs.KVCacheGroupSpec(["layer"], spec)
    return specs.KVCacheConfig(8, [], [group])


def mla(stored_as):
    dtype = torch.bfloat16 if stored_as == "auto" else torch.uint8
    shape = {"block_size": 64, "num_kv_heads": 1, "head_size": 576}
    return kv_cache_config(specs.MLAAttentionSpec(**shape, dtype=dtype, cache_dtype_str=stored_as))


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return build_config(write_model(tmp_path_factory.mktemp("deepseek"), DEEPSEEK))


@pytest.fixture
def sparse(deepseek):
    return changed(deepseek, **{"model_config.hf_text_config.index_topk": 2048})


def test_fp8_with_another_meaning_of_its_bits_is_apart_and_nothing_else_is():
    fp8 = changed(built_once(LLM), **{FORMAT: "fp8"})
    elsewhere = ids_of(fp8), ids_of(built_once(LLM))
    # As ROCm's platform answers on an MI300, which no machine here is.
    answers = {"is_fp8_fnuz": lambda: True, "fp8_dtype": lambda: torch.float8_e4m3fnuz}
    with mock.patch.multiple(current_platform, **answers):
        assert ids_of(fp8)[0] != elsewhere[0][0]
        assert ids_of(built_once(LLM)) == elsewhere[1]


def test_the_amx_kernel_has_its_own_layout_where_vllm_would_use_it():
    def layout(has_amx, block_size, **how):
        config = build_config(LLM, cache={"block_size": block_size}, **how)
        asked = torch._C._cpu if RELEASE < (0, 20) else torch.cpu
        with mock.patch.object(asked, "_is_amx_tile_supported", lambda: has_amx, create=True):
            return to_config(config).layout

    assert layout(True, 32) == {**layout(False, 32), "cpu_kernel": "amx"}
    assert layout(True, 16) == layout(False, 16)
    assert layout(True, 32, dtype="float16") == layout(False, 32, dtype="float16")


@pytest.mark.parametrize("stated", ["auto", "fp8"])
def test_sparse_mla_has_the_format_that_the_workers_chose_in_both_processes(sparse, stated):
    scheduler = changed(sparse, **{FORMAT: stated})
    worker = changed(sparse, **{FORMAT: "fp8_ds_mla"})
    packed = ids_of(scheduler, kv_cache_config=mla("fp8_ds_mla"))
    assert packed == ids_of(worker, kv_cache_config=mla("fp8_ds_mla")) == ids_of(worker)
    assert packed != ids_of(scheduler, kv_cache_config=mla(stated))


def test_without_the_specs_sparse_mla_is_named_by_what_picks_its_kernel(sparse, deepseek):
    def on_generation(major, config):
        capability = SimpleNamespace(major=major)
        with mock.patch.object(current_platform, "get_device_capability", lambda: capability):
            return ids_of(changed(config, **{FORMAT: "fp8"}))

    assert on_generation(9, sparse) == on_generation(9, sparse) != on_generation(10, sparse)
    assert on_generation(9, deepseek) == on_generation(10, deepseek)


def test_an_ordinary_model_has_the_same_names_with_and_without_the_specs(deepseek):
    assert ids_of(deepseek, kv_cache_config=mla("auto")) == ids_of(deepseek)


def test_a_model_without_its_mla_has_another_layout_in_both_processes(deepseek, monkeypatch):
    spec = specs.AttentionSpec(block_size=16, num_kv_heads=2, head_size=64, dtype=torch.bfloat16)
    with_mla = ids_of(deepseek)
    scheduler = ids_of(deepseek, kv_cache_config=kv_cache_config(spec))
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")  # as a worker does for itself
    assert "no_mla" in to_config(deepseek).layout
    assert ids_of(deepseek, kv_cache_config=kv_cache_config(spec)) == scheduler != with_mla


def test_a_checkpoint_with_kv_scales_is_stored_as_fp8_in_both_processes():
    scheme = SimpleNamespace(kv_cache_scheme={"num_bits": 8, "type": "float"})
    scheduler = changed(built_once(LLM), quant_config=scheme)
    assert ids_of(scheduler) == ids_of(changed(scheduler, **{FORMAT: "fp8"}))
    assert to_config(scheduler).namespace["kv_format"] == "fp8_e4m3"


def test_scales_that_an_engine_measures_are_refused():
    measuring = changed(built_once(LLM), **{"cache_config.calculate_kv_scales": True})
    assert to_config(measuring).kv_dtype == "bfloat16"
    with pytest.raises(ConfigError, match="--calculate-kv-scales"):
        to_config(changed(measuring, **{FORMAT: "fp8"}))


def test_the_precision_of_recurrent_state_counts_where_it_is_not_the_checkpoint_s():
    def with_state(stored_as, asked_for=None):
        dense = built_once(LLM)
        settings = {
            "model_config._model_info": replace(dense.model_config._model_info, is_hybrid=True),
            "model_config.hf_text_config.mamba_ssm_dtype": asked_for,
            "cache_config.mamba_ssm_cache_dtype": stored_as,
        }
        return to_config(changed(dense, **settings)).namespace.get("state_dtypes")

    assert with_state("auto") is with_state("bfloat16") is with_state("float32", "float32") is None
    assert with_state("float32") == '{"ssm":"float32"}'
    assert with_state("bfloat16", "float32") == '{"ssm":"bfloat16"}'


def on_gpu(config, *, rocm=False, capability=(9, 4), specs=None, **settings):
    """As the platform answers on a GPU, which no machine here has."""
    major, minor = capability
    answers = {
        "is_rocm": lambda: rocm,
        "get_device_capability": lambda: SimpleNamespace(major=major, minor=minor),
    }
    config = changed(config, **{"device_config.device_type": "cuda"}, **settings)
    with mock.patch.multiple(current_platform, **answers):
        return ids_of(config, kv_cache_config=specs)


def test_the_block_size_counts_on_a_gpu_only_where_a_block_is_tiled(sparse, monkeypatch):
    def counts(config, **how):
        small, large = (on_gpu(config, **how, **{BLOCK_SIZE: size}) for size in (16, 32))
        return small != large

    dense = built_once(LLM)
    assert not counts(dense)
    assert not counts(dense, **{FORMAT: "fp8"})
    assert counts(dense, rocm=True, **{BACKEND: AttentionBackendEnum.ROCM_ATTN})
    assert not counts(dense, rocm=True, **{BACKEND: AttentionBackendEnum.TRITON_ATTN})
    assert counts(sparse, rocm=True)
    assert not counts(sparse, rocm=True, **{"cache_config.user_specified_block_size": False})
    assert not counts(sparse)
    if RELEASE >= (0, 20):
        assert counts(dense, **{FORMAT: "nvfp4"})
    monkeypatch.setenv("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", "1")
    assert counts(dense, rocm=True, **{BACKEND: AttentionBackendEnum.ROCM_AITER_FA})


def test_a_tiled_block_has_the_size_that_the_workers_chose():
    def with_spec(size, stated):
        shape = {"num_kv_heads": 2, "head_size": 64, "dtype": torch.bfloat16}
        chosen = kv_cache_config(specs.AttentionSpec(block_size=size, **shape))
        settings = {BACKEND: AttentionBackendEnum.ROCM_ATTN, BLOCK_SIZE: stated}
        return on_gpu(built_once(LLM), specs=chosen, **settings)

    assert with_spec(32, stated=16) == with_spec(32, stated=32) != with_spec(16, stated=16)


def test_the_gpu_s_generation_counts_only_where_it_picks_a_format_s_bytes(deepseek):
    def counts(config, capabilities=((10, 0), (12, 0)), **how):
        one, other = (on_gpu(config, capability=each, **how) for each in capabilities)
        return one != other

    dense = built_once(LLM)
    assert not counts(dense, **{FORMAT: "fp8"})
    assert not counts(deepseek)
    assert counts(deepseek, **{"model_config.hf_config.model_type": "deepseek_v41"})
    if RELEASE >= (0, 20):
        assert counts(dense, **{FORMAT: "nvfp4"})
        assert not counts(dense, ((10, 0), (10, 3)), **{FORMAT: "nvfp4"})
        assert counts(dense, ((9, 4), (9, 5)), rocm=True, **{FORMAT: "turboquant_k8v4"})
        assert not counts(dense, **{FORMAT: "turboquant_k8v4"})


def test_a_back_end_with_its_own_order_of_bytes_is_apart_for_the_draft_too():
    dense = built_once(LLM)
    drafting = speculating(model=LLM, method="draft_model")
    known = AttentionBackendEnum.__members__
    for name in known.keys() & {"B12X", "ROCM_SEGMENTED_ATTN", "ROCM_ATTN", "TRITON_ATTN"}:
        is_usual = name == "TRITON_ATTN"
        assert (on_gpu(dense, **{BACKEND: known[name]}) == on_gpu(dense)) is is_usual
        of_draft = {"speculative_config.attention_backend": known[name]}
        assert (on_gpu(drafting, **of_draft) == on_gpu(drafting)) is is_usual


def test_the_fused_writer_counts_only_with_rocm_s_own_kernel():
    def counts(backend):
        fusion = "compilation_config.pass_config.fuse_qk_norm_rope_kvcache"
        config = changed(built_once(LLM), **{BACKEND: backend})
        return on_gpu(config, **{fusion: True}) != on_gpu(config, **{fusion: False})

    assert counts(AttentionBackendEnum.ROCM_ATTN)
    assert not counts(AttentionBackendEnum.ROCM_AITER_FA)
