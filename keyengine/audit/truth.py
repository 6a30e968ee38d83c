"""What each chunk's KV really depends on, worked out from the request and not from any key.

So a key that leaves something out is caught under every schema, schema 2 with a bad plugin too.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from xxhash import xxh3_64_digest

from keyengine.config import Config
from keyengine.request import Request, values
from keyengine.request.extra_key import EncodedKey
from keyengine.request.tokens import TOKEN_BYTES

# A fingerprint is 8 bytes for each of these. The first that differs names a wrong hit's cause.
_PARTS = ("lora", "cache_salt", "tags", "media_ids", "media_spans", "plugin", "tokens", "lookahead")
_NOTHING = bytes(8)
FINGERPRINT_BYTES = len(_PARTS) * len(_NOTHING)


class _Fact(NamedTuple):
    start: int  # the first token that it changes
    part: str
    value: bytes


def fingerprints(
    config: Config, request: Request, plugin_extras: Sequence[EncodedKey]
) -> list[bytes]:
    """One for each chunk, a short tail included."""
    facts: list[_Fact] = []
    if lora := request.lora:
        facts.append(
            _Fact(lora.start, "lora", values.encode([lora.digest or [lora.name], lora.start]))
        )
    if request.cache_salt:
        facts.append(_Fact(0, "cache_salt", request.cache_salt.encode()))
    if request.tags:
        facts.append(_Fact(0, "tags", values.encode(request.tags)))
    for item in request.mm:
        facts.append(_Fact(item.offset, "media_ids", item.identifier.encode()))
        facts.append(_Fact(item.offset, "media_spans", values.encode([item.offset, item.length])))
    facts += [_Fact(extra.start, "plugin", values.encode(extra)) for extra in plugin_extras]
    facts.sort(reverse=True)

    packed = request.packed_tokens
    reach = config.lookahead * TOKEN_BYTES
    parts = dict.fromkeys(_PARTS[:-2], _NOTHING)
    tokens = _NOTHING
    result = []
    identity = b"".join(parts.values())
    size = config.chunk_size * TOKEN_BYTES
    for start in range(0, len(packed), size):
        end = min(start + size, len(packed))
        while facts and facts[-1].start * TOKEN_BYTES < end + reach:
            _, part, fact = facts.pop()
            parts[part] = xxh3_64_digest(parts[part] + fact)
            identity = b"".join(parts.values())
        tokens = xxh3_64_digest(tokens + packed[start:end])
        result.append(identity + tokens + xxh3_64_digest(packed[end : end + reach]))
    return result


def overlap_start(request: Request) -> int | None:
    """The offset of the first media item that another overlaps."""
    in_order = sorted(request.mm, key=lambda item: item.offset)
    return next((a.offset for a, b in pairwise(in_order) if b.offset < a.end), None)


def cause_of(stored: bytes, wanted: bytes, *, schema: int, overlaps: bool) -> str:
    at = next(
        at for at in range(0, FINGERPRINT_BYTES, 8) if stored[at : at + 8] != wanted[at : at + 8]
    )
    part = _PARTS[at // 8]
    if part in ("media_ids", "media_spans", "tokens"):
        if overlaps and schema < 2:
            return "overlapping_media"
        return "media_16_bit" if part == "media_ids" and schema == 0 else "media"
    return part
