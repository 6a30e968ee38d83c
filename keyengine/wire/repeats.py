"""Finds a key that a msgpack map has twice. msgspec keeps the last value and says nothing."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from keyengine.request import values

# No valid message has more containers one inside another.
_DEEPEST = values.MAX_DEPTH + 8
_MAP_16 = 0xDE
_MAP_32 = 0xDF

_encode = msgspec.msgpack.Encoder().encode
_entries_of = msgspec.msgpack.Decoder(dict[Any, Raw]).decode
_items_of = msgspec.msgpack.Decoder(list[Raw]).decode
_CONTAINERS = (Struct, dict, list, tuple)


def has_repeated_key(data: bytes | Raw, decoded: Any, depth: int = 0) -> bool:
    """`decoded` is what `data` gave. Its `Raw` parts are left to whoever decodes them."""
    if _encode(decoded) == bytes(data):
        return False  # nothing was dropped, which settles it for every sender that uses msgspec
    if depth > _DEEPEST:
        raise RecursionError
    if isinstance(decoded, list | tuple):
        parts = list(zip(_items_of(data), decoded, strict=True))
    else:
        entries = _entries_of(data)
        if len(entries) != _stated_size(memoryview(data)):
            return True
        fields = decoded if isinstance(decoded, dict) else msgspec.structs.asdict(decoded)
        parts = [(part, fields.get(name)) for name, part in entries.items()]
    return any(
        has_repeated_key(part, value, depth + 1)
        for part, value in parts
        if isinstance(value, _CONTAINERS) and value
    )


def _stated_size(encoded_map: memoryview) -> int:
    marker = encoded_map[0]
    if marker == _MAP_16:
        return int.from_bytes(encoded_map[1:3])
    if marker == _MAP_32:
        return int.from_bytes(encoded_map[1:5])
    return marker & 0x0F
