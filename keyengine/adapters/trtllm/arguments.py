"""Finds the arguments and variables in which an engine departs from its defaults."""

import dataclasses
import enum
import functools
import os
import re
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from keyengine.adapters.common.census import Census, Kind

# For a record that declares no default, and for one that declares None and then fills it in.
_DEFAULTS: dict[str, object] = {
    "attn_backend": "TRTLLM",
    "backend": "pytorch",
    "checkpoint_format": "HF",
    "context_parallel_size": 1,
    "gms_config.tag": "weights",
    "kv_cache_config.mamba_ssm_cache_dtype": "auto",
    "kv_cache_config.mamba_ssm_philox_rounds": 10,
    "load_format": "auto",
    "lora_config.lora_ckpt_source": "hf",
    "lora_config.swap_gate_up_proj": True,
    "lora_config.swap_gate_up_proj_lora_b_weight": True,
    "moe_config.backend": "AUTO",
    "pipeline_parallel_size": 1,
    "speculative_config.eagle3_model_arch": "llama3",
    "speculative_config.eagle3_one_model": True,
    "speculative_config.load_format": "auto",
    "speculative_config.mtp_eagle_one_model": True,
}
_VARIABLE_DEFAULTS = {
    "ENABLE_PERFECT_ROUTER": "0",
    "TLLM_OVERRIDE_LAYER_NUM": "0",
    "TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS": "0",
    "TLLM_VIDEO_PRUNING_RATIO": "0",
    "TRTLLM_DISAGG_BENCHMARK_GEN_ONLY": "0",
    "TRTLLM_ENABLE_ATTENTION_NVFP4_OUTPUT": "1",
}
_VARIABLE_PREFIXES = ("TLLM_", "TRTLLM_")
# Kubernetes sets these for each service, and a service is often named after its engine.
_SERVICE_ADDRESS = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_(TCP|UDP)\w*)?)")


def departing_arguments(llm_args: Any) -> dict[str, Any]:
    """By the names that the census has for them, such as "kv_cache_config.dtype"."""
    found = dict(_departures(llm_args, "", None))
    # This one is a property, and so no field.
    if (quantization := getattr(llm_args, "quant_config", None)) is not None:
        found |= _departures(quantization, "quant_config.", None)
    return found


def departing_variables(llm_args: Any) -> dict[str, str]:
    census = Census.of("trtllm")
    variables = {**os.environ, **(getattr(llm_args, "env_overrides", None) or {})}

    def is_the_engines(name: str) -> bool:
        if census.group(Kind.ENVIRONMENT, name):
            return True
        return name.startswith(_VARIABLE_PREFIXES) and not _SERVICE_ADDRESS.fullmatch(name)

    return {
        name: str(value)
        for name, value in variables.items()
        if is_the_engines(name) and str(value) != _VARIABLE_DEFAULTS.get(name)
    }


def _departures(record: Any, prefix: str, standard: Any) -> Iterator[tuple[str, Any]]:
    """`standard` is the record that the engine has in this one's place by default, if any."""
    census = Census.of("trtllm")
    defaults = _declared_defaults(record) if standard is None else _fields(standard)
    for field, value in _fields(record).items():
        name = prefix + field
        default = defaults.get(field)
        is_section = name in _sections() or (_is_record(value) and type(value) is type(default))
        if value is not None and is_section and not census.group(Kind.SETTING, name):
            yield from _departures(value, f"{name}.", default)
        elif not _is_default(_plain(value), _DEFAULTS.get(name), _plain(default)):
            yield name, _plain(value)


@functools.cache
def _sections() -> frozenset[str]:
    """The records whose fields the census lists."""
    names = Census.of("trtllm").names(Kind.SETTING)
    return frozenset(name[: dot.start()] for name in names for dot in re.finditer(r"\.", name))


def _is_record(value: object) -> bool:
    is_model = hasattr(type(value), "model_fields")
    return is_model or dataclasses.is_dataclass(type(value)) or isinstance(value, SimpleNamespace)


def _fields(record: Any) -> dict[str, Any]:
    if isinstance(record, Mapping):
        return {str(name): value for name, value in record.items()}
    kind = type(record)
    own = getattr(record, "__dict__", {}) | (getattr(record, "model_extra", None) or {})
    if not hasattr(kind, "model_fields"):
        inherited = (name for name in dir(record) if name not in own and not name.startswith("_"))
        own |= {name: getattr(record, name) for name in inherited if _holds_a_value(kind, name)}
    return {
        name: value
        for name, value in own.items()
        if not name.startswith("_")
        and not isinstance(getattr(kind, name, None), functools.cached_property)
    }


def _holds_a_value(kind: type, name: str) -> bool:
    """As a slot or a class's constant does, and a method or a property does not."""
    member = getattr(kind, name, None)
    return not callable(member) and not isinstance(member, property | functools.cached_property)


def _declared_defaults(record: Any) -> dict[str, Any]:
    kind = type(record)
    if hasattr(kind, "model_fields"):
        return {
            name: field.default_factory() if field.default_factory else field.default
            for name, field in kind.model_fields.items()
            if not field.is_required()
        }
    defaults = {}
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            defaults[field.name] = field.default
    return defaults


def _plain(value: Any) -> Any:
    """The engine takes a word such as "dummy" for a member of an enum."""
    if not isinstance(value, enum.Enum):
        return value
    return value.value if isinstance(value, str) else value.name.lower()


def _is_default(value: Any, known: Any, declared: Any) -> bool:
    if declared is not None:
        return _equals(value, declared)
    if known is not None:
        return value is None or _equals(value, known)
    is_empty = isinstance(value, str | list | tuple | set | dict) and not value
    return value is None or value is False or is_empty


def _equals(value: Any, default: Any) -> bool:
    return (value == default) is True  # a tensor answers with a tensor
