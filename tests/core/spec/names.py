"""Dtypes, shards, the stored spellings and keys' texts: what they give, and what is refused."""

from itertools import count

from core.spec.notation import Case, Refusal, keying
from keyengine.schema import reference
from keyengine.schema.reference.config import DTYPES

TARGETS = ("native", "lmcache-inprocess", "lmcache-mp")
SHARDED = {"world_size": 12, "worker_id": 11, "layout": {"order": "NHD"}}
HEAD = f"ke2.{'0a' * 8}.{'1b' * 12}.{'2c' * 8}"
DIGEST = "3d" * 32


def naming(target, settings=None, **fields):
    config = {"target": target, "chunk_size": 8} | (settings or {})
    return keying(config, **({"tokens": list(range(2 * config["chunk_size"]))} | fields))


def text(shard="2-1-_-0", head=HEAD, digest=DIGEST):
    return {"text": f"{head}.{shard}.{digest}"}


def dtypes():
    odd = ["BF16", "torch.bfloat16", "Torch.Half", " fp8\t\n", "\u00a0int8\u3000", "\x1fuint8"]
    for spelling in [*(name for row in DTYPES for name in row), *odd]:
        settings = {"kv_dtype": spelling, "target": "lmcache-inprocess"}
        yield Case(ascii(spelling), "names", keying(settings))


def with_leading_zeros(target):
    """An input whose first chunk has a digest, or on MP a hash, that starts with a zero byte."""
    for first in count():
        given = naming(target, tokens=[first] * 8)
        config = given["config"] | ({} if target == "lmcache-mp" else {"target": "native"})
        [name] = reference.stored_names(config, given["request"])
        if name[-64:].startswith("00"):
            return given


def stored():
    xxh3 = {"hash": "xxh3_128", "trusted_clients": True}
    for target in TARGETS:
        inputs = {
            "plain": naming(target),
            "salt, layout and rank": naming(target, SHARDED, cache_salt="acme"),
            "mla": naming(target, SHARDED | {"mla": True}),
            "another rank": naming(target, SHARDED, shard={"worker_id": 10}),
            "group 26": naming(target, shard={"group": 26}, cache_salt="acme"),
            "xxh3_128": naming(target, xxh3),
            "chunks of 13": naming(target, {"chunk_size": 13}),
            "lookahead": naming(target, {"lookahead": 1}),
            "leading zeros": with_leading_zeros(target),
            "all ranks and groups": naming(
                target, {"world_size": 2, "kv_groups": 2}, all_shards=True
            ),
            "all shards under mla": naming(target, SHARDED | {"mla": True}, all_shards=True),
        }
        if target != "lmcache-mp":
            layered = {"world_size": 2, "layers": 2, "kv_groups": 2}
            inputs["layers set, none chosen"] = naming(target, layered)
            inputs["layer 0"] = naming(target, layered, shard={"layer": 0})
            inputs["layer 31, group 10"] = naming(target, shard={"layer": 31, "group": 10})
            inputs["all ranks, layers and groups"] = naming(target, layered, all_shards=True)
        for name, given in inputs.items():
            yield Case(f"{target}: {name}", "names", given)
    for algorithm, seed in [
        ("blake3", 7),
        ("sha256_cbor", None),
        ("sha256_cbor_64bit", 7),
        ("xxhash_cbor", "0"),
        ("sha256", None),
        ("xxhash", 7),
    ]:
        legacy = {"path": "mp", "algorithm": algorithm, "pythonhashseed": seed}
        optional = "pickle" if algorithm in ("sha256", "xxhash") else "migration"
        given = naming("lmcache-mp", {"legacy": legacy})
        yield Case(f"lmcache-mp: a server with {algorithm}", "names", given, optional)
    elsewhere = naming("lmcache-mp", {"legacy": {"algorithm": "sha256_cbor"}})
    yield Case("lmcache-mp: an in-process algorithm", "names", elsewhere, "migration")
    yield Case("a text with every part", "parse", text("12-11-31-10"))
    yield Case("a text with layer 0", "parse", text("1-0-0-0"))
    yield Case("the shortest text", "parse", text("1-0-_-0", f"ke2.{'0' * 16}._._", "0" * 32))


def refusals():
    for part, refused, accepted, settings in [
        ("worker_id", 12, 11, SHARDED),
        ("worker_id", -1, 0, SHARDED),
        ("worker_id", 1, 0, SHARDED | {"mla": True}),
        *((part, 65_536, 65_535, {}) for part in ("layer", "group")),
        *((part, -1, 0, {}) for part in ("layer", "group")),
        ("layer", 1.0, 1, {}),
    ]:
        inputs = (naming("native", settings, shard={part: n}) for n in (refused, accepted))
        name = f"a shard's {part} {refused}{' with mla' * ('mla' in settings)}"
        yield Refusal("shard", name, "names", *inputs)
    layer = (naming(target, shard={"layer": 0}) for target in ("lmcache-mp", "lmcache-inprocess"))
    yield Refusal("mp-layer", "a layer on MP", "names", *layer)
    for name, refused, accepted in [
        ("world size 0", text("0-0-_-0"), text("1-0-_-0")),
        ("world size 65,536", text("65536-0-_-0"), text("65535-65534-65535-65535")),
        ("rank 2 of 2", text("2-2-_-0"), text()),
        ("layer 65,536", text("2-1-65536-0"), text("2-1-65535-0")),
        ("group 65,536", text("2-1-_-65536"), text("2-1-_-65535")),
        ("no group", text("2-1-_-_"), text()),
        ("a leading zero", text("2-01-_-0"), text()),
        ("upper case", text(digest=DIGEST.upper()), text()),
        ("a newline after it", text(digest=DIGEST + "\n"), text()),
        ("a digest of 48 digits", text(digest=DIGEST[:48]), text(digest=DIGEST[:32])),
        ("a short namespace", text(head="ke2.0a._._"), text()),
        ("LMCache's name", {"text": "org/vlm@1@0@3d@half"}, text()),
    ]:
        yield Refusal("key-text", f"a text: {name}", "parse", refused, accepted)
    later = text(head=HEAD.replace("ke2", "ke3"))
    yield Refusal("key-schema", "a text of schema 3", "parse", later, text())
