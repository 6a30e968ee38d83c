"""A request's JSON form, from docs/spec/request.md."""

import json
import math
from collections.abc import Collection
from typing import Any

from keyengine.schema.reference.values import (
    U32_MAX,
    Json,
    Refused,
    check_label,
    encode,
    is_integer,
    is_list,
    require,
)

TAG_PREFIX = "lmcache.tag."
FIELDS = [
    *("tokens", "mm", "lora", "cache_salt", "tags", "request_configs", "extra"),
    *("prompt_token_ids", "mm_hashes", "mm_positions"),
    *("request_id", "timestamp", "started", "writer", "bypassed", "outcome", "output_unknown"),
    *("namespace", "layout", "target", "prompt_embeds"),
]


def parse_line(line: str) -> Json:
    require(not set("\r\n") & set(line.strip()), "json")
    try:
        record: Json = json.loads(
            line, object_pairs_hook=read_object, parse_float=read_float, parse_constant=read_float
        )
        json.dumps(record, ensure_ascii=False).encode()  # fails on a lone surrogate
    except ValueError:
        raise Refused("json") from None
    require(isinstance(record, dict), "json")
    require("embed_rows" not in record, "field-unknown")
    return record


def read_object(pairs: list[tuple[str, Any]]) -> Json:
    require(len(dict(pairs)) == len(pairs), "name-twice")
    return dict(pairs)


def read_float(text: str) -> float:
    require(math.isfinite(float(text)), "json")
    return float(text)


def read_request(given: Json) -> Json:
    """The request, checked, with one spelling of each field and with its tags merged.

    `embed_rows` may hold embeddings: for each position, None or (dtype, hidden size, bytes).
    """
    record = read_fields(given, [*FIELDS, "embed_rows"])
    require(record.get("prompt_embeds", False) is False, "embeds-not-logged")
    check_label(record.get("cache_salt", ""), may_be_empty=True)
    configs = read_map(record, "request_configs")
    for_plugins = [name for name in configs if not name.startswith("lmcache.")]
    return {
        "tokens": read_tokens(record),
        "mm": read_media(record),
        "lora": read_lora(record["lora"]) if "lora" in record else None,
        "cache_salt": record.get("cache_salt") or None,
        "tags": merge_tags(read_map(record, "tags"), configs),
        "embed_rows": read_rows(record),
        "for_plugins": [*for_plugins, *read_map(record, "extra")],
    }


def read_fields(value: Any, known: Collection[str], required: Collection[str] = ()) -> Json:
    require(isinstance(value, dict), "field-type")
    require(all(name in known for name in value), "field-unknown")
    present = {name: item for name, item in value.items() if item is not None}
    require(all(name in present for name in required), "field-missing")
    return present


def read_list(record: Json, field: str) -> list[Any]:
    require(is_list(record.get(field, [])), "field-type")
    return list(record.get(field, []))


def read_map(record: Json, field: str) -> Json:
    require(isinstance(record.get(field, {}), dict), "field-type")
    present = {name: item for name, item in record.get(field, {}).items() if item is not None}
    for name in present:
        check_label(name)
    return present


def read_tokens(record: Json) -> list[int]:
    given = [read_list(record, name) for name in ("tokens", "prompt_token_ids") if name in record]
    require(given, "field-missing")
    for tokens in given:
        require(len(tokens) <= 2**24, "token-count")
        require(set(map(type, tokens)) <= {int}, "token-id")
        require(all(0 <= token <= U32_MAX for token in set(tokens)), "token-id")
    require(given[0] == given[-1], "two-spellings")
    return given[0]


def read_media(record: Json) -> list[Json]:
    items = read_list(record, "mm")
    hashes = read_list(record, "mm_hashes")
    positions = read_list(record, "mm_positions")
    require(len(hashes) == len(positions), "media-pairs")
    require(not (items and hashes), "two-spellings")
    require(len(items) + len(hashes) <= 65_536, "media-count")
    span = ["offset", "length"]
    required = ["identifier", *span]
    media = [read_fields(item, [*required, "legacy_identifier"], required) for item in items]
    for identifier, position in zip(hashes, positions, strict=True):
        media.append(read_fields(position, [*span, "is_embed"], span) | {"identifier": identifier})
    for item in media:
        check_label(item["identifier"])
        if "legacy_identifier" in item:
            check_label(item["legacy_identifier"])
        require(is_integer(item["offset"], 0, U32_MAX), "position")
        require(is_integer(item["length"], 1, U32_MAX), "position")
    return media


def read_lora(value: Any) -> Json:
    given = {"name": value} if isinstance(value, str) else value
    lora = read_fields(given, ["name", "digest", "start"])
    if "digest" in lora:
        check_label(lora["digest"])
    check_label(lora.get("name", ""), may_be_empty="digest" in lora)
    require(is_integer(lora.get("start", 0), 0, U32_MAX), "position")
    return lora


def merge_tags(tags: Json, configs: Json) -> Json:
    from_configs = {
        name.removeprefix(TAG_PREFIX): value
        for name, value in configs.items()
        if name.startswith(TAG_PREFIX)
    }
    for name, value in [*tags.items(), *from_configs.items()]:
        check_label(name)
        require(isinstance(value, str | int | float), "tag-value")
        if isinstance(value, str):
            check_label(value, may_be_empty=True)
        require(encode(value) == encode(tags.get(name, value)), "tag-conflict")
    return tags | from_configs


def read_rows(record: Json) -> list[Any]:
    rows = read_list(record, "embed_rows")
    require(len(rows) <= 2**24, "embeds")
    for _, hidden_size, _ in filter(None, rows):
        require(hidden_size > 0, "embeds")
    return rows if any(rows) else []
