"""From a `VllmConfig` to a keyengine config: whatever changes KV, and whatever is unsafe."""

import hashlib
import os
from pathlib import Path
from typing import Any

from keyengine.adapters.common.hf_config import rope_as_stated
from keyengine.adapters.common.namespace import NamespaceBuilder
from keyengine.adapters.common.revision import Checkpoint, fingerprint, first_commit
from keyengine.adapters.common.spelling import AS_TEXT, those_set
from keyengine.config import Config, ConfigSource
from keyengine.errors import ConfigError

_MEDIA_OPTIONS = (
    "media_io_kwargs",
    "mm_encoder_attn_dtype",
    "mm_processor_kwargs",
    "video_pruning_rate",
)


def to_config(vllm_config: Any, settings: "ConfigSource | None" = None, **fixed: Any) -> Config:
    """The config of an engine. `settings` adds to it, and may not contradict it.

    `fixed` holds what the cache behind the connector decides, such as `chunk_size`.
    """
    _refuse_counter_ids(vllm_config)
    builder = NamespaceBuilder(settings, AS_TEXT)
    builder.name_weights(_checkpoint(vllm_config.model_config))
    builder.require(
        kv_dtype=_storage_dtype(vllm_config),
        lookahead=_lookahead(vllm_config),
        world_size=vllm_config.parallel_config.world_size,
    )
    builder.add_to_namespace(**_namespace(vllm_config))
    builder.add_to_layout(**_layout(vllm_config))
    builder.require(**fixed)
    return builder.build()


def _refuse_counter_ids(vllm_config: Any) -> None:
    media = vllm_config.model_config.multimodal_config
    if media is None or getattr(media, "language_model_only", False):
        return
    if media.mm_processor_cache_gb == 0 and not vllm_config.cache_config.enable_prefix_caching:
        raise ConfigError(
            "with prefix caching off and mm_processor_cache_gb = 0, vLLM numbers media instead of "
            "hashing it, and the numbers repeat after a restart; enable prefix caching, or set "
            "--mm-processor-cache-gb above 0",
            reason="counter_id",
        )


def _checkpoint(model_config: Any) -> Checkpoint:
    source = getattr(model_config, "model_weights", None) or model_config.model
    if os.path.exists(source):
        return Checkpoint(source, infer=lambda: fingerprint(Path(source)))
    commit = first_commit(
        getattr(model_config.revision, "resolved", None),
        getattr(model_config.hf_config, "_commit_hash", None),
        model_config.revision,
    )
    return Checkpoint(source, commit)


def _storage_dtype(vllm_config: Any) -> str:
    from vllm.utils.torch_utils import get_kv_cache_torch_dtype

    cache_dtype = vllm_config.cache_config.cache_dtype
    return str(get_kv_cache_torch_dtype(cache_dtype, vllm_config.model_config.dtype))


def _lookahead(vllm_config: Any) -> int:
    speculation = vllm_config.speculative_config
    if speculation is None:
        return 0
    if hasattr(speculation, "speculator_config"):
        return int(speculation.speculator_config.num_hash_lookahead_tokens)
    return 1 if speculation.use_eagle() else 0


def _namespace(vllm_config: Any) -> dict[str, Any]:
    """Settings at their defaults are left out, so that a new vLLM field renames nothing."""
    model = vllm_config.model_config
    cache = vllm_config.cache_config
    is_quantized = cache.cache_dtype not in ("auto", "float16", "bfloat16")
    overrides = model.hf_overrides
    return those_set(
        dtype=None if str(model.dtype) == _storage_dtype(vllm_config) else str(model.dtype),
        kv_format=is_quantized and {"fp8": "fp8_e4m3"}.get(cache.cache_dtype, cache.cache_dtype),
        kv_format_skips=getattr(cache, "kv_cache_dtype_skip_layers", None),
        kv_scales_calculated=getattr(cache, "calculate_kv_scales", False),
        kv_sharing_fast_prefill=getattr(cache, "kv_sharing_fast_prefill", False),
        quantization=model.quantization,
        quantization_config=getattr(model, "quantization_config", None),
        rope=_rope(model),
        hf_overrides=_hf_settings(model) if callable(overrides) else overrides,
        hf_config_path=model.hf_config_path,
        code_revision=model.code_revision,
        model_class_overrides=getattr(model, "model_class_overrides", None),
        converted_to=model.convert_type != "none" and model.convert_type,
        no_sliding_window=model.disable_sliding_window,
        dummy_weights=vllm_config.load_config.load_format == "dummy",
        draft=_draft(vllm_config.speculative_config),
        media=_media_options(model.multimodal_config),
        lora=_lora_options(vllm_config.lora_config, model),
    )


def _rope(model: Any) -> dict[str, Any]:
    text = model.hf_text_config
    rope = rope_as_stated(text)
    if rope.get("rope_type") == "longrope":
        # vLLM picks the long or the short factors once, from the longest prompt that it allows.
        field = "original_max_position_embeddings"
        original = rope.get(field) or getattr(text, field, 0)
        rope["uses_long_factors"] = model.max_model_len > original
    return rope


def _hf_settings(model: Any) -> str:
    """What a function given as hf_overrides did can be told only from the whole result."""
    settings = model.hf_config.to_dict()
    for provenance in ("_name_or_path", "transformers_version"):
        settings.pop(provenance, None)
    return hashlib.sha256(AS_TEXT.text(settings).encode()).hexdigest()


def _draft(speculation: Any) -> dict[str, Any]:
    """A draft model's layers are stored with the target's. N-gram drafting has none."""
    draft = speculation and speculation.draft_model_config
    if not draft or speculation.method in ("ngram", "ngram_gpu", "suffix"):
        return {}
    checkpoint = _checkpoint(draft)
    return those_set(
        method=speculation.method,
        model=checkpoint.model,
        revision=checkpoint.revision(),
        quantization=draft.quantization,
    )


def _media_options(media: Any) -> dict[str, Any]:
    """vLLM's media ids cover a request's own options, but not the engine's."""
    options = those_set(**{name: getattr(media, name, None) for name in _MEDIA_OPTIONS})
    if "video_pruning_rate" in options:
        options |= those_set(video_pruning_method=getattr(media, "video_pruning_method", None))
    return options


def _lora_options(lora: Any, model: Any) -> dict[str, Any]:
    """Whatever makes the same LoRA's files give other KV."""
    if lora is None:
        return {}
    return those_set(
        dtype=lora.lora_dtype not in ("auto", model.dtype) and lora.lora_dtype,
        target_modules=sorted(getattr(lora, "target_modules", None) or ()),
        towers=getattr(lora, "enable_tower_connector_lora", False),
    )


def _layout(vllm_config: Any) -> dict[str, Any]:
    parallel = vllm_config.parallel_config
    cache = vllm_config.cache_config
    device = vllm_config.device_config.device_type
    split = {
        "pipeline": parallel.pipeline_parallel_size,
        "decode_context": getattr(parallel, "decode_context_parallel_size", 1),
        "prefill_context": getattr(parallel, "prefill_context_parallel_size", 1),
        "interleave": getattr(parallel, "cp_kv_cache_interleave_size", 1),
    }
    return those_set(
        device=device,
        kv_layout=getattr(cache, "kv_cache_layout", None),
        # A CPU block has no token axis, so its size decides the order of the bytes.
        block_size=device == "cpu" and cache.block_size,
        parallel={name: size for name, size in split.items() if size > 1},
        layer_partition=split["pipeline"] > 1 and os.environ.get("VLLM_PP_LAYER_PARTITION"),
    )
