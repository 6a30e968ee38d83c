"""Spells a config.json as the portable namespace holds it. docs/portable.md defines this.

Stored names depend on every rule and every list here, so none of them ever changes.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

from keyengine.adapters.common.config_file import is_section
from keyengine.errors import ConfigError, RequestError
from keyengine.request import values

FORMAT = 1

# The dtype is in `kv_dtype`. The others change no KV.
LEFT_OUT = frozenset(
    {
        *("_attn_implementation_autoset", "_commit_hash", "_name_or_path"),
        *("chunk_size_feed_forward", "dtype", "id2label", "initializer_range", "label2id"),
        *("output_attentions", "output_hidden_states", "problem_type", "return_dict"),
        *("tie_last_hidden_states", "torch_dtype", "transformers_version", "use_cache"),
    }
)
ROPE_TABLES = ("rope_parameters", "rope_scaling")
ROPE_FIELDS = (*ROPE_TABLES, "rope_theta", "partial_rotary_factor")
# What transformers adds when it saves an older file again.
_USUAL = {
    "attention_bias": False,
    "is_encoder_decoder": False,
    "mlp_bias": False,
    "pad_token_id": None,
}


def config_table(section: Mapping[str, Any]) -> dict[str, Any]:
    table = {
        name: config_table(value) if is_section(value, name) else _spelled(name, value)
        for name, value in section.items()
        if name not in LEFT_OUT and not _is_usual(name, section)
    }
    rope = merged_rope(section)
    if rope is not None:
        table = {name: value for name, value in table.items() if name not in ROPE_FIELDS}
    if rope:
        table["rope_parameters"] = {name: _spelled(name, value) for name, value in rope.items()}
    return table


def merged_rope(section: Mapping[str, Any]) -> dict[str, Any] | None:
    """A section's RoPE as one table. None if its spellings disagree, since readers then do too."""
    stated = {name: section[name] for name in ROPE_FIELDS if section.get(name) is not None}
    tables = [stated.pop(name) for name in ROPE_TABLES if name in stated] or [{}]
    if tables[0] != tables[-1] or not isinstance(tables[0], Mapping):
        return None
    rope = {name: value for name, value in tables[0].items() if value is not None}
    if "type" in rope:  # the older name, which readers take only for want of the newer
        rope.setdefault("rope_type", rope.pop("type"))
    if any(rope.setdefault(name, value) != value for name, value in stated.items()):
        return None
    return rope and {"rope_type": "default"} | rope


def _is_usual(name: str, section: Mapping[str, Any]) -> bool:
    if name != "head_dim":
        return name in _USUAL and section[name] is _USUAL[name]
    size = section[name]
    heads = section.get("num_attention_heads")
    return type(size) is int and type(heads) is int and size * heads == section.get("hidden_size")


def _spelled(name: str, value: Any) -> Any:
    """In a form that TOML holds, and that is short whatever the file lists."""
    if value is None:
        return "null"
    plain = _with_whole_numbers(value)
    try:
        encoded = values.encode(plain, f"the field {name!a} of the model's config")
    except RequestError as error:
        raise ConfigError(f"{error}; such a model has no portable namespace") from None
    if isinstance(plain, dict | list):
        return f"sha256:{hashlib.sha256(encoded).hexdigest()[:32]}"
    return plain


def _with_whole_numbers(value: Any) -> Any:
    """Files say 10000 and 10000.0 for one number."""
    if isinstance(value, Mapping):
        return {name: _with_whole_numbers(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_whole_numbers(item) for item in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
    return int(value) if is_whole else value
