"""The four stores that real LMCache wrote. Their manifests say whose bytes each entry holds."""

import hashlib
import json
import shutil

import pytest

from keyengine import KeyEngine
from keyengine.logs import read_log
from keyengine.stores import open_store
from support import ROOT, json_lines, run_cli, write_config

STORES = sorted((ROOT / "tests/data/lmcache-vectors").glob("store-*"))


def settings_of(folder):
    made = json.loads((folder / "manifest.json").read_text())["config"]
    legacy = {
        "path": "mp" if made["backend"] == "mp-fs" else "inprocess",
        "algorithm": made["algorithm"],
        "vllm": made["vllm"] is not None,
        "pythonhashseed": made["pythonhashseed"],
    }
    return {"model": made["model"], "kv_dtype": made["dtype"], "chunk_size": 8, "legacy": legacy}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("vouch", ["trust-log", "clean_for", "nothing"])
@pytest.mark.parametrize("target", ["native", "lmcache"])
@pytest.mark.parametrize("source", STORES, ids=lambda folder: folder.name)
def test_exactly_the_safe_entries_are_promoted(source, target, vouch, tmp_path):
    data, log = shutil.copytree(source / "data", tmp_path / "data"), source / "requests.jsonl"
    settings = settings_of(source)
    path = settings["legacy"]["path"]
    settings["target"] = target if target == "native" else f"lmcache-{path}"
    engine = KeyEngine(settings)
    if vouch == "clean_for":
        settings["legacy"]["clean_for"] = engine.namespace_id
    common = ["--config", write_config(tmp_path / "config", settings), "--store", data, "--json"]
    arguments = [*common, "--log", log, *(["--trust-log"] if vouch == "trust-log" else [])]

    before = files(data)
    planned = json.loads(run_cli("migrate", "plan", *arguments).stdout)
    assert files(data) == before
    assert json.loads(run_cli("migrate", "apply", *arguments).stdout) == planned | {"applied": True}
    assert before.items() <= files(data).items()

    requests = {entry.request_id: entry.request for entry in read_log(log)}
    expected = {}
    for entry in json.loads((source / "manifest.json").read_text())["entries"]:
        writers = [requests[name] for name in entry["addressed_by"]]
        names = {engine.stored_names(engine.keys(each))[entry["chunk_index"]] for each in writers}
        plain = any(
            not each.lora and not (each.tags if path == "mp" else each.cache_salt)
            for each in writers
        )
        if len(names) == 1 and (vouch == "trust-log" or (vouch == "clean_for" and plain)):
            expected[names.pop()] = entry["sha256"]
    store = open_store(data)
    promoted = {
        e.name: hashlib.sha256(store.read(e)).hexdigest() for e, n in store.scan() if n.schema == 2
    }
    assert promoted == expected and bool(expected) == (vouch != "nothing")
    assert planned["promoted"]["entries"] == len(expected)
    assert planned["skipped"]["not_in_log"]["entries"] == 2
    assert planned["skipped"]["ambiguous_writer"]["entries"] == (2 if path == "mp" else 4)
    tallies = [planned["promoted"], *planned["skipped"].values()]
    assert sum(tally["bytes"] for tally in tallies) == sum(map(len, before.values()))

    for answer in json_lines(run_cli("lookup", log, *common).stdout):
        names = engine.stored_names(engine.keys(requests[answer["request_id"]]))
        assert answer["hit_tokens"] == 8 * sum(name in expected for name in names)


@pytest.mark.parametrize(
    ("store", "wrong", "found"),
    [
        ("store-fs-sha256_cbor", {"legacy": {"vllm": False}}, 'legacy.algorithm = "sha256_cbor"'),
        ("store-fs-builtin", {"chunk_size": 4}, "chunk_size = 8"),
        ("store-fs-builtin", {"model": "typo"}, 'legacy.model = "Qwen/Qwen2.5-VL-7B-Instruct"'),
        ("store-mp-fs-blake3", {"legacy": {"vllm": False}}, 'legacy.path = "mp"'),
    ],
)
def test_a_wrong_profile_is_named_with_the_right_one(store, wrong, found, tmp_path):
    folder = STORES[0].with_name(store)
    config = write_config(tmp_path / "config", settings_of(folder) | wrong)
    arguments = ["--config", config, "--store", folder / "data", "--log", folder / "requests.jsonl"]
    printed = run_cli("migrate", "plan", *arguments).stdout
    assert "the legacy profile is probably wrong" in printed and found in printed
