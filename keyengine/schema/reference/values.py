"""Values and their encoding, from docs/spec.md."""

import hashlib
import math
import struct
from typing import Any

Json = dict[str, Any]
U32_MAX = 2**32 - 1
I64_MAX = 2**63 - 1


class Refused(Exception):
    def __init__(self, rule: str) -> None:
        super().__init__(f"the input breaks the spec's rule {rule!r}")
        self.rule = rule


def require(condition: object, rule: str) -> None:
    if not condition:
        raise Refused(rule)


def is_integer(value: object, least: int, most: float) -> bool:
    return type(value) is int and least <= value <= most


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise Refused("unicode") from None


def check_label(value: Any, *, may_be_empty: bool = False) -> None:
    require(isinstance(value, str), "label")
    require(len(utf8(value)) <= 4096, "label")
    require(value or may_be_empty, "label")


def encode(value: Any, depth: int = 1) -> bytes:
    if value is None:
        return b"n"
    if value is True:
        return b"t"
    if value is False:
        return b"f"
    if isinstance(value, int):
        require(-(2**63) <= value <= I64_MAX, "integer")
        return b"i" + value.to_bytes(8, "little", signed=True)
    if isinstance(value, float):
        require(not math.isnan(value), "nan")
        return b"d" + struct.pack("<d", value)
    if isinstance(value, str):
        return b"s" + u32(len(utf8(value))) + utf8(value)
    if isinstance(value, bytes):
        return b"b" + u32(len(value)) + value
    require(is_list(value) or isinstance(value, dict), "value-kind")
    require(depth <= 32, "depth")
    if is_list(value):
        return b"l" + u32(len(value)) + b"".join(encode(item, depth + 1) for item in value)
    require(all(isinstance(name, str) for name in value), "value-kind")
    pairs = sorted(encode(name) + encode(item, depth + 1) for name, item in value.items())
    return b"m" + u32(len(value)) + b"".join(pairs)


def u32(number: int) -> bytes:
    return number.to_bytes(4, "little")


def sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
