"""Turns one JSON record into a request. An unknown field is refused, since it may be identity."""

import json
import re
from collections import Counter
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any

import msgspec

from keyengine.errors import KeyEngineError, LimitError, LogError, quote, unknown_name
from keyengine.logs.entry import LogEntry
from keyengine.request import Request
from keyengine.request.identity import LoRA, Media
from keyengine.request.limits import MAX_MEDIA_ITEMS, check_position, check_token_count
from keyengine.request.tokens import TOKEN_BYTES

_PASSED_ON = ("cache_salt", "tags", "request_configs", "extra")
_END_OF_NAME = re.compile(r'"\s*:')
_FIELDS = frozenset(
    [
        *("request_id", "timestamp", "bypassed", "tokens", "mm", "lora", "prompt_embeds"),
        *_PASSED_ON,
        *("prompt_token_ids", "mm_hashes", "mm_positions"),  # vLLM's names
    ]
)
_TRACE_FIELDS = _FIELDS | {"hash_ids", "input_length", "output_length"}  # a Mooncake trace's
_SPAN_FIELDS = ("offset", "length")
TRACE_BLOCK_TOKENS = 512
# Above every vocabulary, so a trace's tokens are never placeholders or separators.
_TRACE_FIRST_TOKEN = 2**31


def parse_record(line: int, text: str, waived: Collection[str]) -> LogEntry:
    request_id = None
    try:
        record = _decode(text)
        request_id = _request_id(record.get("request_id"))
        _refuse_unknown(record, _TRACE_FIELDS if "hash_ids" in record else _FIELDS, "", waived)
        return LogEntry(
            line,
            request_id,
            _request(record, waived),
            timestamp=_timestamp(record.get("timestamp")),
            bypassed=_flag(record, "bypassed"),
            has_embeds=_flag(record, "prompt_embeds"),
        )
    except KeyEngineError as error:
        return LogEntry(line, request_id, error=error)


def _decode(text: str) -> dict[str, Any]:
    try:
        record = msgspec.json.decode(text)
        if not isinstance(record, dict):
            raise LogError('the line is not a JSON object; expected {"tokens": [...]}')
        # The decoder keeps the last of two equal names, which could drop a salt. Finding them
        # takes a slower parser, so that runs only if the text may have more names than the record.
        if len(_END_OF_NAME.findall(text)) > _count_names(record):
            json.loads(text, object_pairs_hook=_refuse_repeats, parse_int=len)
    except UnicodeError:
        raise LogError("the line is not valid UTF-8; save the log as UTF-8") from None
    except RecursionError:
        raise LogError("the line is nested too deeply") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise LogError(f"the line is not valid JSON ({error})") from None
    return record


def _count_names(value: object) -> int:
    if isinstance(value, dict):
        return len(value) + sum(map(_count_names, value.values()))
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return sum(map(_count_names, value))
    return 0


def _refuse_repeats(pairs: list[tuple[str, object]]) -> None:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise LogError(f"the record has {quote(name)} twice; give it once")


def _refuse_unknown(
    record: dict[str, Any], known: Collection[str], prefix: str, waived: Collection[str]
) -> None:
    for name in record:
        if name not in known and prefix + name not in waived:
            raise LogError(
                f"{unknown_name(f'{prefix[:-1]} field'.strip(), name, known)}; it may be identity, "
                f"so it is not skipped unless waived: --ignore-field {quote(prefix + name)}",
                reason="unknown_field",
            )


def _request_id(value: object) -> str | int | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, str | int)):
        raise LogError(f"request_id is {quote(value)}; give text or an integer")
    return value


def _flag(record: dict[str, Any], name: str) -> bool:
    value = record.get(name)
    if value is not None and not isinstance(value, bool):
        raise LogError(f"{name} is {quote(value)}; give true or false")
    return bool(value)


def _timestamp(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e20:
        # As seconds this would be millennia away, so it counts milli-, micro- or nanoseconds.
        while value > 1e11:
            value /= 1000
        return float(value)
    try:
        moment = datetime.fromisoformat(value if isinstance(value, str) else "")
    except ValueError:
        raise LogError(f"timestamp is {quote(value)}; give Unix time or ISO 8601") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _request(record: dict[str, Any], waived: Collection[str]) -> Request:
    identity: dict[str, Any] = {name: record.get(name) for name in _PASSED_ON}
    identity |= {"mm": _media(record, waived), "lora": _lora(record.get("lora"), waived)}
    given = [n for n in ("tokens", "prompt_token_ids", "hash_ids") if record.get(n) is not None]
    if not given:
        raise LogError("the record has no 'tokens'; give the prompt's token ids")
    if any(record[name] != record[given[0]] for name in given[1:]):
        raise LogError(f"the record has both {given[0]!r} and {given[1]!r}; give one")
    if given[0] == "hash_ids":
        return Request.from_packed(_trace_tokens(record), **identity)
    return Request(record[given[0]], **identity)


def _trace_tokens(record: dict[str, Any]) -> bytes:
    blocks = _list(record, "hash_ids")
    length = check_position("input_length", record.get("input_length"))
    check_token_count(length)
    needed = -(-length // TRACE_BLOCK_TOKENS)
    if len(blocks) != needed:
        raise LogError(
            f"input_length {length} takes {needed} hash_ids of {TRACE_BLOCK_TOKENS} tokens, and "
            f"there are {len(blocks)}"
        )
    ids = [check_position("a hash id", block, most=_TRACE_FIRST_TOKEN - 1) for block in blocks]
    words = [(_TRACE_FIRST_TOKEN + block).to_bytes(TOKEN_BYTES, "little") for block in ids]
    return b"".join([word * TRACE_BLOCK_TOKENS for word in words])[: length * TOKEN_BYTES]


def _list(record: dict[str, Any], name: str) -> list[Any]:
    value = record.get(name)
    if value is not None and not isinstance(value, list):
        raise LogError(f"{name} is {quote(value)}; give a list")
    return value or []


def _media(record: dict[str, Any], waived: Collection[str]) -> list[Media]:
    items, hashes, positions = (_list(record, name) for name in ("mm", "mm_hashes", "mm_positions"))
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
    _refuse_unknown(value, known, f"{field}.", waived)
    for name in required:
        if value.get(name) is None:
            raise LogError(f"an item of {field} has no {name!r}; give {', '.join(required)}")
    return {name: value[name] for name in known if value.get(name) is not None}
