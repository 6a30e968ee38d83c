"""The canonical encoding of values: tagged, length-framed, sorted, and so injective.

These bytes are part of schema 2 and never change; docs/spec.md defines them.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ForwardRef, TypeAlias

from keyengine.errors import RequestError, quote
from keyengine.request.limits import is_integer

if TYPE_CHECKING:
    _Item: TypeAlias = "Value"
else:
    _Item = ForwardRef("Value", module=__name__)  # so that it resolves in any module's annotations
Value: TypeAlias = bool | int | float | str | bytes | Sequence[_Item] | Mapping[str, _Item] | None

MAX_DEPTH = 32
_head = struct.Struct("<cI").pack
_integer = struct.Struct("<cq").pack
_float = struct.Struct("<cd").pack


def encode(value: object, field: str = "value", _depth: int = 0) -> bytes:
    """Encode `value`, or refuse it under the name `field`."""
    if isinstance(value, str):
        try:
            text = value.encode()
        except UnicodeEncodeError:
            raise RequestError(f"{field} holds a lone surrogate; pass valid Unicode") from None
        return _head(b"s", len(text)) + text
    if isinstance(value, (bytes, bytearray)):
        return _head(b"b", len(value)) + value
    if value is None:
        return b"n"
    if isinstance(value, bool):
        return b"t" if value else b"f"
    if isinstance(value, float):
        if value != value:
            raise RequestError(f"{field} holds NaN, which has no one encoding; pass it as text")
        return _float(b"d", value)
    if isinstance(value, (list, tuple, Mapping)):
        return _encode_container(value, field, _depth + 1)
    if isinstance(value, int) or is_integer(value):
        if not -(2**63) <= int(value) < 2**63:
            raise RequestError(
                f"{field} holds {quote(value)}, past 64 signed bits; pass it as text"
            )
        return _integer(b"i", int(value))
    raise RequestError(
        f"{field} holds {quote(value)}; pass None, a bool, a number, text, bytes, "
        "or lists and text-keyed mappings of those"
    )


def pair_head(first: object) -> bytes:
    """What stands before the second item's encoding in that of [first, second]."""
    return _head(b"l", 2) + encode(first)


def snapshot(value: Any) -> Any:
    """Copy the containers, as dicts and lists, so that a caller's later edits change no key."""
    if isinstance(value, Mapping):
        return {name: snapshot(item) for name, item in value.items()}
    return [snapshot(item) for item in value] if isinstance(value, list | tuple) else value


def _encode_container(
    value: Sequence[object] | Mapping[object, object], field: str, depth: int
) -> bytes:
    if depth > MAX_DEPTH:
        raise RequestError(f"{field} is nested past the limit of {MAX_DEPTH} levels; flatten it")
    if not isinstance(value, Mapping):
        return _head(b"l", len(value)) + b"".join([encode(item, field, depth) for item in value])
    entries = []
    for name, item in value.items():
        if not isinstance(name, str):
            raise RequestError(f"{field} has the mapping key {quote(name)}; keys must be text")
        entries.append(encode(name, field) + encode(item, field, depth))
    return _head(b"m", len(entries)) + b"".join(sorted(entries))
