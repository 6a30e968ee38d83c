"""Schema 2, written plainly from docs/spec.md. It is the judge of the fast path.

It shares no code with the rest of the package and checks no input. A config and a request are
dicts in the shape of a config file and of a log line, with `kv_dtype` in its canonical spelling.
An embedding prompt is `embed_rows`: for each position, None or (dtype, hidden size, bytes).
"""

import hashlib
import struct
from collections.abc import Iterable
from typing import Any

import xxhash

Json = dict[str, Any]
ExtraKey = tuple[str, Any, int, int | None]  # producer, value, start, end


def encode(value: Any) -> bytes:
    if value is None:
        return b"n"
    if value is True:
        return b"t"
    if value is False:
        return b"f"
    if isinstance(value, int):
        return b"i" + value.to_bytes(8, "little", signed=True)
    if isinstance(value, float):
        return b"d" + struct.pack("<d", value)
    if isinstance(value, str):
        return b"s" + u32(len(value.encode())) + value.encode()
    if isinstance(value, bytes):
        return b"b" + u32(len(value)) + value
    if isinstance(value, dict):
        pairs = sorted(encode(name) + encode(item) for name, item in value.items())
        return b"m" + u32(len(value)) + b"".join(pairs)
    return b"l" + u32(len(value)) + b"".join(encode(item) for item in value)


def u32(number: int) -> bytes:
    return number.to_bytes(4, "little")


def sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def namespace_bytes(config: Json) -> bytes:
    fixed = [
        "keyengine/2/root",
        config.get("hash", "sha256"),
        config["model"],
        config.get("revision") or None,
        config["kv_dtype"],
        config.get("chunk_size", 256),
        config.get("separator"),
        config.get("lookahead", 0),
    ]
    return encode(fixed) + encode(config.get("namespace", {}))


def built_in_extra_keys(request: Json) -> list[ExtraKey]:
    found: list[ExtraKey] = []
    for item in request.get("mm") or []:
        offset = item["offset"]
        found.append(("mm_hash", item["identifier"], offset, offset + item["length"]))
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


def spans(config: Json, tokens: list[int]) -> list[tuple[int, int]]:
    separator = config.get("separator")
    size = config.get("chunk_size", 256)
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
            if start + size <= len(tokens) or config.get("partial_chunks"):
                found.append((start, min(start + size, len(tokens))))
    return [(s, e) for s, e in found if s < e and e + config.get("lookahead", 0) <= len(tokens)]


def prefix(config: Json, request: Json) -> str:
    namespace = sha256(namespace_bytes(config)).hex()[:16]
    tenant = "_"
    layout = "_"
    if request.get("cache_salt"):
        tenant = sha256(encode(["keyengine/2/tenant", request["cache_salt"]])).hex()[:24]
    if config.get("layout"):
        layout = sha256(encode("keyengine/2/layout") + encode(config["layout"])).hex()[:16]
    ranks = (
        "1-0"
        if config.get("mla")
        else f"{config.get('world_size', 1)}-{config.get('worker_id', 0)}"
    )
    return f"ke2.{namespace}.{tenant}.{layout}.{ranks}-_-0."


def keys(
    config: Json, request: Json, plugin_keys: Iterable[ExtraKey] = ()
) -> list[tuple[int, int, str]]:
    """(start, end, text) for each key of the request."""
    digest = sha256 if config.get("hash", "sha256") == "sha256" else xxhash.xxh3_128_digest
    extra_keys = [*built_in_extra_keys(request), *plugin_keys]
    tokens = list(request["tokens"])
    is_chained = not config.get("separator")
    parent = digest(namespace_bytes(config))
    already_bound: set[int] = set()
    result = []
    for start, end in spans(config, tokens):
        window_end = end + config.get("lookahead", 0)
        records = []
        for index, (producer, value, first, last) in enumerate(extra_keys):
            touches = first < window_end and (last is None or last > start)
            if not touches or index in already_bound:
                continue
            if last is None:
                records.append(encode([producer, value, max(first - start, 0), None]))
            else:
                records.append(encode([producer, value, first - start, last - first]))
            if is_chained:
                already_bound.add(index)
        leaf = digest(b"".join(u32(token) for token in tokens[start:window_end]))
        key = digest(parent + leaf + b"".join(sorted(records)))
        result.append((start, end, prefix(config, request) + key.hex()))
        if is_chained:
            parent = key
    return result
