"""From a model's Hugging Face config to a keyengine config."""

from typing import Any

from keyengine.adapters.common import hf_config as hf
from keyengine.adapters.common.carrier import CARRIER_SETTINGS
from keyengine.adapters.common.namespace import NamespaceBuilder
from keyengine.adapters.common.revision import hub_checkpoint
from keyengine.config import Config, ConfigSource


def to_config(hf_config: Any, settings: "ConfigSource | None" = None) -> Config:
    """The config for a model's Hugging Face config, with the placeholder guard switched on."""
    builder = NamespaceBuilder(settings)
    if name := hf.as_mapping(hf_config).get("_name_or_path"):
        builder.name_weights(hub_checkpoint(name, None))
    builder.require(**CARRIER_SETTINGS)
    builder.suggest(
        kv_dtype=hf.dtype_of(hf_config), placeholder_token_ids=hf.placeholder_ids(hf_config)
    )
    builder.add_to_namespace(**hf.namespace_of(hf_config))
    return builder.build()
