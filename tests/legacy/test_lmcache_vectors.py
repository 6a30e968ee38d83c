"""Schemas 0 and 1 against what real LMCache produced."""

import json

import pytest

from keyengine import Media, Request
from keyengine.legacy import lmcache_names
from keyengine.legacy.lmcache_names import LMCacheScope
from keyengine.stores import open_store
from keyengine.stores.directory_names import file_name
from support import ROOT, json_lines, make_engine, run_cli, write_config, write_log

VECTORS = ROOT / "tests/data/lmcache-vectors"


def load(name):
    return json.loads((VECTORS / f"{name}.json").read_text())


def profiles(name):
    vectors = load(name)
    return [
        pytest.param(vectors["cases"], p, id=f"{p['algorithm']}-{p['vllm']}-{p['pythonhashseed']}")
        for p in vectors["profiles"]
    ]


def settings_for(case, profile, path):
    seed = profile["pythonhashseed"]
    return {
        "model": case["model"],
        "kv_dtype": case.get("dtype", "bfloat16"),
        "chunk_size": case.get("chunk_size", 256),
        "partial_chunks": case.get("save_unfull_chunk", False),
        "world_size": case["world_size"],
        "worker_id": case["worker_id"] or 0,
        "mla": case.get("use_mla", False),
        **({"separator": case["separator"]} if "separator" in case else {}),
        "legacy": {
            "path": path,
            "schema": 0 if case["mm_mode"] == "int16" else 1,
            "algorithm": profile["algorithm"],
            "vllm": profile["vllm"] is not None,
            "pythonhashseed": None if seed == "any" else seed,
        },
    }


def legacy_keys(case, profile, path):
    request = Request(
        case["tokens"],
        mm=[] if case["mm_mode"] == "none" else [Media(**item) for item in case["mm"]],
        cache_salt=case.get("cache_salt"),
        request_configs=case.get("request_configs"),
    )
    return make_engine(**settings_for(case, profile, path)).legacy_keys(request)


@pytest.mark.parametrize(
    ("cases", "profile"), profiles("inprocess_chunked") + profiles("inprocess_segment")
)
def test_in_process_keys(cases, profile):
    for case in cases:
        keys = legacy_keys(case, profile, "inprocess")
        rows = [[*span, key] for span, key in zip(keys.spans, keys, strict=True)]
        unmasked = [row for row in rows if row[0] >= case["masked_prefix"]]
        assert unmasked == profile["results"][case["name"]], case["name"]


@pytest.mark.parametrize(("cases", "profile"), profiles("mp_keys"))
def test_mp_hashes_and_files(cases, profile):
    for case in cases:
        keys, expected = legacy_keys(case, profile, "mp"), profile["results"][case["name"]]
        assert [digest.hex() for digest in keys.hashes] == expected["chunk_hashes"], case["name"]
        if profile["algorithm"] == "blake3":
            ranks = range(case["world_size"]) if case["worker_id"] is None else [case["worker_id"]]
            shards = [keys.for_shard(rank, group=case["object_group"]) for rank in ranks]
            files = [file_name(key, ".data") for row in zip(*shards, strict=True) for key in row]
            assert files == expected["fs_files"], case["name"]


@pytest.mark.parametrize("row", load("names")["inprocess"], ids=lambda row: ascii(row["key"]))
def test_in_process_names(row):
    settings = {name: row[name] for name in ("model", "world_size", "worker_id")}
    engine = make_engine(**settings, kv_dtype=row["dtype"], legacy={"vllm": False})
    keys = engine.legacy_keys(Request([], request_configs=row["request_configs"]))
    scope, chunk_hash = keys.for_shard(layer=row["layer"]).scope, int(row["chunk_hash"])
    assert scope.spell(chunk_hash) == row["key"]
    assert lmcache_names.parse(row["key"]) == (scope, chunk_hash)
    assert file_name(row["key"], ".data") == row["fs"]
    assert file_name(row["key"], ".pt") == row["local_disk"]


@pytest.mark.parametrize("row", load("names")["mp"], ids=lambda row: ascii(row["key"]))
def test_mp_names(row, tmp_path):
    salt = f"@{row['cache_salt']}" if row["cache_salt"] else ""
    ranks, chunk_hash = (row["world_size"], row["worker_id"]), bytes.fromhex(row["chunk_hash"])
    scope = LMCacheScope(row["model"], *ranks, group=row["object_group"], suffix=salt)
    assert scope.spell(chunk_hash) == row["key"]
    assert lmcache_names.parse(row["key"]) == (scope, chunk_hash)
    (tmp_path / row["fs"]).write_bytes(b"kv")
    assert [entry.name for entry, _ in open_store(tmp_path).scan()] == [row["key"]]


@pytest.mark.parametrize("kernel", ["", "python"])
@pytest.mark.parametrize("hash_seed", ["0", "777", "random"])
def test_the_command_ignores_this_process_s_hash_seed(hash_seed, kernel, tmp_path):
    vectors = load("inprocess_chunked")
    profile = next(p for p in vectors["profiles"] if p["none_hash"].startswith("-"))
    cases = {case["name"]: case for case in vectors["cases"]}
    config = write_config(tmp_path / "c.toml", settings_for(cases["image A"], profile, "inprocess"))
    log = write_log(tmp_path / "log", [{k: cases["image A"][k] for k in ("tokens", "mm")}])
    for schema, name in ((1, "image A"), (0, "image A 16-bit")):
        arguments = ["keys", log, "--config", config, "--schema", schema, "--json"]
        env = {"PYTHONHASHSEED": hash_seed, "KEYENGINE_KERNEL": kernel}
        [answer] = json_lines(run_cli(*arguments, env=env).stdout)
        assert [list(row.values()) for row in answer["keys"]] == profile["results"][name]
