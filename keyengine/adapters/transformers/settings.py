"""From a model in memory to a keyengine config."""

from collections.abc import Mapping
from typing import Any

from keyengine.adapters.common import hf_config as hf
from keyengine.adapters.common.namespace import NamespaceBuilder
from keyengine.adapters.common.revision import Checkpoint
from keyengine.adapters.common.spelling import AS_TABLES
from keyengine.adapters.transformers import chunks, weights
from keyengine.config import Config

_NOT_OF_THE_KV = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")


def model_stamp(model: Any) -> list[object]:
    """A quick value that changes whenever `to_config` would."""
    return [_settings_of(model.config), *weights.stamp(dict(weights.base_weights(model)))]


def to_config(model: Any, stated: Mapping[str, Any], *, has_changed: bool) -> Config:
    """`has_changed` says that the weights are no longer those for which `stated` was given."""

    def digest() -> str:
        return weights.digest(dict(weights.base_weights(model)))

    config = model.config
    builder = NamespaceBuilder(stated)
    name = config.name_or_path or config.model_type
    builder.name_weights(Checkpoint(name, infer=lambda: f"weights:{digest()}"))
    # A stated revision saves the digest, but speaks only for the weights as they first were.
    if has_changed and stated.get("revision"):
        builder.add_to_namespace(weights=digest())
    # One process writes all layers of chained chunks, under their own names.
    builder.require(phase="native", target="native", separator=None, lookahead=0)
    builder.require(layers=None, world_size=1, kv_groups=1, kv_dtype=str(model.dtype))
    builder.suggest(placeholder_token_ids=hf.placeholder_ids(config))
    builder.add_to_namespace(**hf.namespace_of(config), transformers=_settings_of(config))
    builder.add_to_layout(engine="transformers", format=chunks.FORMAT)
    return builder.build()


def _settings_of(config: Any) -> Any:
    """`from_pretrained` takes overrides of any of these, and no weight shows them."""

    def kept(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: kept(value) if isinstance(value, Mapping) else value
            for name, value in fields.items()
            if name not in _NOT_OF_THE_KV
        }

    return kept(AS_TABLES.plain(config.to_dict()))
