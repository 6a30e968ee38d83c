"""What each chunk's KV really depends on, worked out from the request and not from any key.

So a key that leaves something out is caught under every schema, schema 2 with a bad plugin too.
"""

from collections.abc import Sequence
from itertools import pairwise

from xxhash import xxh3_64_digest

from keyengine import values
from keyengine.config import Config
from keyengine.extra_key import Extra
from keyengine.request import Request
from keyengine.tokens import TOKEN_BYTES

# A fingerprint is 8 bytes for each of these. The first that differs names a wrong hit's cause.
_PARTS = ("lora", "cache_salt", "tags", "media_ids", "media_spans", "plugin", "tokens", "lookahead")
_NOTHING = bytes(8)
FINGERPRINT_BYTES = len(_PARTS) * len(_NOTHING)


def fingerprints(config: Config, request: Request, plugin_extras: Sequence[Extra]) -> list[bytes]:
    """One for each chunk, a short tail included."""
    facts: list[tuple[int, str, bytes]] = []  # from which token, to which part, what
    if lora := request.lora:
        facts.append((lora.start, "lora", values.encode([lora.digest or [lora.name], lora.start])))
    if request.cache_salt:
        facts.append((0, "cache_salt", request.cache_salt.encode()))
    if request.tags:
        facts.append((0, "tags", values.encode(request.tags)))
    for item in request.mm:
        facts.append((item.offset, "media_ids", item.identifier.encode()))
        facts.append((item.offset, "media_spans", values.encode([item.offset, item.length])))
    facts += [(extra.start, "plugin", values.encode(extra)) for extra in plugin_extras]
    facts.sort(reverse=True)

    packed, reach = request.packed_tokens, config.lookahead * TOKEN_BYTES
    parts, tokens, result = dict.fromkeys(_PARTS[:-2], _NOTHING), _NOTHING, []
    identity, size = b"".join(parts.values()), config.chunk_size * TOKEN_BYTES
    for start in range(0, len(packed), size):
        end = min(start + size, len(packed))
        while facts and facts[-1][0] * TOKEN_BYTES < end + reach:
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
