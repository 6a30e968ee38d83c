"""Reads a Hugging Face model config, on which every engine builds its model.

A config is a tree of sections. A multimodal one may keep any setting in any of them.
"""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from keyengine.adapters.common.spelling import AS_TABLES, those_set
from keyengine.errors import ConfigError, quote

_Section: TypeAlias = Mapping[str, Any]

_PLACEHOLDER_FIELD = re.compile(
    r"(image|video|audio)_token_(id|index)"
    r"|(image|img|im|video|audio|sound|speech|media)"
    r"_(placeholder|context|patch|latent|prompt)_(token_)?(id|index)"
)
_ROPE_FIELDS = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor")
_QUANTIZATION_FIELDS = ("quantization_config", "compression_config")
# Tables of one setting, in which a familiar name means something else.
_NO_SECTIONS = (*_ROPE_FIELDS, *_QUANTIZATION_FIELDS, "label2id", "vocabulary_map")
# The way down to the language model, in the order in which the names are tried.
_LANGUAGE_SECTIONS = (
    *("text_config", "thinker_config", "vlm_config", "llm_config", "language_config"),
    *("language_model_config", "decoder", "generator"),
)
_TOWER_SECTION = re.compile(
    r"(^|_)(vision|visual|vit|image|img|video|audio|sound|speech|acoustic|codec|vq|protein)(_|$)"
)
# The frequencies of these follow the length of the sequence.
LENGTH_DEPENDENT_ROPES = frozenset({"dynamic", "longrope", "su"})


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
    found = []
    for section in _sections(as_mapping(hf_config)).values():
        found += [section[name] for name in section if _PLACEHOLDER_FIELD.fullmatch(str(name))]
        # The config.json of Chameleon and of Emu3 has the id only here.
        found.append(_table(section, "vocabulary_map").get("<image>"))
    # A negative id is no token, and a request that holds one is refused anyway.
    return sorted({token for token in found if type(token) is int and token >= 0})


def takes_media(hf_config: Any) -> bool:
    fields = as_mapping(hf_config)
    has_tower = any(map(_is_tower, _sections(fields)))
    return bool(has_tower or fields.get("is_encoder_decoder") or placeholder_ids(fields))


def check_guard(hf_config: Any, stated: Mapping[str, Any]) -> None:
    """Refuse a model whose media the guard would not see, unless the operator states their ids."""
    fields = as_mapping(hf_config)
    is_guarded = placeholder_ids(fields) or stated.get("placeholder_token_ids") is not None
    if takes_media(fields) and not is_guarded:
        raise ConfigError(
            f"this {quote(fields.get('model_type'))} model takes more than text, and its config "
            "names no placeholder, so a request that leaves its media out would go unnoticed; set "
            "placeholder_token_ids in the keyengine config, or set it to [] to go without the guard"
        )


def language_sections(hf_config: Any) -> list[_Section]:
    """The top of the config, and then each section on the way down to the language model."""
    sections = [as_mapping(hf_config)]
    for name in language_path(sections[0]):
        sections.append(_table(sections[-1], name))
    return sections


def language_path(hf_config: Any) -> tuple[str, ...]:
    """The name of each section on the way down to the language model."""
    section = as_mapping(hf_config)
    names: tuple[str, ...] = _LANGUAGE_SECTIONS
    # Other models use this name for a head, or for a table of sizes.
    if section.get("is_encoder_decoder") and "model_type" in _table(section, "decoder_config"):
        names = (*names, "decoder_config")
    for name in names:
        if inner := _table(section, name):
            return (name, *language_path(inner))
    return ()


def dtype_of(hf_config: Any) -> str:
    for section in language_sections(hf_config):
        if dtype := section.get("dtype") or section.get("torch_dtype"):
            return str(dtype)
    return "auto"  # which the config refuses, unless the caller names the dtype


def rope_of(hf_config: Any) -> dict[str, Any]:
    """The language model's RoPE, spelled alike whichever generation of config holds it."""
    return _rope_in(language_sections(hf_config)[-1])


def rope_types(hf_config: Any) -> set[str]:
    """The types of RoPE in all sections and for all kinds of layer."""
    sections = _sections(as_mapping(hf_config)).values()
    return {kind for section in sections for kind in _types_in(_rope_in(section))}


def rope_as_stated(text_config: Any) -> dict[str, Any]:
    """The RoPE table just as a text config holds it, which is how vLLM's namespace spells it."""
    tables = (getattr(text_config, name, None) for name in ("rope_parameters", "rope_scaling"))
    return dict(next(filter(None, tables), {}))


def namespace_of(hf_config: Any) -> dict[str, Any]:
    """The entries of [namespace] that the config decides."""
    fields = as_mapping(hf_config)
    entries = {"rope": rope_of(fields), "quantization_config": fields.get("quantization_config")}
    return entries | those_set(
        other_rope=_other_ropes(fields), other_quantization=_other_quantizations(fields)
    )


def _other_ropes(fields: _Section) -> dict[str, Any]:
    """A tower's RoPE is left to the revision, as are the rest of its settings."""
    known = rope_of(fields)
    ropes = {
        ".".join((*path, "rope")): _rope_in(section)
        for path, section in _sections(fields).items()
        if not _is_tower(path) and any(section.get(name) for name in _ROPE_FIELDS)
    }
    # Some configs repeat the language model's settings at the top, in whole or in part.
    return {name: rope for name, rope in ropes.items() if known | rope != known}


def _other_quantizations(fields: _Section) -> dict[str, Any]:
    return {
        ".".join((*path, name)): section[name]
        for path, section in _sections(fields).items()
        for name in _QUANTIZATION_FIELDS
        if section.get(name) and section[name] != fields.get("quantization_config")
    }


def _rope_in(section: _Section) -> dict[str, Any]:
    rope: dict[str, Any] = {}
    for name in reversed(_ROPE_FIELDS):
        if (value := section.get(name)) is not None:
            rope |= value if isinstance(value, Mapping) else {name: value}
    old_spelling = rope.pop("type", "default")
    is_scaled = rope.setdefault("rope_type", old_spelling) != "default"
    if is_scaled or _types_in(rope) & LENGTH_DEPENDENT_ROPES:
        rope["max_position_embeddings"] = section.get("max_position_embeddings")
    return {name: float(v) if type(v) is int else v for name, v in AS_TABLES.plain(rope).items()}


def _types_in(rope: _Section) -> set[str]:
    """A model with several kinds of layer has a table for each."""
    tables = [rope, *(value for value in rope.values() if isinstance(value, Mapping))]
    return {str(table.get("rope_type") or table.get("type") or "default") for table in tables}


def _sections(section: _Section, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], _Section]:
    """This section and all below it, by their paths."""
    found = {path: section}
    for name in section:
        if name not in _NO_SECTIONS and (inner := _table(section, name)):
            found |= _sections(inner, (*path, str(name)))
    return found


def _table(section: _Section, name: str) -> _Section:
    """A model's own code may leave a config object in what `to_dict` gives."""
    value = section.get(name)
    if value is not None and hasattr(value, "to_dict"):
        value = value.to_dict()
    return value if isinstance(value, Mapping) else {}


def _is_tower(path: tuple[str, ...]) -> bool:
    return any(map(_TOWER_SECTION.search, path))
