"""Reads a Hugging Face model config, on which every engine builds its model."""

from collections.abc import Mapping
from typing import Any

from keyengine.adapters.common.spelling import AS_TABLES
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
    return {name: float(v) if type(v) is int else v for name, v in AS_TABLES.plain(rope).items()}


def rope_as_stated(text_config: Any) -> dict[str, Any]:
    """The RoPE table just as a text config holds it, which is how vLLM's namespace spells it."""
    tables = (getattr(text_config, name, None) for name in ("rope_parameters", "rope_scaling"))
    return dict(next(filter(None, tables), {}))


def namespace_of(hf_config: Any) -> dict[str, Any]:
    """The entries of [namespace] that the config decides."""
    quantization = as_mapping(hf_config).get("quantization_config")
    return {"rope": rope_of(hf_config), "quantization_config": quantization}
