"""Reads a `KVCacheConfig`: the one place where the scheduler sees what its workers resolved."""

from typing import Any


def layer_specs(kv_cache_config: Any) -> list[Any]:
    """Empty for None. Before 0.35 a group has one spec, which may hold those of its layers."""
    specs: list[Any] = []
    for group in getattr(kv_cache_config, "kv_cache_groups", ()):
        holder = group if hasattr(group, "kv_cache_specs") else group.kv_cache_spec
        specs += getattr(holder, "kv_cache_specs", {"": holder}).values()
    return specs


def mla_formats(kv_cache_config: Any) -> set[str]:
    """The formats of the MLA layers, "auto" among them. Empty if there is no such layer."""
    specs = layer_specs(kv_cache_config)
    return {spec.cache_dtype_str or "auto" for spec in specs if hasattr(spec, "cache_dtype_str")}
