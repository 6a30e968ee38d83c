"""One name for each KV dtype, so that two spellings of it share a namespace."""

from keyengine.errors import ConfigError, unknown_name

_SPELLINGS = {
    "float64": ("double", "fp64", "f64"),
    "float32": ("float", "fp32", "f32"),
    "float16": ("half", "fp16", "f16"),
    "bfloat16": ("bf16",),
    "float8_e4m3fn": ("fp8", "fp8_e4m3", "fp8_e4m3fn", "float8_e4m3"),
    "float8_e4m3fnuz": ("fp8_e4m3fnuz",),
    "float8_e5m2": ("fp8_e5m2",),
    "float8_e5m2fnuz": ("fp8_e5m2fnuz",),
    "float4_e2m1fn": ("fp4_e2m1", "float4_e2m1fn_x2"),
    "int8": (),
    "uint8": (),
    "int16": (),
    "int32": (),
    "int64": (),
}
_CANONICAL = {spelling: name for name, others in _SPELLINGS.items() for spelling in (name, *others)}


def canonical_dtype(spelling: str, setting: str = "kv_dtype") -> str:
    name = spelling.strip().lower().removeprefix("torch.")
    if name == "auto":
        raise ConfigError(
            f"{setting} is 'auto', which means different KV on different engines; "
            "give the resolved dtype, such as 'bfloat16'"
        )
    if name not in _CANONICAL:
        # Letting it through would change its keys on the day it became a known spelling.
        raise ConfigError(
            f"{unknown_name(setting, spelling, _CANONICAL)}; for a packed format give the dtype "
            "of its storage, such as 'uint8', and name the format under [namespace]"
        )
    return _CANONICAL[name]
