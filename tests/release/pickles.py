"""The objects that a release pickles, and what each must give once it is loaded."""

import base64
import io
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping

from msgspec import Struct

import keyengine
from keyengine import (
    Config,
    ExtraKey,
    IdentityError,
    KeyEngine,
    Keys,
    LegacyKeys,
    LoRA,
    Media,
    PromptEmbeds,
    Request,
    migration,
    wire,
)
from keyengine.adapters import sdk
from keyengine.adapters.transformers import Generation
from keyengine.audit import audit
from keyengine.explain import explain
from keyengine.logs import read_log
from keyengine.stores import Entry, lookup, open_store
from keyengine.testing import Pair
from release import api
from support import ROOT

NATIVE = {"model": "org/vlm", "kv_dtype": "bfloat16", "chunk_size": 8}
DUAL = NATIVE | {
    "revision": "v1",
    "world_size": 2,
    "worker_id": 1,
    "partial_chunks": True,
    "phase": "dual",
    "write_legacy": True,
    "target": "lmcache-inprocess",
    "producers": ["mm_hash", "lora", "cache_salt", "tags", "placeholder_substitution"],
    "namespace": {"rope": {"factor": 2.0}, "patched": True},
    "layout": {"device": "cuda"},
    "producer": {"mm_hash": {"trust_uuids": True}},
    "legacy": {"algorithm": "sha256_cbor", "pythonhashseed": 0, "model": "served"},
}
TOKENS = list(range(1, 21))
IMAGE = Media("content:9f2c", 10, 4, "lora:content:9f2c")
PICTURED = Request(TOKENS, [IMAGE], tags={"team": "red"})
WITH_EVERY_IDENTITY = Request(
    TOKENS,
    mm=[IMAGE, Media("uuid:cat", 16, 2)],
    lora=LoRA("sql", "ab12", start=3),
    cache_salt="acme",
    prompt_embeds=PromptEmbeds((bytes(range(32)), None)),
    tags={"team": "red", "number": 1, "share": 0.5, "is_test": True},
    request_configs={"lmcache.tag.user": "ann", "lmcache.ttl": 60},
    extra={"scale": 2.0},
)
LOG = b"""{"request_id": "one", "tokens": [1, 2, 3, 4, 5, 6, 7, 8, 9], "timestamp": 5.0}
{"tokens": [1, 2, 3, 4, 5, 6, 7, 8], "cache_salt": "acme"}
{"tokens": "none"}
"""
_RECORD = "is a"
# The pickle alone must bring in all that it needs. What was loaded comes back pickled anew.
_FRESH_PROCESS = """
import base64, pickle, sys
assert "keyengine" not in sys.modules
sys.path.append(sys.argv[1])
loaded = pickle.loads(base64.b64decode(sys.stdin.read()))
with open(sys.argv[2], "wb") as file:
    pickle.dump(loaded, file)
"""


class Scale:
    """A plugin. Pickles name it, so it must stay in this module."""

    name = "scale"
    covers = ("extra.scale",)

    def extra_keys(self, request):
        return [ExtraKey(request.extra["scale"], start=8)] if "scale" in request.extra else []


def dual_engine(**changes):
    engine = KeyEngine(DUAL).derive(**changes)
    return engine.derive(legacy={"clean_for": engine.namespace_id})


def _key_objects():
    native, dual = KeyEngine(NATIVE, plugins=[Scale()]), dual_engine()
    for_mp = dual_engine(
        target="lmcache-mp", partial_chunks=False, legacy={"path": "mp", "algorithm": "blake3"}
    )
    keys = native.keys(WITH_EVERY_IDENTITY).for_shard(layer=3)
    return {
        "native engine": KeyEngine(NATIVE),
        "engine with a plugin": native,
        "dual engine": dual,
        "Config": Config.load(DUAL),
        "Request": WITH_EVERY_IDENTITY,
        "Keys": keys,
        "Keys of segments": native.derive(separator=[7]).keys(Request(TOKENS)),
        "CacheEngineKey": keys[1],
        "LegacyKeys": dual.legacy_keys(PICTURED),
        "LegacyKeys of an MP server": for_mp.legacy_keys(Request(TOKENS, cache_salt="acme")),
        "Plan": dual.plan(PICTURED),
        "Plan without legacy keys": dual.plan(Request(TOKENS, lora="sql")),
        "Media": IMAGE,
        "LoRA": WITH_EVERY_IDENTITY.lora,
        "PromptEmbeds": WITH_EVERY_IDENTITY.prompt_embeds,
        "ExtraKey": ExtraKey({"scale": [2.0, b"\x01"]}, 8, 16),
        "IdentityError": IdentityError("the id is a counter", reason="counter_id"),
        "ConfigError": keyengine.ConfigError("a setting is wrong"),
        "Address": sdk.address(KeyEngine(NATIVE | {"target": "lmcache-mp"}), PICTURED),
    }


def _tool_objects():
    engine, log = dual_engine(), list(read_log(io.BytesIO(LOG)))
    explanation = explain(engine, PICTURED, Request(TOKENS))
    return {
        "LogEntry": log[0],
        "LogEntry with an error": log[2],
        "Explanation": explanation,
        "Cause": explanation.causes[0],
        "Audit": audit(engine, log, deployed=1, switch_after=1),
        "Entry": Entry("name", ".data", 3, 5.0, "version", 7),
        "Verdict": migration.Verdict(reason="not_in_log"),
        "Generation": Generation([1, 2], 8),
        "Pair": Pair("cache_salt", Request([1]), Request([1], cache_salt="acme")),
        "MismatchError": wire.MismatchError("the namespaces differ"),
        "Stats": wire.Stats({"lookup": 2}, 2, {"2": 1}, {"2": 8}, {}, 0),
        "WireKeys": wire.WireKeys("prefix", bytes(32), [(0, 8)]),
        "WireRequest": wire.WireRequest(bytes(8), [IMAGE], cache_salt="acme"),
    }


def _migration_objects():
    engine, log = dual_engine(), list(read_log(io.BytesIO(LOG)))
    request = log[0].request
    with tempfile.TemporaryDirectory() as folder, open_store(folder) as store:
        for name in engine.stored_names(engine.legacy_keys(request), all_shards=True):
            store.put(name, b"KV")
        runner = migration.Migration(engine, store)
        return {
            "Hit": lookup(engine, store, engine.plan(request).reads),
            "Report": runner.apply(log[:2]),
            "Status": runner.status(),
            "Verification": runner.verify(),
            "Rollback": runner.rollback(),
        }


def _pinned(objects):
    return {
        name: {"pickle": base64.b64encode(pickle.dumps(value)).decode(), "gives": observe(value)}
        for name, value in objects.items()
    }


def record():
    return _pinned(_key_objects() | _tool_objects() | _migration_objects())


def record_lmcache():
    from keyengine.adapters.lmcache import KeyedTokens

    plan = dual_engine().plan(PICTURED)
    return _pinned({f"schema {keys.schema}": KeyedTokens(TOKENS, keys) for keys in plan.reads})


def load(released):
    return pickle.loads(base64.b64decode(released["pickle"]))


def load_in_a_fresh_process(released, folder):
    program = [sys.executable, "-P", "-c", _FRESH_PROCESS, ROOT / "tests", folder / "again"]
    done = subprocess.run(program, input=released["pickle"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return pickle.loads((folder / "again").read_bytes())


def gives(value, released):
    return _without_growth(observe(value), released["gives"])


def observe(value):
    """All that a program can get from `value`, as JSON."""
    parts = _parts(value)
    if parts is not None:
        return {_RECORD: _public_type(value)} | observe(parts)
    if isinstance(value, Mapping):
        return {name: observe(item) for name, item in value.items()}
    if isinstance(value, list | tuple | memoryview):
        return [observe(item) for item in value]
    return f"0x{value.hex()}" if isinstance(value, bytes) else value


def _parts(value):
    def attributes(*names):
        return {name: getattr(value, name) for name in names}

    if isinstance(value, KeyEngine):
        request = PICTURED.replace(extra={"scale": 2} if "scale" in value.producer_names else {})
        names = [value.stored_names(keys, all_shards=True) for keys in value.plan(request).writes]
        return attributes("config", "namespace_id", "producer_names") | {"names": names}
    if isinstance(value, Request):
        identity = ("mm", "lora", "cache_salt", "prompt_embeds", "tags", "request_configs", "extra")
        keys = KeyEngine(NATIVE, plugins=[Scale()]).keys(value)
        return attributes("tokens", *identity) | {"keys": keys.texts()}
    if isinstance(value, Keys | LegacyKeys):
        own = ("digests", "scope") if isinstance(value, Keys) else ("hashes", "packed_tokens")
        texts = {"texts": list(map(str, value)), "on rank 0": value.for_shard(0).texts()}
        return attributes("schema", "spans", *own) | texts
    if isinstance(value, Exception):
        return {"message": str(value), "reason": getattr(value, "reason", None)}
    if isinstance(value, keyengine.CacheEngineKey):
        return attributes("scope", "digest") | {"text": str(value)}
    if isinstance(value, Struct):
        return attributes(*value.__struct_fields__)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return attributes(*value._fields)
    if type(value).__name__ == "KeyedTokens":
        names = {"names": _lmcache_names(value), "names when cut": _lmcache_names(value[:9])}
        return {"tokens": list(value)} | names
    return None


def _public_type(value):
    """None for a private class, which may be renamed."""
    names = [name for name in api.exported(api.MODULES) if api.resolve(name) is type(value)]
    return names[0] if names else None


def _lmcache_names(tokens):
    import torch
    from lmcache.inprocess.v1.config import LMCacheEngineConfig
    from lmcache.inprocess.v1.metadata import LMCacheMetadata

    from keyengine.adapters.lmcache import KeyEngineTokenDatabase

    config = LMCacheEngineConfig.from_defaults(chunk_size=8, save_unfull_chunk=True)
    metadata = LMCacheMetadata("served", 2, 2, 1, 1, torch.bfloat16, (2, 2, 8, 1, 8))
    database = KeyEngineTokenDatabase(dual_engine(), config, metadata)
    return [[start, end, key.to_string()] for start, end, key in database.process_tokens(tokens)]


def _without_growth(current, released):
    """`current` less the fields, and the public names, that its objects have gained since."""
    if isinstance(current, list) and isinstance(released, list) and len(current) == len(released):
        return list(map(_without_growth, current, released))
    if not (isinstance(current, dict) and isinstance(released, dict)):
        return current
    if _RECORD in released:
        current = {name: item for name, item in current.items() if name in released}
        if released[_RECORD] is None:
            current[_RECORD] = None
    return {name: _without_growth(item, released.get(name)) for name, item in current.items()}
