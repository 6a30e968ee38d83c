"""From TensorRT-LLM's arguments to a keyengine config.

LMCache's connectors get only the carrier tokens, which hold the namespace and not the layout. So
whatever changes a chunk's bytes goes into the namespace too.
"""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keyengine._util.dtypes import canonical_dtype
from keyengine.adapters.common import hf_config as hf
from keyengine.adapters.common.carrier import CARRIER_SETTINGS
from keyengine.adapters.common.census import Census, Kind
from keyengine.adapters.common.config_file import origin_of
from keyengine.adapters.common.namespace import NamespaceBuilder, is_portable
from keyengine.adapters.common.portable import describe
from keyengine.adapters.common.revision import (
    Checkpoint,
    content_digest,
    first_commit,
    hub_checkpoint,
    under_hub_name,
)
from keyengine.adapters.trtllm.arguments import departing_arguments, departing_variables
from keyengine.adapters.trtllm.draft import draft_entry, lookahead
from keyengine.adapters.trtllm.models import check_model
from keyengine.config import Config, ConfigSource, read_settings
from keyengine.errors import ConfigError

# The engine fills in at least these when it is told of none.
_ALL_LORA_MODULES = frozenset(
    (
        *("attn_q", "attn_k", "attn_v", "attn_dense", "mlp_h_to_4h", "mlp_4h_to_h", "mlp_gate"),
        *("mlp_gate_up", "moe_h_to_4h", "moe_4h_to_h", "moe_gate", "moe_router"),
    )
)
# On such a GPU the engine may keep fp8 where NVFP4 was asked for, and its arguments do not show it.
_GPU_WITHOUT_NVFP4_KV = (10, 7)


def to_config(llm_args: Any, hf_config: Any, settings: "ConfigSource | None" = None) -> Config:
    """The config for a connector's `TorchLlmArgs` and the model's Hugging Face config."""
    check_model(llm_args, hf_config)
    stated = {} if settings is None else read_settings(settings)
    departing = departing_arguments(llm_args)
    builder = NamespaceBuilder(stated)
    builder.name_weights(_checkpoint(llm_args, stated))
    builder.require(
        **CARRIER_SETTINGS,
        lookahead=lookahead(llm_args, hf_config),
        world_size=llm_args.tensor_parallel_size * llm_args.pipeline_parallel_size,
    )
    if not any(section.get("kv_lora_rank") for section in hf.language_sections(hf_config)):
        builder.require(mla=False)
    _add_kv_format(builder, llm_args, hf_config)
    builder.add_to_namespace(
        **hf.namespace_of(hf_config),
        **_precision(departing, hf_config),
        **_lora_options(departing),
        quantization=getattr(getattr(llm_args, "quant_config", None), "quant_algo", None),
        draft=draft_entry(llm_args),
        model_kwargs=getattr(llm_args, "model_kwargs", None),
        max_seq_len=_has_rope_by_length(llm_args, hf_config) and departing.get("max_seq_len"),
    )
    builder.add_to_layout(
        engine="tensorrt-llm",
        tokens_per_block=llm_args.kv_cache_config.tokens_per_block,
        tensor_parallel_size=llm_args.tensor_parallel_size,
    )
    census = Census.of("trtllm")
    builder.review(census, Kind.SETTING, departing)
    builder.review(census, Kind.ENVIRONMENT, departing_variables(llm_args))
    if builder.is_portable:
        _make_portable(builder, llm_args, hf_config)
    return builder.build()


def _make_portable(builder: NamespaceBuilder, llm_args: Any, hf_config: Any) -> None:
    """What the engine makes of overrides and of quantization is unchecked, so those stay."""
    source = origin_of(hf_config, str(llm_args.model), getattr(llm_args, "revision", None))
    shared = describe(hf_config, source)
    covered = () if shared.has_own_rope else ("rope", "other_rope")
    builder.make_portable("tensorrt-llm", shared, covered)


def _checkpoint(llm_args: Any, stated: Mapping[str, Any]) -> Checkpoint:
    """The operator may give the weights a label, but not a commit that the engine did not load."""
    model = str(llm_args.model)
    checkpoint = hub_checkpoint(model, getattr(llm_args, "revision", None))
    is_same_repository = stated.get("model") in (None, model) and not os.path.exists(model)
    if is_same_repository and first_commit(str(stated.get("revision"))):
        return checkpoint._replace(commit=checkpoint.infer())
    return under_hub_name(checkpoint, stated.get("revision")) if is_portable(stated) else checkpoint


def _add_kv_format(builder: NamespaceBuilder, llm_args: Any, hf_config: Any) -> None:
    kv_format = _kv_format(llm_args.kv_cache_config, getattr(llm_args, "quant_config", None))
    dtype = hf.dtype_of(hf_config) if llm_args.dtype == "auto" else str(llm_args.dtype)
    kv_dtype = {"auto": dtype, "nvfp4": "uint8"}.get(kv_format, kv_format)
    builder.add_to_namespace(
        quantized_kv=kv_format != "auto" and [kv_format, dtype],
        nvfp4_fallback=kv_format == "nvfp4" and _gpu_capability() == _GPU_WITHOUT_NVFP4_KV,
    )
    try:
        builder.require(kv_dtype=canonical_dtype(kv_dtype))
    except ConfigError:
        builder.suggest(kv_dtype=kv_dtype)  # refused in the end, unless the operator names it


def _kv_format(kv_cache_config: Any, quantization: Any) -> str:
    stated = str(getattr(kv_cache_config, "dtype", "auto")).lower()
    algorithm = getattr(quantization, "kv_cache_quant_algo", None)
    if stated == "auto" and algorithm is not None:
        return str(getattr(algorithm, "value", algorithm)).lower()
    return stated


def _gpu_capability() -> tuple[int, ...] | None:
    """A connector runs in the engine's worker, which has loaded torch and chosen its GPU."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_available():
        return None
    return tuple(torch.cuda.get_device_capability())


def _has_rope_by_length(llm_args: Any, hf_config: Any) -> bool:
    overrides = getattr(llm_args, "model_kwargs", None) or {}
    return bool((hf.rope_types(hf_config) | hf.rope_types(overrides)) & hf.LENGTH_DEPENDENT_ROPES)


def _precision(departing: Mapping[str, Any], hf_config: Any) -> dict[str, Any]:
    """The kernels that compute with more or fewer bits. The others only round differently."""
    is_quantized = (
        "quant_config.quant_algo" in departing or hf.namespace_of(hf_config)["quantization_config"]
    )
    return {
        "low_precision_allreduce": departing.get("allreduce_strategy") == "LOWPRECISION",
        "moe_backend": is_quantized and departing.get("moe_config.backend"),
        "marlin_gemm": "marlin" in departing.get("nvfp4_gemm_config.allowed_backends", ()),
    }


def _lora_options(departing: Mapping[str, Any]) -> dict[str, Any]:
    modules = set(departing.get("lora_config.lora_target_modules", ()))
    folders = departing.get("lora_config.lora_dir", ())
    return {
        "lora_target_modules": not modules >= _ALL_LORA_MODULES and sorted(modules),
        "lora_dir": [content_digest(Path(folder)) for folder in folders],
    }
