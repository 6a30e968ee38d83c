"""A config and its namespace, from docs/spec/config.md."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from keyengine.schema.reference.values import (
    I64_MAX,
    U32_MAX,
    Json,
    check_label,
    encode,
    is_integer,
    is_list,
    require,
    sha256,
)

Takes = Callable[[Any], bool]


class Setting(NamedTuple):
    takes: Takes
    default: Any = None


def integer(least: int, most: float) -> Takes:
    return lambda value: is_integer(value, least, most)


def of_type(*kinds: type) -> Takes:
    return lambda value: type(value) in kinds


def one_of(*choices: str) -> Takes:
    return lambda value: value in choices


def list_of(takes: Takes, least: int = 0) -> Takes:
    return lambda value: is_list(value) and len(value) >= least and all(map(takes, value))


def or_null(takes: Takes) -> Takes:
    return lambda value: value is None or takes(value)


def is_kept(value: object) -> bool:
    return value in ("all", "state") or is_integer(value, 1, I64_MAX)


def is_map_of_maps(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(item, dict) for item in value.values())


DEFAULT_PRODUCERS = ["mm_hash", "lora", "cache_salt", "prompt_embeds", "tags"]
OPTIONS: dict[str, dict[str, Takes]] = {
    "mm_hash": {
        "trust_uuids": of_type(bool),
        "engine": or_null(lambda value: isinstance(value, str) and value != ""),
    },
    "lora": {"require_digest": of_type(bool)},
}
SETTINGS = {
    "model": Setting(of_type(str)),
    "kv_dtype": Setting(of_type(str)),
    "revision": Setting(or_null(of_type(str))),
    "chunk_size": Setting(integer(1, I64_MAX), 256),
    "lookahead": Setting(integer(0, 2**24), 0),
    "separator": Setting(or_null(list_of(integer(0, U32_MAX), least=1))),
    "hash": Setting(one_of("sha256", "xxh3_128"), "sha256"),
    "namespace": Setting(of_type(dict), {}),
    "layout": Setting(of_type(dict), {}),
    "world_size": Setting(integer(1, 65_535), 1),
    "worker_id": Setting(integer(0, math.inf), 0),
    "mla": Setting(of_type(bool), False),
    "target": Setting(one_of("native", "lmcache-inprocess", "lmcache-mp"), "native"),
    "layers": Setting(or_null(integer(1, 65_535))),
    "kv_groups": Setting(integer(1, 65_535), 1),
    "kv_group_keeps": Setting(list_of(is_kept), []),
    "partial_chunks": Setting(of_type(bool), False),
    "trusted_clients": Setting(of_type(bool), False),
    "placeholder_token_ids": Setting(list_of(integer(0, U32_MAX)), []),
    "producers": Setting(list_of(of_type(str)), DEFAULT_PRODUCERS),
    "producer": Setting(is_map_of_maps, {}),
    "waive": Setting(list_of(of_type(str)), []),
    "portable": Setting(of_type(bool), False),
    "phase": Setting(one_of("legacy", "dual", "native"), "native"),
    "write_legacy": Setting(of_type(bool), False),
    "legacy": Setting(of_type(dict), {}),
}
LEGACY_SETTINGS = {
    "path": Setting(one_of("inprocess", "mp"), "inprocess"),
    "schema": Setting(integer(0, 1), 1),
    "algorithm": Setting(or_null(of_type(str))),
    "vllm": Setting(of_type(bool), True),
    "pythonhashseed": Setting(or_null(of_type(str, int))),
    "model": Setting(or_null(of_type(str))),
    "clean_for": Setting(or_null(of_type(str))),
    "dtype": Setting(or_null(of_type(str))),
    "layer_order": Setting(or_null(one_of("model", "groups"))),
}
ALGORITHMS = ["builtin", "sha256", "sha256_cbor", "sha256_cbor_64bit", "xxhash", "xxhash_cbor"]
# The first of each row is the canonical name.
DTYPES = [
    ["bfloat16", "bf16"],
    ["float16", "half", "fp16", "f16"],
    ["float32", "float", "fp32", "f32"],
    ["float64", "double", "fp64", "f64"],
    ["float8_e4m3fn", "fp8", "fp8_e4m3", "fp8_e4m3fn", "float8_e4m3"],
    ["float8_e4m3fnuz", "fp8_e4m3fnuz"],
    ["float8_e5m2", "fp8_e5m2"],
    ["float8_e5m2fnuz", "fp8_e5m2fnuz"],
    ["float4_e2m1fn", "fp4_e2m1", "float4_e2m1fn_x2"],
    *([name] for name in ("int8", "uint8", "int16", "int32", "int64")),
]


def read_config(given: Json) -> Json:
    """Every setting, checked, with its default and in its canonical spelling."""
    config = with_defaults(given, SETTINGS)
    require("model" in given and "kv_dtype" in given, "setting-missing")
    check_label(config["model"])
    check_label(config["revision"] or "", may_be_empty=True)
    encode(config["namespace"])
    encode(config["layout"])
    config["revision"] = config["revision"] or None
    config["kv_dtype"] = canonical_dtype(config["kv_dtype"])
    config["legacy"] = read_legacy(config["legacy"])
    check_combinations(config)
    check_producers(config)
    check_migration(config)
    return config


def with_defaults(given: Json, settings: dict[str, Setting]) -> Json:
    for name, value in given.items():
        require(name in settings, "setting-unknown")
        require(settings[name].takes(value), "setting-value")
    return {name: given.get(name, setting.default) for name, setting in settings.items()}


def canonical_dtype(spelling: str) -> str:
    name = spelling.strip().lower().removeprefix("torch.")
    found = [row[0] for row in DTYPES if name in row]
    require(found, "dtype")
    return found[0]


def check_combinations(config: Json) -> None:
    keeps = config["kv_group_keeps"]
    has_whole_chunks = not config["partial_chunks"] and config["separator"] is None
    require(config["hash"] == "sha256" or config["trusted_clients"], "weak-hash")
    require(config["worker_id"] < config["world_size"], "rank")
    require(len(keeps) in (0, config["kv_groups"]), "group-count")
    require(has_whole_chunks or all(kept == "all" for kept in keeps), "group-window")
    if config["target"] == "lmcache-mp":
        require(8 <= config["chunk_size"] <= 2**24, "mp-chunk-size")
        require(has_whole_chunks and config["layers"] is None, "mp-whole-chunks")
        require(config["world_size"] <= 255, "mp-ranks")


def check_producers(config: Json) -> None:
    listed = config["producers"]
    require(set(listed) <= {*DEFAULT_PRODUCERS, "placeholder_substitution"}, "producer-unknown")
    require(len(set(listed)) == len(listed), "producer-twice")
    for producer, options in config["producer"].items():
        require(producer in listed, "producer-option")
        for option, value in options.items():
            takes = OPTIONS.get(producer, {}).get(option)
            require(takes and takes(value), "producer-option")
            if isinstance(value, str):
                check_label(value)


def read_legacy(given: Json) -> Json:
    legacy = with_defaults(given, LEGACY_SETTINGS)
    default = "blake3" if legacy["path"] == "mp" else "builtin"
    if legacy["algorithm"] is None:
        legacy["algorithm"] = default
    require(legacy["algorithm"] in (default, *ALGORITHMS), "legacy-algorithm")
    if legacy["pythonhashseed"] is not None:
        seed = legacy["pythonhashseed"] = str(legacy["pythonhashseed"])
        is_number = re.fullmatch("[0-9]{1,10}", seed) and int(seed) <= U32_MAX
        require(is_number or seed == "random", "legacy-seed")
    if legacy["dtype"] is not None:
        canonical_dtype(legacy["dtype"])
    return legacy


def check_migration(config: Json) -> None:
    legacy = config["legacy"]
    phase = config["phase"]
    if legacy["path"] == "mp":
        require(phase == "native" or config["layers"] is None, "legacy-layers")
    else:
        require(phase == "native" or config["kv_groups"] == 1, "legacy-groups")
    require(phase != "native" or not config["write_legacy"], "write-legacy")
    is_read = phase == "legacy" or (phase == "dual" and legacy["clean_for"] == namespace_id(config))
    if is_read or (legacy["path"] == "mp" and config["target"] == "lmcache-mp"):
        require(not was_random(legacy), "legacy-random")


def was_random(legacy: Json) -> bool:
    is_mp: bool = legacy["path"] == "mp"
    if legacy["algorithm"] == "blake3":
        return False
    if not legacy["vllm"]:
        return is_mp
    if legacy["algorithm"] == "builtin":
        return is_mp or legacy["pythonhashseed"] in (None, "random")
    return legacy["algorithm"] in ("xxhash", "xxhash_cbor") and legacy["pythonhashseed"] is None


def namespace_bytes(config: Json) -> bytes:
    names = ["hash", "model", "revision", "kv_dtype", "chunk_size", "separator", "lookahead"]
    fixed = ["keyengine/2/root", *(config[name] for name in names)]
    return encode(fixed) + encode(config["namespace"])


def namespace_id(config: Json) -> str:
    return sha256(namespace_bytes(config)).hex()[:16]
