"""Decodes a JSON record, and reads its plain fields. Each error names the field."""

import json
import re
from collections import Counter
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec

from keyengine.errors import LogError, printable, quote, unknown_name

_Value = TypeVar("_Value")
_END_OF_NAME = re.compile(r'"\s*:')


def decode(text: str) -> dict[str, Any]:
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


def refuse_unknown(
    record: dict[str, Any], known: Collection[str], prefix: str, waived: Collection[str]
) -> None:
    for name in record:
        if name not in known and prefix + name not in waived:
            raise LogError(
                f"{unknown_name(f'{prefix[:-1]} field'.strip(), name, known)}; it may be identity, "
                f"so it is not skipped unless waived: --ignore-field {quote(prefix + name)}",
                reason="unknown_field",
            )


def read_request_id(value: object) -> str | int | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, str | int)):
        raise LogError(f"request_id is {quote(value)}; give text or an integer")
    return value


def read_flag(record: dict[str, Any], name: str) -> bool:
    value = record.get(name)
    if value is not None and not isinstance(value, bool):
        raise LogError(f"{name} is {quote(value)}; give true or false")
    return bool(value)


def read_time(record: dict[str, Any], name: str) -> float | None:
    value = record.get(name)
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
        raise LogError(f"{name} is {quote(value)}; give Unix time or ISO 8601") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def read_list(record: dict[str, Any], name: str) -> list[Any]:
    value = record.get(name)
    if value is not None and not isinstance(value, list):
        raise LogError(f"{name} is {quote(value)}; give a list")
    return value or []


def read_as(record: dict[str, Any], name: str, kind: type[_Value]) -> _Value | None:
    value = record.get(name)
    try:
        return None if value is None else msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise LogError(f"{name} is not valid: {printable(error)[:200]}") from None
