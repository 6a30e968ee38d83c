"""From a `VllmConfig` to a keyengine config: whatever changes KV, and whatever is unsafe."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keyengine.adapters.common.census import Census, Kind
from keyengine.adapters.common.namespace import NamespaceBuilder
from keyengine.adapters.common.revision import content_digest
from keyengine.adapters.common.spelling import AS_TEXT, those_set
from keyengine.adapters.vllm import checkpoints
from keyengine.adapters.vllm.model_inputs import model_input_entries
from keyengine.adapters.vllm.portable import make_portable
from keyengine.adapters.vllm.reuse import refuse_unless_reusable
from keyengine.adapters.vllm.rope import rope_entries
from keyengine.adapters.vllm.settings import Departures
from keyengine.adapters.vllm.storage import Storage
from keyengine.config import Config, ConfigSource, read_settings
from keyengine.errors import ConfigError

_MEDIA_OPTIONS = (
    "media_io_kwargs",
    "mm_encoder_attn_dtype",
    "mm_processor_kwargs",
    "video_pruning_rate",
)
_TABLES = ("namespace", "layout")


def to_config(
    vllm_config: Any,
    settings: "ConfigSource | None" = None,
    *,
    kv_cache_config: Any = None,
    stored_layout: Mapping[str, Any] | None = None,
    **fixed: Any,
) -> Config:
    """The config of an engine. `settings` adds to it, and may not contradict it.

    `kv_cache_config` is what vLLM gives a connector, and shows what the workers resolved. `fixed`
    holds what the cache behind the connector decides, such as `chunk_size`. A connector that
    rewrites the bytes gives their `stored_layout`, which takes the place of the engine's.
    """
    refuse_unless_reusable(vllm_config, kv_cache_config)
    _refuse_counter_ids(vllm_config)
    given = {} if settings is None else read_settings(settings)
    stated = {name: value for name, value in given.items() if value is not None}
    departures = Departures(vllm_config)
    storage = Storage(vllm_config, kv_cache_config, departures)
    target = checkpoints.target_checkpoint(vllm_config, stated)

    builder = NamespaceBuilder(stated, AS_TEXT)
    builder.name_weights(target)
    builder.require(
        kv_dtype=storage.dtype,
        lookahead=_lookahead(vllm_config),
        world_size=vllm_config.parallel_config.world_size,
    )
    builder.add_to_namespace(
        **_model(vllm_config),
        **storage.namespace(),
        **_kernels(vllm_config.model_config, storage, departures),
        **_media(vllm_config.model_config, departures),
        lora=_lora_options(vllm_config.lora_config, vllm_config.model_config),
        draft=checkpoints.draft_entry(vllm_config, target, stated),
    )
    builder.add_to_layout(**storage.layout())
    if checkpoints.has_draft_kv(vllm_config.speculative_config):
        builder.add_to_namespace(draft_options=departures.behind("namespace.draft_options"))
        builder.add_to_layout(draft_ranks=_draft_ranks(vllm_config))
    builder.review(Census.of("vllm"), Kind.SETTING, departures.settings)
    builder.review(Census.of("vllm"), Kind.ENVIRONMENT, departures.variables)
    if builder.is_portable:
        make_portable(builder, vllm_config, target)
    if stored_layout is not None:
        builder.require(layout=dict(stored_layout))
    return _build(builder, fixed)


def _build(builder: NamespaceBuilder, fixed: Mapping[str, Any]) -> Config:
    """The cache's own entries of a table go beside the engine's."""
    builder.require(**{name: value for name, value in fixed.items() if name not in _TABLES})
    config = builder.build()
    for table in fixed.keys() & _TABLES:
        builder.require(**{table: {**getattr(config, table), **fixed[table]}})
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


def _lookahead(vllm_config: Any) -> int:
    speculation = vllm_config.speculative_config
    if speculation is None:
        return 0
    speculator = getattr(speculation, "speculator_config", None)
    if hasattr(speculator, "num_hash_lookahead_tokens"):
        return int(speculation.speculator_config.num_hash_lookahead_tokens)
    # From 0.32 on, each module of an MTP draft reads one token further.
    if hasattr(vllm_config, "num_prefill_lookahead_tokens"):
        return int(vllm_config.num_prefill_lookahead_tokens)
    return 1 if speculation.use_eagle() else 0


def _model(vllm_config: Any) -> dict[str, Any]:
    """Settings at their defaults are left out, so that a new vLLM field renames nothing."""
    model = vllm_config.model_config
    overrides = model.hf_overrides
    implementation = getattr(model, "model_impl", "auto")
    return those_set(
        kv_sharing_fast_prefill=getattr(vllm_config.cache_config, "kv_sharing_fast_prefill", False),
        quantization=model.quantization,
        quantization_config=getattr(model, "quantization_config", None),
        **rope_entries(model),
        **model_input_entries(model),
        # What a function did can be told only from the whole result.
        hf_overrides=checkpoints.settings_digest(model) if callable(overrides) else overrides,
        hf_config_path=model.hf_config_path and checkpoints.settings_digest(model),
        code_revision=checkpoints.code_commit(model),
        model_class_overrides=getattr(model, "model_class_overrides", None),
        model_impl=implementation not in ("auto", "vllm") and implementation,
        converted_to=model.convert_type != "none" and model.convert_type,
        no_sliding_window=model.disable_sliding_window,
        dummy_weights=vllm_config.load_config.load_format == "dummy",
        weight_files=checkpoints.weight_files(vllm_config.load_config),
    )


def _kernels(model: Any, storage: Storage, departures: Departures) -> dict[str, Any]:
    """A choice of kernel counts only where it can change a precision, or is foreign code."""
    prefill = departures.settings.get("attention_config.mla_prefill_backend")
    workers = departures.behind("namespace.worker")
    return those_set(
        quantized_kernels=model.quantization and departures.behind("namespace.quantized_kernels"),
        quantized_attention=storage.is_quantized
        and departures.behind("namespace.quantized_attention"),
        fp8_prefill=prefill is not None and "FP8" in prefill.name,
        worker={name: cls for name, cls in workers.items() if not str(cls).startswith("vllm")},
    )


def _media(model: Any, departures: Departures) -> dict[str, Any]:
    """vLLM's media ids cover a request's own options, but not the engine's."""
    media = model.multimodal_config
    if media is None:
        return {}
    options = those_set(**{name: getattr(media, name, None) for name in _MEDIA_OPTIONS})
    if "video_pruning_rate" in options:
        options |= those_set(video_pruning_method=getattr(media, "video_pruning_method", None))
    if scales := getattr(media, "mm_encoder_fp8_scale_path", None):
        options["mm_encoder_fp8_scales"] = content_digest(Path(scales))
    return {"media": options, "media_decoding": departures.behind("namespace.media_decoding")}


def _lora_options(lora: Any, model: Any) -> dict[str, Any]:
    """Whatever makes the same LoRA's files give other KV."""
    if lora is None:
        return {}
    targets = sorted(getattr(lora, "target_modules", None) or ())
    return those_set(
        dtype=lora.lora_dtype not in ("auto", model.dtype) and lora.lora_dtype,
        target_modules=targets,
        towers=getattr(lora, "enable_tower_connector_lora", False),
        embeddings=not targets and getattr(lora, "enable_embedding_modules", False),
        mixed_moe_format=getattr(lora, "enable_mixed_moe_lora_format", False),
        shared_moe_factors=getattr(lora, "enable_moe_shared_loras", False),
    )


def _draft_ranks(vllm_config: Any) -> dict[str, int]:
    """Those that are not the target's."""
    ranks = {}
    for split in ("tensor_parallel_size", "decode_context_parallel_size"):
        size = getattr(vllm_config.speculative_config, f"draft_{split}", None)
        if size is not None and size != getattr(vllm_config.parallel_config, split):
            ranks[split] = size
    return ranks
