"""Settings from a Hugging Face model config, which SGLang and TensorRT-LLM read too."""

import importlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from keyengine.config import Config, ConfigSource, read_settings
from keyengine.errors import ConfigError, quote

_PLACEHOLDER_FIELDS = [
    f"{modality}_token_{suffix}"
    for modality in ("image", "video", "audio")
    for suffix in ("id", "index")
]
_ROPE_FIELDS = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor")


def as_mapping(hf_config: Any) -> Mapping[str, Any]:
    """A `PreTrainedConfig`, or the content of a config.json."""
    fields = hf_config.to_dict() if hasattr(hf_config, "to_dict") else hf_config
    if not isinstance(fields, Mapping):
        raise ConfigError(
            f"the model config is {quote(hf_config)}; pass a transformers config, or the content "
            "of config.json"
        )
    return fields


def plain(value: Any) -> Any:
    """`value` in the types that a namespace holds. Enums and dtypes become their text."""

    def spell(item: Any) -> Any:
        if isinstance(item, set | frozenset):
            return sorted(item, key=str)
        return item.to_dict() if hasattr(item, "to_dict") else str(item)

    return json.loads(json.dumps(value, default=spell))


def placeholder_ids(hf_config: Any) -> list[int]:
    fields = as_mapping(hf_config)
    return sorted({fields[name] for name in _PLACEHOLDER_FIELDS if type(fields.get(name)) is int})


def dtype_of(hf_config: Any) -> str:
    fields = as_mapping(hf_config)
    for section in (fields, fields.get("text_config") or {}):
        if dtype := section.get("dtype") or section.get("torch_dtype"):
            return str(dtype)
    return "auto"  # which the config refuses, unless the caller names the dtype


def rope_of(hf_config: Any) -> dict[str, Any]:
    """The RoPE settings, spelled alike whichever generation of config holds them."""
    fields = as_mapping(hf_config)
    text = fields.get("text_config") or fields
    rope: dict[str, Any] = {}
    for name in reversed(_ROPE_FIELDS):
        if (value := text.get(name)) is not None:
            rope |= value if isinstance(value, Mapping) else {name: value}
    old_spelling = rope.pop("type", "default")
    if rope.setdefault("rope_type", old_spelling) != "default":
        rope["max_position_embeddings"] = text.get("max_position_embeddings")
    return {name: float(v) if type(v) is int else v for name, v in plain(rope).items()}


def namespace_of(hf_config: Any, **more: Any) -> dict[str, Any]:
    """What the config says of the KV's values, and those entries of `more` that are set."""
    quantization = as_mapping(hf_config).get("quantization_config")
    entries = {"rope": rope_of(hf_config), "quantization_config": quantization} | more
    return {name: plain(value) for name, value in entries.items() if value}


def resolved_revision(model: str, revision: str | None) -> str | None:
    """The commit that the local hub cache has for `revision`, since a branch moves."""
    try:
        hub = importlib.import_module("huggingface_hub")
        found = hub.try_to_load_from_cache(model, "config.json", revision=revision)
    except (ImportError, ValueError):  # no hub client, or the model is a folder
        return revision
    return Path(found).parent.name if isinstance(found, str) else revision


def merge_config(
    derived: Mapping[str, Any],
    settings: "ConfigSource | None",
    *,
    fixed: Collection[str] = (),
) -> Config:
    """The caller's `settings` on top of `derived`. They may not change the `fixed`."""
    stated = {} if settings is None else read_settings(settings)
    stated = {name: value for name, value in stated.items() if value is not None}
    merged = Config.load(derived, **stated)
    for table in ("namespace", "layout"):
        for name, value in derived.get(table, {}).items():
            if getattr(merged, table)[name] != value:
                raise ConfigError(f"{table}.{name} comes from the engine; leave the setting out")
    if merged.revision is None:
        raise ConfigError(
            f"nothing tells which weights {merged.model!r} holds, so new ones would be served the "
            "KV of the old; set 'revision' in the keyengine config, and change it with the weights"
        )
    needed = Config.load(merged, **{name: derived[name] for name in fixed})
    for name in fixed:
        if getattr(merged, name) != getattr(needed, name):
            raise ConfigError(
                f"the setting {name} is {getattr(merged, name)!r}, and this engine needs "
                f"{getattr(needed, name)!r}; leave the setting out"
            )
    return merged
