"""Turns the configuration of an SGLang scheduler into a keyengine config."""

from typing import Any

from keyengine.adapters.common import hf_config as hf
from keyengine.adapters.common.namespace import NamespaceBuilder
from keyengine.adapters.common.revision import hub_checkpoint
from keyengine.config import Config, ConfigSource


def to_config(
    model_config: Any, cache_params: Any, settings: "ConfigSource | None" = None
) -> Config:
    """The config for a `ModelConfig` and the `CacheInitParams` of its radix cache.

    It reads the rest from the settings that SGLang has published in this process.
    """
    from sglang.srt import runtime_context

    model = runtime_context.get_model()
    spec = runtime_context.get_spec()
    rope_type = hf.rope_of(model_config.hf_config)["rope_type"]
    draft = [
        spec.speculative_algorithm,
        spec.speculative_draft_model_path,
        spec.speculative_draft_model_revision,
        spec.speculative_draft_model_quantization,
        spec.speculative_draft_kv_cache_dtype,
    ]
    builder = NamespaceBuilder(settings)
    builder.name_weights(hub_checkpoint(model_config.model_path, model_config.revision))
    # A key names one of SGLang's pages. Its storage backends add the rank themselves.
    builder.require(phase="native", target="native", separator=None, partial_chunks=False)
    builder.require(
        kv_dtype=str(cache_params.token_to_kv_pool_allocator.get_kvcache().dtype),
        chunk_size=cache_params.page_size,
        lookahead=int(cache_params.is_eagle),
    )
    builder.add_to_namespace(
        **hf.namespace_of(model_config.hf_config),
        quantization=model_config.quantization,
        quantized_kv=model.kv_cache_dtype != "auto"
        and [model.kv_cache_dtype, model.quantization_param_path, model_config.dtype],
        # LongRoPE takes its short or its long factors by the length that the server allows.
        context_length=rope_type != "default" and model_config.context_len,
        overrides=model_config.model_override_args,
        dummy_weights=model.load_format == "dummy",
        draft=spec.speculative_algorithm and draft,
        media=runtime_context.get_mm().mm_process_config,
        weight_version=runtime_context.get_serving().weight_version,
    )
    builder.add_to_layout(engine="sglang", host=runtime_context.get_memory().hicache_mem_layout)
    return builder.build()
