"""From a `VllmConfig` to a keyengine config: whatever changes KV, and whatever is unsafe."""

import dataclasses
import enum
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keyengine.config import Config, ConfigSource, read_settings
from keyengine.errors import ConfigError

_COMMIT = re.compile(r"[0-9a-f]{40}")
_MEDIA_OPTIONS = (
    "media_io_kwargs",
    "mm_encoder_attn_dtype",
    "mm_processor_kwargs",
    "video_pruning_rate",
)
_MODEL_FILES = (".bin", ".gguf", ".json", ".pt", ".pth", ".py", ".safetensors", ".tensors")
_SAMPLES, _SAMPLE_BYTES = 16, 4096


def to_config(vllm_config: Any, settings: "ConfigSource | None" = None, **fixed: Any) -> Config:
    """The config of an engine. `settings` adds to it, and may not contradict it.

    `fixed` holds what the cache behind the connector decides, such as `chunk_size`.
    """
    _refuse_counter_ids(vllm_config)
    given = {} if settings is None else read_settings(settings)
    model, revision = _name_weights(vllm_config.model_config, given)
    derived = {
        "model": model,
        "revision": revision,
        "kv_dtype": _storage_dtype(vllm_config),
        "lookahead": _lookahead(vllm_config),
        "world_size": vllm_config.parallel_config.world_size,
        "namespace": _namespace(vllm_config),
        "layout": _layout(vllm_config),
    } | fixed
    ours, theirs = Config.load(derived), Config.load(derived, **given)
    for name in derived.keys() & given.keys():
        _refuse_contradiction(name, getattr(ours, name), getattr(theirs, name))
    return theirs


def _refuse_contradiction(name: str, derived: Any, given: Any) -> None:
    if isinstance(derived, dict):
        for entry, value in derived.items():
            _refuse_contradiction(f"{name}.{entry}", value, given.get(entry))
    elif derived != given:
        raise ConfigError(
            f"the keyengine config sets {name} to {given!r}, but this engine has {derived!r}; "
            "remove the setting"
        )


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


def _name_weights(model_config: Any, given: Mapping[str, Any]) -> tuple[str, str]:
    """The model and its revision. Only where vLLM knows no commit may the operator name them."""
    source = getattr(model_config, "model_weights", None) or model_config.model
    is_local = os.path.exists(source)
    if not is_local:
        for commit in (
            getattr(model_config.revision, "resolved", None),
            getattr(model_config.hf_config, "_commit_hash", None),
            model_config.revision,
        ):
            if commit and _COMMIT.fullmatch(commit):
                return source, str(commit)
    revision = given.get("revision") or (_fingerprint(Path(source)) if is_local else None)
    if revision is None:
        raise ConfigError(
            f"vLLM does not know which version of {source!r} it loads; set revision in the "
            "keyengine config, and change it whenever the weights change"
        )
    return given.get("model", source), revision


def _fingerprint(source: Path) -> str:
    """Changes when a local checkpoint is rewritten, with no need to read all of it."""
    digest = hashlib.sha256()
    try:
        files = sorted(source.iterdir()) if source.is_dir() else [source]
        for path in files:
            if path.is_file() and (path == source or path.suffix in _MODEL_FILES):
                status = path.stat()
                digest.update(json.dumps([path.name, status.st_size, status.st_mtime_ns]).encode())
                # Images and package stores give every file the same time.
                with path.open("rb") as stream:
                    for sample in range(_SAMPLES):
                        stream.seek(status.st_size * sample // _SAMPLES)
                        digest.update(stream.read(_SAMPLE_BYTES))
    except OSError as error:
        raise ConfigError(
            f"cannot read the checkpoint {str(source)!r}: {error}; set revision in the keyengine "
            "config"
        ) from None
    return f"files:{digest.hexdigest()[:32]}"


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
    model, cache = vllm_config.model_config, vllm_config.cache_config
    is_quantized = cache.cache_dtype not in ("auto", "float16", "bfloat16")
    overrides = model.hf_overrides
    return _present(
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
    rope = dict(getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {})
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
    return hashlib.sha256(_as_text(settings).encode()).hexdigest()


def _draft(speculation: Any) -> dict[str, Any]:
    """A draft model's layers are stored with the target's. N-gram drafting has none."""
    draft = speculation and speculation.draft_model_config
    if not draft or speculation.method in ("ngram", "ngram_gpu", "suffix"):
        return {}
    model, revision = _name_weights(draft, {})
    return _given(
        method=speculation.method, model=model, revision=revision, quantization=draft.quantization
    )


def _media_options(media: Any) -> dict[str, Any]:
    """vLLM's media ids cover a request's own options, but not the engine's."""
    options = _given(**{name: getattr(media, name, None) for name in _MEDIA_OPTIONS})
    if "video_pruning_rate" in options:
        options |= _given(video_pruning_method=getattr(media, "video_pruning_method", None))
    return options


def _lora_options(lora: Any, model: Any) -> dict[str, Any]:
    """Whatever makes the same adapter's files give other KV."""
    if lora is None:
        return {}
    return _given(
        dtype=lora.lora_dtype not in ("auto", model.dtype) and lora.lora_dtype,
        target_modules=sorted(getattr(lora, "target_modules", None) or ()),
        towers=getattr(lora, "enable_tower_connector_lora", False),
    )


def _layout(vllm_config: Any) -> dict[str, Any]:
    parallel, cache = vllm_config.parallel_config, vllm_config.cache_config
    device = vllm_config.device_config.device_type
    split = {
        "pipeline": parallel.pipeline_parallel_size,
        "decode_context": getattr(parallel, "decode_context_parallel_size", 1),
        "prefill_context": getattr(parallel, "prefill_context_parallel_size", 1),
        "interleave": getattr(parallel, "cp_kv_cache_interleave_size", 1),
    }
    return _present(
        device=device,
        kv_layout=getattr(cache, "kv_cache_layout", None),
        # A CPU block has no token axis, so its size decides the order of the bytes.
        block_size=device == "cpu" and cache.block_size,
        parallel={name: size for name, size in split.items() if size > 1},
        layer_partition=split["pipeline"] > 1 and os.environ.get("VLLM_PP_LAYER_PARTITION"),
    )


def _given(**entries: Any) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if value}


def _present(**entries: Any) -> dict[str, Any]:
    """Text for all but plain values, so that the config can be written as TOML."""
    return {
        name: value if type(value) in (bool, int, float, str) else _as_text(value)
        for name, value in _given(**entries).items()
    }


def _as_text(value: Any) -> str:
    return json.dumps(_plain(value), sort_keys=True, separators=(",", ":"))


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_as_text, value))
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return {field.name: _plain(getattr(value, field.name)) for field in fields}
    if type(value).__module__ == "torch":
        return str(value)
    raise ConfigError(
        f"a vLLM setting that changes KV holds a {type(value).__name__}, which cannot be named in "
        "a key; give that setting as plain JSON values"
    )
