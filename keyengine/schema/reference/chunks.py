"""Extra keys, chunks and digests, from docs/spec.md."""

import struct
from collections.abc import Iterable
from typing import Any

import xxhash

from keyengine.schema.reference.config import namespace_bytes, namespace_id, read_config
from keyengine.schema.reference.identity import check_identity
from keyengine.schema.reference.request import read_request
from keyengine.schema.reference.values import U32_MAX, Json, encode, is_integer, require, sha256

ExtraKey = tuple[str, Any, int, int | None]  # producer, value, start, end


def built_in_extra_keys(request: Json, engine: str | None = None) -> list[ExtraKey]:
    found: list[ExtraKey] = []
    for item in request.get("mm") or []:
        offset = item["offset"]
        value = item["identifier"] if engine is None else [engine, item["identifier"]]
        found.append(("mm_hash", value, offset, offset + item["length"]))
    if lora := request.get("lora"):
        value = ["digest", lora["digest"]] if lora.get("digest") else ["name", lora["name"]]
        found.append(("lora", value, lora.get("start", 0), None))
    if request.get("cache_salt"):
        found.append(("cache_salt", request["cache_salt"], 0, None))
    for position, row in enumerate(request.get("embed_rows") or []):
        if row is not None:
            dtype, hidden_size, data = row
            digest = sha256(encode(["keyengine/2/row", dtype, hidden_size]) + data)
            found.append(("prompt_embeds", digest, position, position + 1))
    if request.get("tags"):
        found.append(("tags", request["tags"], 0, None))
    return found


def checked_plugin_key(key: ExtraKey) -> ExtraKey:
    _, value, start, end = key
    require(is_integer(start, 0, U32_MAX), "extra-key-span")
    require(end is None or is_integer(end, start + 1, 2**33), "extra-key-span")
    encode(value)
    return key


def spans(config: Json, tokens: list[int]) -> list[tuple[int, int]]:
    separator = list(config["separator"] or [])
    size = config["chunk_size"]
    found = []
    if separator:
        start = at = 0
        while at < len(tokens):
            if tokens[at : at + len(separator)] == separator:
                found.append((start, at))
                start = at = at + len(separator)
            else:
                at += 1
        found.append((start, len(tokens)))
    else:
        for start in range(0, len(tokens), size):
            if start + size <= len(tokens) or config["partial_chunks"]:
                found.append((start, min(start + size, len(tokens))))
    return [(s, e) for s, e in found if s < e and e + config["lookahead"] <= len(tokens)]


def prefix(config: Json, request: Json) -> str:
    tenant = "_"
    layout = "_"
    if request["cache_salt"]:
        tenant = sha256(encode(["keyengine/2/tenant", request["cache_salt"]])).hex()[:24]
    if config["layout"]:
        layout = sha256(encode("keyengine/2/layout") + encode(config["layout"])).hex()[:16]
    ranks = "1-0" if config["mla"] else f"{config['world_size']}-{config['worker_id']}"
    return f"ke2.{namespace_id(config)}.{tenant}.{layout}.{ranks}-_-0."


def record(key: ExtraKey, chunk_start: int) -> bytes:
    producer, value, start, end = key
    offset = start - chunk_start
    span = [max(offset, 0), None] if end is None else [offset, end - start]
    # The record's own list does not count towards the value's depth.
    return encode([producer, value, *span], depth=0)


def keys(
    config: Json, request: Json, plugin_keys: Iterable[ExtraKey] = ()
) -> list[tuple[int, int, str]]:
    """(start, end, text) for each key of the request."""
    config = read_config(config)
    request = read_request(request)
    check_identity(config, request)
    digest = sha256 if config["hash"] == "sha256" else xxhash.xxh3_128_digest
    engine = config["producer"].get("mm_hash", {}).get("engine")
    extra_keys = [*built_in_extra_keys(request, engine), *map(checked_plugin_key, plugin_keys)]
    is_chained = config["separator"] is None
    parent = digest(namespace_bytes(config))
    head = prefix(config, request)
    already_bound: set[int] = set()
    repeated_bytes = 0
    result: list[tuple[int, int, str]] = []
    for start, end in spans(config, request["tokens"]):
        window_end = end + config["lookahead"]
        records = []
        for index, extra_key in enumerate(extra_keys):
            _, _, first, last = extra_key
            touches = first < window_end and (last is None or last > start)
            if not touches or (is_chained and index in already_bound):
                continue
            records.append(record(extra_key, start))
            if index in already_bound:
                repeated_bytes += max(len(records[-1]), 512)
            already_bound.add(index)
        require(repeated_bytes <= 2**26 + 2**14 * (len(result) + 1), "repeats")
        window = request["tokens"][start:window_end]
        leaf = digest(struct.Struct(f"<{len(window)}I").pack(*window))
        key = digest(parent + leaf + b"".join(sorted(records)))
        result.append((start, end, head + key.hex()))
        if is_chained:
            parent = key
    return result
