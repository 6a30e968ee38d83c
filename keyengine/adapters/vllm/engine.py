"""The `KeyEngine` of a vLLM engine, which its scheduler and its workers make alike."""

from collections.abc import Mapping
from typing import Any

from keyengine.adapters.vllm.namespace import to_config
from keyengine.adapters.vllm.options import Options
from keyengine.config import read_settings
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError
from keyengine.legacy.phases import PhasePolicy


def make_engine(
    vllm_config: Any,
    legacy: Mapping[str, Any] | None = None,
    *,
    kv_cache_config: Any = None,
    **fixed: Any,
) -> KeyEngine:
    """The engine that the connector's options describe. `legacy` holds defaults for [legacy]."""
    options = Options.read(vllm_config)
    settings = {} if options.config is None else read_settings(options.config)
    stated = settings.get("legacy", {})
    if legacy and isinstance(stated, Mapping):
        if stated.get("path", legacy["path"]) != legacy["path"]:
            raise ConfigError(
                f"legacy.path is {stated['path']!r}, but this connector reads the entries of "
                f"LMCache's {legacy['path']!r} path; remove the setting"
            )
        settings["legacy"] = {**legacy, **stated}
    engine = KeyEngine(to_config(vllm_config, settings, kv_cache_config=kv_cache_config, **fixed))
    refuse_separator(engine)
    check_weight_updates(vllm_config, options)
    if options.weight_version_file is not None and not PhasePolicy.of(engine).uses_schema_2:
        raise ConfigError(
            "a legacy key cannot hold a weight version; remove keyengine.weight_version_file, or "
            "use phase 'dual' or 'native'",
            reason="weight_updates",
        )
    return engine


def refuse_separator(engine: KeyEngine) -> None:
    if engine.config.separator:
        raise ConfigError("vLLM reuses prefixes only; remove separator from the keyengine config")


def check_weight_updates(vllm_config: Any, options: Options) -> None:
    takes_updates = getattr(vllm_config, "weight_transfer_config", None) is not None
    if takes_updates and options.weight_version_file is None:
        raise ConfigError(
            "this engine takes weight updates, and vLLM does not report them to a connector; "
            "set keyengine.weight_version_file, and rewrite that file with each update",
            reason="weight_updates",
        )
