"""From a model's Hugging Face config to a keyengine config."""

import logging
from collections.abc import Mapping
from typing import Any

from keyengine._util.dtypes import canonical_dtype
from keyengine.adapters.common import hf_config as hf
from keyengine.adapters.common.carrier import CARRIER_SETTINGS
from keyengine.adapters.common.causality import check_causal
from keyengine.adapters.common.census import Census, Group, Kind, Role
from keyengine.adapters.common.config_file import Edits, compare, origin_of
from keyengine.adapters.common.namespace import NamespaceBuilder
from keyengine.adapters.common.portable import describe
from keyengine.adapters.common.revision import under_hub_name
from keyengine.adapters.common.spelling import AS_TEXT
from keyengine.adapters.sdk.checkpoint import checkpoint_of, edits
from keyengine.config import Config, ConfigSource, read_settings

_DTYPE_FIELDS = ("dtype", "torch_dtype")
_UNQUANTIZED = ("bfloat16", "float16", "float32", "float64")

_logger = logging.getLogger("keyengine")


def to_config(hf_config: Any, settings: "ConfigSource | None" = None) -> Config:
    """The config for a model's Hugging Face config, with the placeholder guard switched on."""
    stated = {} if settings is None else read_settings(settings)
    check_causal(hf_config)
    hf.check_guard(hf_config, stated)
    builder = NamespaceBuilder(stated)
    if name := hf.as_mapping(hf_config).get("_name_or_path"):
        checkpoint = checkpoint_of(hf_config, name)
        if builder.is_portable:
            checkpoint = under_hub_name(checkpoint, stated.get("revision"))
        builder.name_weights(checkpoint)
    builder.require(**CARRIER_SETTINGS)
    builder.suggest(
        kv_dtype=hf.dtype_of(hf_config), placeholder_token_ids=hf.placeholder_ids(hf_config)
    )
    if builder.is_portable:
        _make_portable(builder, hf_config)
    else:
        _add_model(builder, hf_config)
    config = builder.build()
    _warn_of_rope_by_length(hf_config, config)
    return config


def _make_portable(builder: NamespaceBuilder, hf_config: Any) -> None:
    named = builder.build()
    # A mapping that names no origin is itself the content of a config.json.
    is_file = isinstance(hf_config, Mapping) and not hf_config.get("_name_or_path")
    source = None if is_file else origin_of(hf_config, named.model, named.revision)
    if named.kv_dtype not in _UNQUANTIZED:
        builder.add_to_namespace(quantized_kv=[named.kv_dtype, hf.dtype_of(hf_config)])
    elif (comparison := compare(hf_config, source)) and _is_dtype_edited(comparison.edits):
        builder.add_to_namespace(dtype=_unless_the_kvs(hf.dtype_of(hf_config), named))
    # A program that passes on another engine's media ids says whose they are.
    owner = named.producer.get("mm_hash", {}).get("engine")
    builder.make_portable("sdk", describe(hf_config, source), media_owner=owner)


def _add_model(builder: NamespaceBuilder, hf_config: Any) -> None:
    builder.add_to_namespace(**hf.namespace_of(hf_config))
    untouched = builder.build()
    changed = edits(hf_config, untouched.model, untouched.revision)
    for path, value in _not_yet_keyed(changed, untouched).items():
        _add_edit(builder, path, value)
    if _is_dtype_edited(changed):
        builder.add_to_namespace(dtype=_unless_the_kvs(hf.dtype_of(hf_config), untouched))


def _is_dtype_edited(changed: Edits) -> bool:
    return any(path[-1] in _DTYPE_FIELDS for path in changed)


def _warn_of_rope_by_length(hf_config: Any, config: Config) -> None:
    """Only the caller knows which length the engine goes by."""
    kinds = hf.rope_types(hf_config) & hf.LENGTH_DEPENDENT_ROPES
    if kinds and "context_length" not in config.namespace:
        _logger.warning(
            "the frequencies of this model's %s RoPE follow a length that its config does not "
            "hold. If the engine fixes them by the longest sequence that it allows, set "
            "context_length under [namespace] to that. If it goes by each prompt's length, as "
            "transformers does, cache no sequence beyond the model's original length",
            min(kinds),
        )


def _not_yet_keyed(changed: Edits, config: Config) -> Edits:
    """RoPE, quantization and the dtype have entries of their own, which show any edit."""

    def is_keyed(path: tuple[str, ...], value: Any) -> bool:
        *sections, field = path
        if field == "_name_or_path" or field in _DTYPE_FIELDS:
            return True
        group = _group_of(field)
        is_in_rope = value is not None and config.namespace["rope"].get(field) == value
        return sections in ([], ["text_config"]) and (is_in_rope or bool(group and group.entries))

    return {path: value for path, value in changed.items() if not is_keyed(path, value)}


def _add_edit(builder: NamespaceBuilder, path: tuple[str, ...], value: Any) -> None:
    """The census lists a field once, and it has that role in any section."""
    name = ".".join(("hf_config", *path))
    group = _group_of(path[-1])
    if group is None:
        builder.review(Census.of("sdk"), Kind.SETTING, {name: value})
    elif group.role is not Role.HARMLESS:
        # As text, since an entry that is zero or false would be left out.
        builder.add_to_namespace(**{name: AS_TEXT.text(value)})


def _group_of(field: str) -> Group | None:
    return Census.of("sdk").group(Kind.SETTING, f"hf_config.{field}")


def _unless_the_kvs(dtype: str, config: Config) -> str | None:
    if dtype == "auto" or canonical_dtype(dtype) == config.kv_dtype:
        return None
    return canonical_dtype(dtype)
