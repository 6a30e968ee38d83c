"""Reads the fields of an `LlmRequest`, and refuses one that sets what no key covers."""

import functools
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from keyengine.adapters.common.census import Census, Kind
from keyengine.errors import IdentityError

# Each changes the KV even when it is empty, and the request holds no stable name for it.
_UNKEYED = ("prompt_embedding_table", "position_ids", "py_position_ids", "encoder_tokens")
_HAS_AN_EMPTY_VALUE = (bool, int, float, str, list, tuple, set, dict)


def field(source: Any, name: str) -> Any:
    """Some releases bind as a method what others bind as a property."""
    value = getattr(source, name, None)
    return value() if callable(value) else value


def check_fields(source: Any, waived: Collection[str]) -> None:
    for name in _UNKEYED:
        if field(source, name) is not None:
            raise _unkeyed(name)
    # Where this method exists, the property raises for a request that has no encoder.
    has_probe = hasattr(source, "try_get_encoder_output_len")
    if field(source, "try_get_encoder_output_len" if has_probe else "encoder_output_len"):
        raise _unkeyed("encoder_output_len")
    kind: type = type(source)
    doubtful = _doubtful_members(kind) | (getattr(source, "__dict__", {}).keys() - _sound())
    present = sorted(name for name in doubtful if _is_set(source, name))
    Census.of("trtllm").check_request(Kind.REQUEST, present, waived)
    _check_positions(source)


def _unkeyed(name: str) -> IdentityError:
    return IdentityError(f"the request has {name}, which no key covers; leave it out")


def _sound() -> frozenset[str]:
    return Census.of("trtllm").allowed(Kind.REQUEST)


@functools.cache
def _doubtful_members(kind: type) -> frozenset[str]:
    """What the bindings hold is in no instance's dictionary."""
    return frozenset(
        name
        for name in set(dir(kind)) - _sound()
        if not name.startswith("_") and _is_field(name, inspect.getattr_static(kind, name))
    )


def _is_field(name: str, member: object) -> bool:
    is_method = callable(member) or isinstance(member, classmethod)
    return not is_method or Census.of("trtllm").group(Kind.REQUEST, name) is not None


def _is_set(source: Any, name: str) -> bool:
    if name.startswith("_"):
        return False
    is_listed = Census.of("trtllm").group(Kind.REQUEST, name) is not None
    try:
        value = field(source, name) if is_listed else getattr(source, name, None)
    except Exception:  # a getter of the bindings that has nothing to give may raise anything
        return True
    if inspect.isroutine(value):
        return False
    return bool(value) if isinstance(value, _HAS_AN_EMPTY_VALUE) else value is not None


def _check_positions(source: Any) -> None:
    """M-RoPE's positions follow from the prompt and its media, unless the caller gave others."""
    payload = field(source, "py_multimodal_data")
    mrope = payload.get("mrope_config") if isinstance(payload, Mapping) else None
    if not isinstance(mrope, Mapping):
        return
    if mrope.get("mrope_rotary_cos_sin") is not None:
        raise _unkeyed("mrope_rotary_cos_sin")
    is_text = not field(source, "multimodal_hashes")
    if is_text and _has_nonzero(mrope.get("mrope_position_deltas")):
        raise _unkeyed("mrope_position_deltas without hashed media")


def _has_nonzero(value: Any) -> bool:
    items = value.tolist() if hasattr(value, "tolist") else value
    return any(map(_has_nonzero, items)) if isinstance(items, list | tuple) else bool(items)
