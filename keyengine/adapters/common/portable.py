"""Splits a model's config into what all engines compute alike, and what is one engine's own.

The shared part is the checkpoint's config.json, with those changes that every engine reads in one
way. It comes from the file, since each engine and each release fills in defaults of its own.
"""

import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from keyengine.adapters.common import hf_config as hf
from keyengine.adapters.common.config_file import Comparison, Edits, compare, is_section
from keyengine.adapters.common.portable_table import (
    LEFT_OUT,
    ROPE_FIELDS,
    ROPE_TABLES,
    config_table,
    merged_rope,
)
from keyengine.adapters.common.spelling import AS_TABLES, AS_TEXT

# Every engine reads these from the language model's section, if the model has them at all.
_SHARED_NUMBERS = ("max_position_embeddings", "num_hidden_layers", "rms_norm_eps", "sliding_window")
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_SHARED_ROPE_OPTIONS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "high_freq_factor", "low_freq_factor", _ORIGINAL_LENGTH),
    "yarn": ("beta_fast", "beta_slow", "factor", _ORIGINAL_LENGTH),
}
# Some engines read each of these, and others pass over it.
_DISPUTED_ROPE_OPTIONS = (
    *("apply_yarn_scaling", "attention_factor", "attn_factor", "extrapolation_factor"),
)
# Some releases of vLLM read these only in the code of models with latent attention.
_LATENT_ROPE_OPTIONS = ("mscale", "mscale_all_dim")


class SharedModel(NamedTuple):
    table: dict[str, Any]
    own: dict[str, Any]  # entries that part this engine from the others
    has_own_rope: bool  # the engine decides something about it, which its adapter must name
    quant_method: object  # the checkpoint's own
    takes_media: bool

    def is_checkpoints(self, quantization: str | None) -> bool:
        """Whether an engine's name for its quantization says no more than the checkpoint does."""
        method = quantization and quantization.removeprefix("auto_").removesuffix("_marlin")
        return method == self.quant_method


def describe(
    hf_config: Any, source: Path | None, overrides: Mapping[str, Any] | None = None
) -> SharedModel:
    """`source` is the checkpoint's folder. Without its config.json, the config stands for it.

    A server writes notes of its own into a config. So it gives the `overrides` that its operator
    asked for, and no other difference from the file counts but those of the shared fields.
    """
    given = AS_TABLES.plain(hf.as_mapping(hf_config))
    comparison = compare(hf_config, source) or Comparison(_as_saved(hf_config), given, {})
    language = hf.language_path(given)
    edits = comparison.edits
    if overrides is not None:
        asked = dict(_overridden(AS_TABLES.plain(overrides), hf_config, comparison.original, ()))
        edits = _asked_edits(asked, comparison.edits, given)
    fields, shared = _with_shared_edits(comparison, given)
    # As text, since an entry that is zero or false would be left out.
    own: dict[str, Any] = {
        ".".join(("hf_config", *path)): AS_TEXT.text(value)
        for path, value in edits.items()
        if path[-1] not in LEFT_OUT and path not in {(*language, name) for name in shared}
    }
    has_own_rope = _is_rope_disputed(given)
    return SharedModel(
        table=config_table(fields),
        own=own | {"own_rope": has_own_rope},
        has_own_rope=has_own_rope,
        quant_method=_quant_method(fields),
        takes_media=hf.takes_media(given),
    )


def _as_saved(hf_config: Any) -> Mapping[str, Any]:
    is_object = hasattr(hf_config, "to_diff_dict")
    fields: Mapping[str, Any] = AS_TABLES.plain(
        hf_config.to_diff_dict() if is_object else hf.as_mapping(hf_config)
    )
    return fields


def _overridden(
    overrides: Mapping[str, Any], config: Any, original: Mapping[str, Any], path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in overrides.items():
        part = getattr(config, name, None)
        # A plain table may be replaced whole, which also drops the entries that are not named.
        is_merged = isinstance(value, Mapping) and hasattr(part, "to_dict")
        if is_merged and is_section(original.get(name), name):
            yield from _overridden(value, part, original[name], (*path, name))
        elif name not in original or value != original[name]:
            yield (*path, name), value


def _asked_edits(asked: Edits, found: Edits, given: Mapping[str, Any]) -> Edits:
    """What was asked for, but with the shared fields as the config really has them."""
    language = hf.language_path(given)
    shared = {(*language, name) for name in (*ROPE_FIELDS, *_SHARED_NUMBERS)}
    # A name that the config lacks may be an alias, whose edit shows under some other field.
    held = {(*language, name) for name in (*ROPE_TABLES, *hf.language_sections(given)[-1])}
    edits = {path: value for path, value in asked.items() if path not in shared & held}
    return edits | {path: value for path, value in found.items() if path in shared}


def _with_shared_edits(
    comparison: Comparison, given: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """The file's fields after those edits, and the fields of the language model that they cover."""
    fields = copy.deepcopy(dict(comparison.written))
    if given.get("model_type") != fields.get("model_type"):  # one part of a model, or another one
        return fields, []
    target: Any = hf.language_sections(fields)[-1]
    now = hf.language_sections(given)[-1]
    was = hf.language_sections(comparison.original)[-1]
    numbers = {
        name: now[name]
        for name in _SHARED_NUMBERS
        if now.get(name) != was.get(name)
        and all(_is_positive(each.get(name)) for each in (now, was))
    }
    target |= numbers
    rope = merged_rope(now)
    old_rope = merged_rope(was)
    if rope is None or old_rope is None:
        return fields, [*numbers]
    if rope != old_rope:
        if not _is_read_alike(rope, old_rope):
            return fields, [*numbers]
        target |= dict.fromkeys(ROPE_FIELDS) | {"rope_parameters": rope}
    return fields, [*numbers, *ROPE_FIELDS]


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value > 0


def _is_read_alike(rope: Mapping[str, Any], old_rope: Mapping[str, Any]) -> bool:
    """Where a table lacks its base, each engine falls back on a default of its own."""
    options = _SHARED_ROPE_OPTIONS.get(str(rope.get("rope_type")))
    if options is None or "rope_theta" not in rope or "rope_theta" not in old_rope:
        return False
    changed = {name for name in {*rope, *old_rope} if rope.get(name) != old_rope.get(name)}
    dropped = _SHARED_ROPE_OPTIONS.get(str(old_rope["rope_type"]), ())
    return changed <= {"rope_type", "rope_theta", *options, *dropped}


def _is_rope_disputed(given: Mapping[str, Any]) -> bool:
    if hf.rope_types(given) & hf.LENGTH_DEPENDENT_ROPES:
        return True
    language = hf.language_sections(given)[-1]
    if merged_rope(language) is None:
        return True
    rope = hf.rope_of(given)
    tables = (rope, *(value for value in rope.values() if isinstance(value, Mapping)))
    has_latent_attention = bool(language.get("kv_lora_rank"))
    return any(_is_table_disputed(table, has_latent_attention) for table in tables)


def _is_table_disputed(table: Mapping[str, Any], has_latent_attention: bool) -> bool:
    kind = str(table.get("rope_type"))
    # An engine may take its own limit for the length that is not given.
    if _ORIGINAL_LENGTH in _SHARED_ROPE_OPTIONS.get(kind, ()) and not table.get(_ORIGINAL_LENGTH):
        return True
    # vLLM has put a multiple of that length into the frequencies of M-RoPE.
    if kind == "yarn" and "mrope_section" in table:
        return True
    disputed = _DISPUTED_ROPE_OPTIONS + (() if has_latent_attention else _LATENT_ROPE_OPTIONS)
    return any(table.get(name) is not None for name in disputed)


def _quant_method(fields: Mapping[str, Any]) -> object:
    quantization = fields.get("quantization_config")
    return quantization.get("quant_method") if isinstance(quantization, Mapping) else None
