"""From a model in memory to a keyengine config."""

import functools
import hashlib
import inspect
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from keyengine.adapters.common import hf_config as hf
from keyengine.adapters.common.census import Census, Kind, Role
from keyengine.adapters.common.namespace import NamespaceBuilder
from keyengine.adapters.common.portable import describe
from keyengine.adapters.common.revision import Checkpoint, hub_snapshot, under_hub_name
from keyengine.adapters.transformers import chunks, structure, weights
from keyengine.adapters.transformers.foreign_code import REMOTE_CODE, implementations, package_of
from keyengine.adapters.transformers.origin import Match, Origin, find_origin
from keyengine.adapters.transformers.support import reduced_precision
from keyengine.config import Config
from keyengine.errors import ConfigError

CHUNK_LAYOUT: Mapping[str, Any] = MappingProxyType(
    {"engine": "transformers", "format": chunks.FORMAT}
)

# These differ from each other only in rounding.
_EXACT_ATTENTION = (
    *("eager", "flash_attention_2", "flash_attention_3", "flash_attention_4"),
    *("flex_attention", "sdpa"),
)
_EXACT_EXPERTS = ("batched_mm", "eager", "grouped_mm")
_OWN_VARIABLES = "TRANSFORMERS_"


class Arithmetic(NamedTuple):
    attention: list[str]
    experts: list[str]
    matmul_precision: str | None


class ModelStamp(NamedTuple):
    """A quick value that changes whenever `to_config` would."""

    weights: list[object]
    structure: structure.Structure
    arithmetic: Arithmetic


def model_stamp(model: Any, waived: Collection[str]) -> ModelStamp:
    return ModelStamp(
        weights.stamp(dict(weights.base_weights(model))),
        structure.stamp(model, _ignored_attributes(waived)),
        _arithmetic(model),
    )


def waived_in(stated: Mapping[str, Any]) -> tuple[str, ...]:
    """They are needed before the config is built, which refuses a `waive` of another type."""
    names = stated.get("waive")
    return tuple(map(str, names)) if isinstance(names, list | tuple) else ()


def to_config(model: Any, stated: Mapping[str, Any], *, has_changed: bool) -> Config:
    """`has_changed` says that the weights are no longer those for which `stated` was given."""
    config = model.config
    builder = NamespaceBuilder(stated)
    origin = find_origin(model, stated) if builder.is_portable else Origin()
    _name_weights(builder, model, origin, stated, has_changed=has_changed)
    # One process writes all layers of chained chunks, under their own names.
    builder.require(phase="native", target="native", separator=None, lookahead=0)
    builder.require(layers=None, world_size=1, kv_groups=1, kv_dtype=str(model.dtype))
    builder.suggest(placeholder_token_ids=hf.placeholder_ids(config))
    builder.add_to_namespace(**_arithmetic_entries(model), remote_code=_remote_code(model))
    builder.add_to_layout(**CHUNK_LAYOUT)
    census = Census.of("transformers")
    ignored = _ignored_attributes(waived_in(stated))
    builder.review(census, Kind.SETTING, structure.departures(model, ignored))
    builder.review(census, Kind.ENVIRONMENT, _variables(census))
    if builder.is_portable:
        builder.make_portable("transformers", describe(config, origin.folder))
    else:
        fields = structure.config_fields(config)
        builder.add_to_namespace(**hf.namespace_of(config), transformers=fields)
    return builder.build()


def _name_weights(
    builder: NamespaceBuilder,
    model: Any,
    origin: Origin,
    stated: Mapping[str, Any],
    *,
    has_changed: bool,
) -> None:
    digest = functools.cache(lambda: weights.digest(dict(weights.base_weights(model))))
    name = model.config.name_or_path or model.config.model_type
    if origin.match is Match.SAME and (snapshot := hub_snapshot(str(origin.folder))):
        checkpoint = Checkpoint(name, infer=lambda: snapshot.commit)
        builder.name_weights(under_hub_name(checkpoint, stated.get("revision")))
        return
    builder.name_weights(Checkpoint(name, infer=lambda: f"weights:{digest()}"))
    # A stated revision saves the digest, but speaks only for the weights as they first were.
    is_edited = has_changed if origin.match is Match.UNKNOWN else origin.match is Match.EDITED
    if is_edited and stated.get("revision"):
        builder.add_to_namespace(weights=digest())


def _ignored_attributes(waived: Collection[str]) -> list[str]:
    census = Census.of("transformers")
    return [
        *census.names(Kind.SETTING, Role.HARMLESS),
        *census.names(Kind.SETTING, Role.REQUEST),
        *census.unlisted(Kind.SETTING, waived),
    ]


def _arithmetic(model: Any) -> Arithmetic:
    modules = list(model.modules())
    return Arithmetic(
        implementations(modules, "_attn_implementation"),
        implementations(modules, "_experts_implementation"),
        reduced_precision(model),
    )


def _arithmetic_entries(model: Any) -> dict[str, object]:
    arithmetic = _arithmetic(model)
    text_config = model.config.get_text_config(decoder=True)
    has_softcap = getattr(text_config, "attn_logit_softcapping", None) is not None
    return {
        "attention": [name for name in arithmetic.attention if name not in _EXACT_ATTENTION],
        "experts": [name for name in arithmetic.experts if name not in _EXACT_EXPERTS],
        "matmul_precision": arithmetic.matmul_precision,
        "softcap_ignored": has_softcap and text_config._attn_implementation == "sdpa",
    }


def _remote_code(model: Any) -> list[str]:
    """The digests of the checkpoint's own Python files, wherever they were copied to."""
    from transformers.dynamic_module_utils import get_relative_import_files

    classes = {base for module in model.modules() for base in type(module).__mro__}
    remote = [cls for cls in classes if package_of(cls) == REMOTE_CODE]
    try:
        files = {inspect.getfile(cls) for cls in remote}
        files.update(*map(get_relative_import_files, list(files)))
        contents = [Path(file).read_bytes() for file in files]
    except (OSError, TypeError) as error:
        raise ConfigError(f"cannot read the model's own code: {error}; load it again") from None
    return sorted({hashlib.sha256(content).hexdigest()[:32] for content in contents})


def _variables(census: Census) -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if value not in ("", "0")
        and (name.startswith(_OWN_VARIABLES) or census.group(Kind.ENVIRONMENT, name))
    }
