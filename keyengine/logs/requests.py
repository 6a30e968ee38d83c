"""A request's fields in a record, in both directions."""

from collections.abc import Collection
from typing import Any

import msgspec

from keyengine.errors import LimitError, LogError, quote
from keyengine.logs.fields import read_list, refuse_unknown
from keyengine.request import Request
from keyengine.request.identity import LoRA, Media
from keyengine.request.limits import MAX_MEDIA_ITEMS
from keyengine.request.tokens import pack
from keyengine.request.values import snapshot

_PASSED_ON = ("cache_salt", "tags", "request_configs", "extra")
REQUEST_FIELDS = frozenset(
    [
        *("tokens", "mm", "lora", *_PASSED_ON),
        *("prompt_token_ids", "mm_hashes", "mm_positions"),  # vLLM's names
    ]
)
_SPAN_FIELDS = ("offset", "length")


def encode_record(record: dict[str, Any], request: Request | None = None) -> bytes:
    """One line, with the fields of `record` that are set and those of `request`."""
    if request is not None:
        record = record | {
            "mm": request.mm or None,
            "lora": request.lora,
            "cache_salt": request.cache_salt,
            "tags": dict(request.tags) or None,
            "request_configs": dict(request.request_configs) or None,
            "extra": dict(request.extra) or None,
            "prompt_embeds": request.prompt_embeds is not None,
            "tokens": request.tokens.tolist(),
        }
    present = {
        name: value for name, value in record.items() if value is not None and value is not False
    }
    try:
        line = msgspec.json.encode(present) + b"\n"
        for name in present.keys() & {"tags", "extra"}:
            if msgspec.json.decode(msgspec.json.encode(record[name])) != snapshot(record[name]):
                raise TypeError(f"JSON would change a value in {name}")
    except (TypeError, ValueError, RecursionError) as error:
        raise LogError(f"the request cannot be logged: {error}") from None
    return line


def read_request(record: dict[str, Any], waived: Collection[str]) -> Request:
    identity = read_identity(record, waived)
    given = [name for name in ("tokens", "prompt_token_ids") if record.get(name) is not None]
    if not given:
        raise LogError("the record has no 'tokens'; give the prompt's token ids")
    request = Request(record[given[0]], **identity)
    if any(pack(record[name]) != request.packed_tokens for name in given[1:]):
        raise LogError("the record has both 'tokens' and 'prompt_token_ids'; give one")
    return request


def read_identity(record: dict[str, Any], waived: Collection[str]) -> dict[str, Any]:
    """The arguments of `Request`, but for the tokens."""
    identity = {name: record[name] for name in _PASSED_ON if name in record}
    if "mm" in record or "mm_hashes" in record or "mm_positions" in record:
        identity["mm"] = _media(record, waived)
    if "lora" in record:
        identity["lora"] = _lora(record["lora"], waived)
    return identity


def _media(record: dict[str, Any], waived: Collection[str]) -> list[Media]:
    items, hashes, positions = (
        read_list(record, name) for name in ("mm", "mm_hashes", "mm_positions")
    )
    if max(len(items), len(hashes)) > MAX_MEDIA_ITEMS:
        raise LimitError(f"the record is past the limit of {MAX_MEDIA_ITEMS:,} media items")
    if len(hashes) != len(positions):
        raise LogError(
            f"mm_hashes has {len(hashes)} items and mm_positions {len(positions)}; give one "
            "position for each hash"
        )
    if items and hashes:
        raise LogError("the record has both 'mm' and 'mm_hashes'; give one")
    required = ("identifier", *_SPAN_FIELDS)
    media = [
        Media(**_fields(item, "mm", required, ("legacy_identifier",), waived)) for item in items
    ]
    for identifier, position in zip(hashes, positions, strict=True):
        if isinstance(position, list) and len(position) == len(_SPAN_FIELDS):
            raise LogError(
                "mm_positions holds a pair, whose second number may be an end or a length; give "
                '{"offset": ..., "length": ...}'
            )
        # The tokens show which positions of a span are embeddings, so vLLM's mask adds nothing.
        span = _fields(position, "mm_positions", _SPAN_FIELDS, ("is_embed",), waived)
        media.append(Media(identifier, span["offset"], span["length"]))
    return media


def _lora(value: object, waived: Collection[str]) -> Any:
    if not isinstance(value, dict):
        return value
    return LoRA(**_fields(value, "lora", (), LoRA.__struct_fields__, waived))


def _fields(
    value: object,
    field: str,
    required: tuple[str, ...],
    optional: tuple[str, ...],
    waived: Collection[str],
) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise LogError(f"{field} holds {quote(value)}; give objects with {', '.join(required)}")
    known = (*required, *optional)
    refuse_unknown(value, known, f"{field}.", waived)
    for name in required:
        if value.get(name) is None:
            raise LogError(f"an item of {field} has no {name!r}; give {', '.join(required)}")
    return {name: value[name] for name in known if value.get(name) is not None}
