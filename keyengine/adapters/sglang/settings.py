"""Turns the configuration of an SGLang scheduler into a keyengine config."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keyengine.adapters.common import hf_config as hf
from keyengine.adapters.common.census import Census, Kind
from keyengine.adapters.common.namespace import NamespaceBuilder, is_portable
from keyengine.adapters.common.revision import (
    Checkpoint,
    content_digest,
    draft_weights,
    hub_checkpoint,
    under_hub_name,
)
from keyengine.adapters.sglang.arguments import departing_arguments, resolved, unless_plain
from keyengine.adapters.sglang.attention import (
    check_config_is_causal,
    image_attention,
    inexact_kernel,
    text_config,
)
from keyengine.adapters.sglang.environment import departing_variables
from keyengine.adapters.sglang.portable import make_portable
from keyengine.config import Config, ConfigSource, read_settings
from keyengine.errors import ConfigError

_KERNELS_THAT_QUANTIZE = (
    *("fp4_gemm_runner_backend", "fp8_gemm_runner_backend", "moe_a2a_backend"),
    *("moe_runner_backend", "AITER_FORCE_A8W4", "SGLANG_USE_AITER"),
)
# SGLang keeps all layers of these in one pool, on any GPU and with any kernel.
_NEVER_HYBRID = ("ExaoneMoE", "ExaoneMoe", "Gemma3n", "Step3p5", "Step3p7")
_DENSE_UP_TO = "SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD"

_logger = logging.getLogger("keyengine")


def to_config(
    model_config: Any, cache_params: Any, settings: "ConfigSource | None" = None
) -> Config:
    """The config for a `ModelConfig` and the `CacheInitParams` of its radix cache.

    It reads the rest from the settings that SGLang has published in this process.
    """
    from sglang.srt import runtime_context

    check_config_is_causal(model_config)
    _check_routes()
    model = runtime_context.get_model()
    pool = cache_params.token_to_kv_pool_allocator.get_kvcache()
    kv_dtype = pool.dtype
    stated = {} if settings is None else read_settings(settings)
    builder = NamespaceBuilder(stated)
    builder.name_weights(_checkpoint(model_config, stated))
    # A key names one of SGLang's pages. The rank is added to its stored name.
    builder.require(phase="native", target="native", separator=None, partial_chunks=False)
    builder.require(
        kv_dtype=str(kv_dtype),
        chunk_size=cache_params.page_size,
        lookahead=int(cache_params.is_eagle),
    )
    quantized_kv = _quantized_kv(model, model_config)
    # A checkpoint can ask for fp8 KV by itself, and the KV's dtype then hides the model's.
    may_hide_dtype = not quantized_kv and resolved("dtype") != "auto"
    has_source_of_scales = bool(model_config.quantization or model.quantization_param_path)
    may_scale_kv = has_source_of_scales and "float8" in str(kv_dtype)
    builder.add_to_namespace(
        **hf.namespace_of(model_config.hf_config),
        quantization=model_config.quantization,
        quantized_kv=quantized_kv,
        dtype=may_hide_dtype and model_config.dtype != kv_dtype and model_config.dtype,
        context_length=_depends_on_length(model_config.hf_config) and model_config.context_len,
        overrides=model_config.model_override_args,
        dummy_weights=model.load_format == "dummy",
        load_format=model.load_format != "dummy" and unless_plain(model.load_format),
        draft=_draft(runtime_context.get_spec(), model_config, builder.build().model),
        media=runtime_context.get_mm().mm_process_config,
        image_attention=image_attention(model_config),
        inexact_prefill=inexact_kernel("prefill", model_config, may_scale_kv=may_scale_kv),
        inexact_decode=inexact_kernel("decode", model_config, may_scale_kv=may_scale_kv),
        weight_version=runtime_context.get_serving().weight_version,
    )
    builder.add_to_layout(
        engine="sglang",
        host=runtime_context.get_memory().hicache_mem_layout,
        # A sparse attention's fp8 rows hold scales or not, by the kernel that suits the GPU.
        rows_with_scales=getattr(pool, "dsa_kv_cache_store_fp8", False),
    )
    _review(builder, model_config)
    if builder.is_portable:
        make_portable(builder, model_config, runtime_context.get_serving().weight_version)
    config = builder.build()
    if config.model != model_config.model_path and getattr(model_config, "is_multimodal", False):
        _logger.warning(
            "SGLang hashes the model's path into the identity of media, so a server that loads %s "
            "from another path shares only the pages before a prompt's first image; give all "
            "servers the same --model-path",
            config.model,
        )
    return config


def _check_routes() -> None:
    if resolved("ep_dispatch_algorithm") == "fake":
        raise ConfigError(
            "ep_dispatch_algorithm is 'fake', which sends tokens to random experts, so the KV is "
            "not the model's; benchmark without --radix-cache-backend keyengine",
            reason="refused_setting",
        )


def _checkpoint(model_config: Any, stated: Mapping[str, Any]) -> Checkpoint:
    is_from_another_process = (
        resolved("load_format") == "remote_instance"
        or resolved("weight_cache_mode") == "client"
        or resolved("enable_hi_engram")
    )
    if is_from_another_process:  # so the hub cache of this one says nothing about them
        return Checkpoint(model_config.model_path)
    checkpoint = hub_checkpoint(model_config.model_path, model_config.revision)
    return under_hub_name(checkpoint, stated.get("revision")) if is_portable(stated) else checkpoint


def _quantized_kv(model: Any, model_config: Any) -> list[object] | None:
    path = model.quantization_param_path
    if model.kv_cache_dtype == "auto" and not path:
        return None
    scales = content_digest(Path(path)) if path else None
    return [model.kv_cache_dtype, scales, model_config.dtype]


def _depends_on_length(hf_config: Any) -> bool:
    """LongRoPE takes its short or its long factors by the length that the server allows."""
    is_scaled: bool = hf.rope_of(hf_config)["rope_type"] != "default"
    return is_scaled or not hf.rope_types(hf_config).isdisjoint(hf.LENGTH_DEPENDENT_ROPES)


def _draft(spec: Any, model_config: Any, model_name: str) -> list[object] | None:
    if not spec.speculative_algorithm:
        return None
    source = spec.speculative_draft_model_path
    revision = spec.speculative_draft_model_revision
    is_local = bool(source) and os.path.exists(source)
    has_same_revision = is_local or (revision or "main") == (model_config.revision or "main")
    if source == model_config.model_path and has_same_revision:
        source = model_name  # its layers are in the model's checkpoint, which is named already
    elif is_local:
        source = draft_weights(source)
        revision = None
    elif source:
        revision = draft_weights(source, revision).rpartition("@")[2]
    return [
        spec.speculative_algorithm,
        source,
        revision,
        spec.speculative_draft_model_quantization,
        spec.speculative_draft_kv_cache_dtype,
    ]


def _review(builder: NamespaceBuilder, model_config: Any) -> None:
    census = Census.of("sglang")
    departing = {Kind.SETTING: departing_arguments(), Kind.ENVIRONMENT: departing_variables(census)}
    idle: list[str] = []  # they change KV on some servers, but not on this one
    if not model_config.quantization:
        idle += _KERNELS_THAT_QUANTIZE
    if resolved("tp_size") == 1:
        idle.append("ROCM_QUICK_REDUCE_QUANTIZATION")  # ROCm's images set it
    if not resolved("enable_multi_layer_eagle"):
        idle.append("speculative_num_steps")
    architectures = getattr(model_config.hf_config, "architectures", None) or ()
    if any(name.startswith(_NEVER_HYBRID) for name in architectures):
        idle.append("disable_hybrid_swa_memory")
    # SGLang sets it to the length up to which sparse attention takes every token anyway.
    top_k = getattr(text_config(model_config), "index_topk", None)
    if departing[Kind.ENVIRONMENT].get(_DENSE_UP_TO) == top_k:
        idle.append(_DENSE_UP_TO)
    for kind, values in departing.items():
        builder.review(census, kind, {name: values[name] for name in values if name not in idle})
