"""Shards and the three stored spellings, from docs/spec/names.md."""

import pickle
import re
import struct
from typing import Any

import cbor2
import xxhash
from blake3 import blake3

from keyengine.schema.reference.chunks import keys
from keyengine.schema.reference.config import read_config
from keyengine.schema.reference.values import Json, Refused, is_integer, require, sha256

NUMBER = "0|[1-9][0-9]{0,4}"
KEY_TEXT = re.compile(
    r"ke2\.(?P<namespace>[0-9a-f]{16})\.(?P<tenant>[0-9a-f]{24}|_)\.(?P<layout>[0-9a-f]{16}|_)\."
    rf"(?P<world_size>{NUMBER})-(?P<worker_id>{NUMBER})-(?P<layer>{NUMBER}|_)-(?P<group>{NUMBER})"
    r"\.(?P<digest>[0-9a-f]{64}|[0-9a-f]{32})"
)
LMCACHE_DTYPES = {
    "float16": "half",
    "float32": "float",
    "float64": "double",
    "float4_e2m1fn": "uint8",
}


def parse_key(text: str) -> Json:
    """The parts of a key's text, with None for `_`."""
    schema = re.match(r"ke([0-9]+)\.", text)
    require(schema is None or schema[1].lstrip("0") == "2", "key-schema")
    match = KEY_TEXT.fullmatch(text)
    if match is None:
        raise Refused("key-text")
    key: Json = {name: None if part == "_" else part for name, part in match.groupdict().items()}
    for name in ("world_size", "worker_id", "layer", "group"):
        key[name] = None if key[name] is None else int(key[name])
    require(is_integer(key["world_size"], 1, 65_535) and is_shard(key), "key-text")
    return key


def is_shard(key: Json) -> bool:
    return (
        is_integer(key["worker_id"], 0, key["world_size"] - 1)
        and (key["layer"] is None or is_integer(key["layer"], 0, 65_535))
        and is_integer(key["group"], 0, 65_535)
    )


def stored_names(
    config: Json, request: Json, shard: Json | None = None, all_shards: bool = False
) -> list[str]:
    chain = [parse_key(text) for _, _, text in keys(config, request)]
    config = read_config(config)
    if config["target"] == "lmcache-mp":
        chain = with_server_hashes(config, chain)
    spell = {"native": native, "lmcache-inprocess": in_process, "lmcache-mp": multiprocess}
    names = []
    for key in chain:
        for chosen in every_shard(config, key["world_size"]) if all_shards else [shard or {}]:
            require(is_shard(key | chosen), "shard")
            names.append(spell[config["target"]](key | chosen | {"dtype": config["kv_dtype"]}))
    return names


def every_shard(config: Json, world_size: int) -> list[Json]:
    return [
        {"worker_id": rank, "layer": layer, "group": group}
        for rank in range(world_size)
        for layer in (range(config["layers"]) if config["layers"] else [None])
        for group in range(config["kv_groups"])
    ]


def head(key: Json, tenant: str | None) -> str:
    return f"ke2.{key['namespace']}.{tenant or '_'}.{key['layout'] or '_'}"


def native(key: Json) -> str:
    layer = "_" if key["layer"] is None else key["layer"]
    shard = f"{key['world_size']}-{key['worker_id']}-{layer}-{key['group']}"
    return f"{head(key, key['tenant'])}.{shard}.{key['digest']}"


def in_process(key: Json) -> str:
    model = head(key, key["tenant"]) + (f".{key['group']}" if key["group"] else "")
    dtype = LMCACHE_DTYPES.get(key["dtype"], key["dtype"].replace("float8_", "fp8_"))
    layer = "" if key["layer"] is None else f"@{key['layer']}"
    number = int(key["digest"], 16)
    return f"{model}@{key['world_size']}@{key['worker_id']}@{number:x}@{dtype}{layer}"


def multiprocess(key: Json) -> str:
    require(key["layer"] is None, "mp-layer")
    ranks = bytes([key["world_size"], key["worker_id"]] * 2).hex()
    tenant = f"@{key['tenant']}" if key["tenant"] else ""
    return f"{head(key, None)}@{ranks}@{key['group']:x}@{key['server_hash']}{tenant}"


def with_server_hashes(config: Json, chain: list[Json]) -> list[Json]:
    legacy = config["legacy"]
    algorithm = legacy["algorithm"] if legacy["path"] == "mp" else "blake3"
    if algorithm == "blake3":
        previous = blake3(bytes(12)).digest()
    else:
        previous = vllm_hash(algorithm, legacy["pythonhashseed"] or "vllm-none-hash")
    result = []
    for key in chain:
        words = [word for [word] in struct.iter_unpack("<I", bytes.fromhex(key["digest"]))]
        carriers = tuple(words[index % len(words)] for index in range(config["chunk_size"]))
        if algorithm == "blake3":
            packed = b"".join(token.to_bytes(4, "big") for token in carriers)
            previous = blake3(previous + packed).digest()
        else:
            previous = vllm_hash(algorithm, (previous, carriers, None))
        result.append(key | {"server_hash": previous.hex()})
    return result


def vllm_hash(algorithm: str, value: Any) -> bytes:
    is_cbor = "cbor" in algorithm
    data = cbor2.dumps(value, canonical=True) if is_cbor else pickle.dumps(value, protocol=5)
    return xxhash.xxh3_128_digest(data) if algorithm.startswith("xxhash") else sha256(data)
