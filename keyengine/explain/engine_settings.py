"""Traces an entry of a config that an adapter wrote back to the engine's own settings."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import asdict, replace

from keyengine.adapters.common.census import Census
from keyengine.config import Config
from keyengine.explain.explanation import Cause

_ADAPTERS = {"sglang": "sglang", "tensorrt-llm": "trtllm", "transformers": "transformers"}


def with_engine_settings(cause: Cause, a: Config, b: Config) -> Cause:
    """`cause`, with the settings behind its field, if one engine's adapter made both configs."""
    adapter = _adapter_of(a)
    if adapter is None or adapter != _adapter_of(b):
        return cause
    census = Census.of(adapter)
    names: dict[str, None] = {}
    for entry in _differing_entries(asdict(a), asdict(b)):
        if f"{entry}.".startswith(f"{cause.field}."):
            names |= dict.fromkeys(_names_behind(census, entry))
    if not names:
        return cause
    return replace(cause, detail=f"{cause.detail} (from the engine's {' or '.join(names)})")


def _adapter_of(config: Config) -> str | None:
    """A config does not name its adapter, but each adapter leaves its own kind of layout."""
    if "engine" in config.layout:
        return _ADAPTERS.get(str(config.layout["engine"]))
    if "device" in config.layout:
        return "vllm"
    return "sdk" if config.target == "lmcache-mp" and "rope" in config.namespace else None


def _differing_entries(a: Mapping[str, Any], b: Mapping[str, Any], path: str = "") -> Iterator[str]:
    """The innermost ones."""
    for name in sorted(a.keys() | b.keys()):
        if repr(a.get(name)) == repr(b.get(name)):  # which tells 4 from 4.0, as keys do
            continue
        of_a = _as_table(a.get(name))
        of_b = _as_table(b.get(name))
        if of_a or of_b:
            yield from _differing_entries(of_a, of_b, f"{path}{name}.")
        else:
            yield path + name


def _as_table(value: object) -> Mapping[str, Any]:
    """vLLM's adapter spells a table as JSON text."""
    if isinstance(value, str) and value.startswith("{"):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return {}
    return value if isinstance(value, Mapping) else {}


def _names_behind(census: Census, entry: str) -> list[str]:
    """Those of the entry, or else of the nearest table around it that has any."""
    table = entry
    while table:
        if names := census.names_behind(table):
            # Some tables hold settings under their own names.
            return [name for name in names if entry.endswith(f".{name}")] or names
        table, _, _ = table.rpartition(".")
    return []
