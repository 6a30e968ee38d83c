"""From TensorRT-LLM's arguments to a keyengine config."""

from typing import Any

from keyengine.adapters.common import hf_config as hf
from keyengine.adapters.common.carrier import CARRIER_SETTINGS
from keyengine.adapters.common.namespace import NamespaceBuilder
from keyengine.adapters.common.revision import hub_checkpoint
from keyengine.config import Config, ConfigSource

# Such a draft model's KV at one position is computed from the next token.
_LOOKING_AHEAD = ("eagle", "mtp")


def to_config(llm_args: Any, hf_config: Any, settings: "ConfigSource | None" = None) -> Config:
    """The config for a connector's `TorchLlmArgs` and the model's Hugging Face config."""
    quantization = getattr(llm_args, "quant_config", None)
    kv_format = _kv_format(llm_args.kv_cache_config, quantization)
    dtype = hf.dtype_of(hf_config) if llm_args.dtype == "auto" else str(llm_args.dtype)
    speculation = getattr(llm_args, "speculative_config", None)
    method = str(getattr(speculation, "decoding_type", "")).lower()
    draft = [getattr(speculation, n, None) for n in ("speculative_model", "speculative_model_dir")]
    builder = NamespaceBuilder(settings)
    builder.name_weights(hub_checkpoint(str(llm_args.model), getattr(llm_args, "revision", None)))
    builder.require(**CARRIER_SETTINGS)
    builder.suggest(
        kv_dtype={"auto": dtype, "nvfp4": "uint8"}.get(kv_format, kv_format),
        lookahead=int(method.startswith(_LOOKING_AHEAD)),
        world_size=llm_args.tensor_parallel_size * llm_args.pipeline_parallel_size,
    )
    builder.add_to_namespace(
        **hf.namespace_of(hf_config),
        quantization=getattr(quantization, "quant_algo", None),
        quantized_kv=kv_format != "auto" and [kv_format, dtype],
        draft=method and [method, *draft],
        model_kwargs=getattr(llm_args, "model_kwargs", None),
    )
    builder.add_to_layout(
        engine="tensorrt-llm",
        tokens_per_block=llm_args.kv_cache_config.tokens_per_block,
        tensor_parallel_size=llm_args.tensor_parallel_size,
    )
    return builder.build()


def _kv_format(kv_cache_config: Any, quantization: Any) -> str:
    stated = str(getattr(kv_cache_config, "dtype", "auto")).lower()
    algorithm = getattr(quantization, "kv_cache_quant_algo", None)
    if stated == "auto" and algorithm is not None:
        return str(getattr(algorithm, "value", algorithm)).lower()
    return stated
