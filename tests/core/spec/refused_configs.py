"""Configs that are refused, each beside one that is not."""

from core.spec.notation import LONE_SURROGATE, Refusal, keying, nest, repeat, without
from keyengine.schema.reference.config import namespace_id, read_config

MP = {"target": "lmcache-mp", "chunk_size": 8}
EIGHT = list(range(8))


def pair(rule, name, refused, accepted, under=None, optional=None):
    shared = under or {}
    tokens = {"tokens": EIGHT} if "lmcache-mp" in str([shared, refused]) else {}
    inputs = [keying(shared | settings, **tokens) for settings in (refused, accepted)]
    return Refusal(rule, name, "keys", *inputs, optional)


def value(setting, what, refused, accepted, under=None, rule="setting-value"):
    optional = "migration" if setting in ("phase", "write_legacy", "legacy") else None
    name = f"{setting}: {what}"
    return pair(rule, name, {setting: refused}, {setting: accepted}, under, optional)


def bounds(setting, least, most, wrap=lambda number: number):
    yield value(setting, f"below {least}", wrap(least - 1), wrap(least))
    yield value(setting, f"above {most}", wrap(most + 1), wrap(most))
    yield value(setting, "a float", wrap(float(least)), wrap(least))
    yield value(setting, "a boolean", wrap(bool(least)), wrap(least))


def settings():
    yield pair("setting-unknown", "a misspelt setting", {"chunksize": 4}, {})
    yield pair("setting-unknown", "an unknown setting that is null", {"rope": None}, {})
    for name in ("model", "kv_dtype"):
        lacking = without(keying(), "config", name)
        yield Refusal("setting-missing", f"no {name}", "keys", lacking, keying())
    yield from bounds("chunk_size", 1, 2**63 - 1)
    yield from bounds("lookahead", 0, 2**24)
    for name in ("world_size", "layers", "kv_groups"):
        yield from bounds(name, 1, 65_535)
    for name in ("separator", "placeholder_token_ids"):
        yield from bounds(name, 0, 2**32 - 1, lambda token: [token])
    yield from bounds("kv_group_keeps", 1, 2**63 - 1, lambda window: [window])
    yield value("worker_id", "below 0", -1, 0)
    yield value("chunk_size", "text", "4", 4)
    yield value("chunk_size", "null", None, 4)
    yield value("separator", "empty", [], None)
    yield value("separator", "no list", 3, [3])
    yield value("kv_group_keeps", "an unknown kind", ["window"], ["state"])
    yield value("hash", "an unknown one", "SHA256", "sha256")
    yield value("target", "an unknown one", "lmcache", "lmcache-inprocess")
    for name in ("model", "revision"):
        yield value(name, "a number", 7, "7")
        yield value(name, "4,097 bytes", repeat("m", 4097), repeat("m", 4096), rule="label")
        yield value(name, "a lone surrogate", LONE_SURROGATE, "\U00010000", rule="unicode")
    yield value("model", "empty", "", " ", rule="label")
    for name in ("mla", "partial_chunks", "trusted_clients", "portable"):
        yield value(name, "no boolean", 1, True)
    yield value("waive", "no list", "a", ["a"])
    yield value("producers", "no list", "lora", ["lora"])
    yield value("producer", "options that are no map", {"lora": True}, {"lora": {}})
    yield value("kv_dtype", "no text", 16, "f16")
    for refused, accepted in [
        ("auto", "bfloat16"),
        ("", "half"),
        ("bool", "int8"),
        ("uint16", "int16"),
        ("torch.torch.half", "torch.half"),
        ("torch. half", " torch.half"),
        ("fp8_ds_mla", "fp8"),
    ]:
        yield value("kv_dtype", repr(refused), refused, accepted, rule="dtype")


def tables():
    for table in ("namespace", "layout"):
        yield value(table, "null", None, {})
        for rule, what, refused, accepted in [
            ("integer", "2^63", {"a": 2**63}, {"a": 2**63 - 1}),
            ("integer", "-2^63-1", {"a": [-(2**63) - 1]}, {"a": [-(2**63)]}),
            ("nan", "NaN", {"a": float("nan")}, {"a": float("inf")}),
            ("unicode", "a lone surrogate", {"a": LONE_SURROGATE}, {"a": "\ufffd"}),
            ("value-kind", "a key that is no text", {"a": {"$map": [[1, 2]]}}, {"a": {"1": 2}}),
            ("depth", "33 deep", {"a": nest(32)}, {"a": nest(31)}),
        ]:
            yield value(table, what, refused, accepted, rule=rule)


def combinations():
    weak = {"hash": "xxh3_128"}
    yield pair("weak-hash", "xxh3_128 for any client", {}, {"trusted_clients": True}, weak)
    for under in ({"world_size": 4}, {"world_size": 4, "mla": True}):
        name = f"rank 4 of 4{' with mla' * ('mla' in under)}"
        yield pair("rank", name, {"worker_id": 4}, {"worker_id": 3}, under)
    for keeps in (["all"], ["all", "all", 8]):
        name = f"{len(keeps)} described of 2 groups"
        twin = {"kv_group_keeps": ["all", 8]}
        yield pair("group-count", name, {"kv_group_keeps": keeps}, twin, {"kv_groups": 2})
    for kept, under in ((8, {"partial_chunks": True}), ("state", {"separator": [3]})):
        name = f"a group that keeps {kept}, with {next(iter(under))}"
        twin = {"kv_group_keeps": ["all"]}
        yield pair("group-window", name, {"kv_group_keeps": [kept]}, twin, under)
    yield value("chunk_size", "7 on MP", 7, 8, MP, "mp-chunk-size")
    yield value("chunk_size", "2^24+1 on MP", 2**24 + 1, 2**24, MP, "mp-chunk-size")
    yield value("partial_chunks", "on MP", True, False, MP, "mp-whole-chunks")
    yield value("separator", "on MP", [3], None, MP, "mp-whole-chunks")
    yield value("layers", "on MP", 1, None, MP, "mp-whole-chunks")
    yield value("world_size", "256 on MP", 256, 255, MP, "mp-ranks")
    yield value("world_size", "256 on MP with mla", 256, 255, MP | {"mla": True}, "mp-ranks")


def producers():
    yield value("producers", "an unknown one", ["mm"], ["mm_hash"], rule="producer-unknown")
    yield value("producers", "one twice", ["tags", "tags"], ["tags"], rule="producer-twice")
    unlisted = {"producer": {"lora": {}}}
    yield value("producers", "options for another", [], ["lora"], unlisted, "producer-option")
    for what, refused, accepted in [
        ("another's option", {"tags": {"trust_uuids": True}}, {"mm_hash": {"trust_uuids": True}}),
        ("an option as text", {"mm_hash": {"trust_uuids": "false"}}, {"mm_hash": {}}),
        ("an engine as 1", {"mm_hash": {"engine": 1}}, {"mm_hash": {"engine": "1"}}),
        ("an empty engine", {"mm_hash": {"engine": ""}}, {"mm_hash": {"engine": None}}),
        ("an option as 1", {"lora": {"require_digest": 1}}, {"lora": {"require_digest": True}}),
    ]:
        yield value("producer", what, refused, accepted, rule="producer-option")
    engines = ({"mm_hash": {"engine": repeat("e", size)}} for size in (4097, 4096))
    yield value("producer", "an engine of 4,097 bytes", *engines, rule="label")


def migration():
    def old(rule, what, refused, accepted, under=None):
        return value("legacy", what, refused, accepted, under, rule)

    def phase(rule, what, under):
        return value("phase", what, "dual", "native", under, rule)

    yield value("phase", "an unknown one", "both", "dual")
    yield value("write_legacy", "no boolean", 0, False)
    yield value("write_legacy", "in phase native", True, False, rule="write-legacy")
    yield phase("legacy-layers", "layers from MP", {"layers": 2, "legacy": {"path": "mp"}})
    yield phase("legacy-groups", "groups from in-process", {"kv_groups": 2})
    yield old("setting-value", "null", None, {})
    yield old("setting-unknown", "an unknown setting", {"seed": 0}, {"pythonhashseed": 0})
    for name, refused, accepted in [
        ("path", "MP", "mp"),
        ("schema", 2, 1),
        ("algorithm", 256, "sha256"),
        ("vllm", None, False),
        ("pythonhashseed", 0.0, 0),
        ("model", 7, "7"),
        ("clean_for", True, "yes"),
        ("dtype", 8, "uint8"),
        ("layer_order", "layers", "groups"),
    ]:
        yield old("setting-value", f"a wrong {name}", {name: refused}, {name: accepted})
    yield old("dtype", "the dtype auto", {"dtype": "auto"}, {"dtype": "fp8"})
    blake3 = {"algorithm": "blake3"}
    yield old("legacy-algorithm", "blake3 in-process", blake3, blake3 | {"path": "mp"})
    for refused, accepted in ((2**32, 2**32 - 1), ("-1", "0"), ("Random", "random")):
        seeds = ({"pythonhashseed": refused}, {"pythonhashseed": accepted})
        yield old("legacy-seed", f"the seed {refused}", *seeds)
    seeded = {"pythonhashseed": 0}
    cbor = {"path": "mp", "algorithm": "sha256_cbor"}
    xxhash = {"algorithm": "xxhash"}
    for what, refused, accepted in [
        ("builtin with no seed", {}, seeded),
        ("builtin with a random seed", {"pythonhashseed": "random"}, {"vllm": False}),
        ("xxhash with no seed", xxhash, xxhash | seeded),
        ("MP without vLLM", cbor | {"vllm": False}, cbor),
    ]:
        yield old("legacy-random", what, refused, accepted, {"phase": "legacy"})
    yield old("legacy-random", "a server with builtin", cbor | {"algorithm": "builtin"}, cbor, MP)
    vouched = {"clean_for": namespace_id(read_config(keying()["config"]))}
    other = {"clean_for": "0" * 16}
    yield old("legacy-random", "vouched for in dual", vouched, other, {"phase": "dual"})


def cases():
    return [*settings(), *tables(), *combinations(), *producers(), *migration()]
