"""Requests that are accepted in ways that a port could get wrong."""

from core.spec.notation import TOKENS, Case, item, keying


def tags():
    for name, given, configs in [
        ("in tags", {"a": 1, "b": "x"}, None),
        ("in request_configs", None, {"lmcache.tag.a": 1, "lmcache.tag.b": "x"}),
        ("one in each", {"a": 1}, {"lmcache.tag.b": "x"}),
        ("in both", {"a": 1, "b": "x"}, {"lmcache.tag.a": 1}),
        ("null in tags", {"a": None, "b": "x"}, {"lmcache.tag.a": 1}),
        ("null in request_configs", {"a": 1, "b": "x"}, {"lmcache.tag.a": None}),
        ("beside storage options", {"a": 1, "b": "x"}, {"lmcache.ttl": [60], "lmcache.tags": 1}),
        ("all null", {"a": None, "": None}, {"lmcache.tag.b": None, "user": None}),
        ("the prefix in tags", {"lmcache.tag.a": 1}, None),
        ("the prefix twice", None, {"lmcache.tag.lmcache.tag.a": 1}),
        ("false, zero and empty", {"a": False, "b": 0, "c": "", "d": 0.0, "e": -0.0}, None),
        ("names of 1, 2 and 256 bytes", {"b": 1, "aa": 1, "é" * 128: 1}, None),
    ]:
        yield Case(f"tags: {name}", "keys", keying(tags=given, request_configs=configs))


def fields():
    absent = dict.fromkeys(["mm", "lora", "cache_salt", "tags", "request_configs", "extra"])
    empty = {"mm": [], "cache_salt": "", "tags": {}, "request_configs": {}, "extra": {}}
    positions = [{"offset": 2, "length": 2, "is_embed": [True, False]}, {"offset": 0, "length": 1}]
    for name, given in {
        "only tokens": {},
        "null fields": absent,
        "empty fields": empty,
        "prompt_token_ids": {"tokens": None, "prompt_token_ids": TOKENS},
        "two items in mm": {"mm": [item("b", 0, 1), item("a", 2, 2, legacy_identifier="c")]},
        "two items in mm_hashes": {"mm_hashes": ["a", "b"], "mm_positions": positions},
        "a LoRA as a name": {"lora": "sql"},
        "a LoRA as a map": {"lora": {"name": "sql", "digest": None, "start": None}},
        "a digest that is that name": {"lora": {"digest": "sql"}},
        "a name beside that digest": {"lora": {"name": "other", "digest": "sql"}},
        "a salt that is that name": {"cache_salt": "sql"},
        "a composed letter": {"cache_salt": "\u00e9"},
        "a decomposed letter": {"cache_salt": "e\u0301"},
        "rows past the tokens": {"embed_rows": [None] * 4 + [["uint8", 2, b"ab"]]},
        "a row of bfloat16": {"embed_rows": [None, ["bfloat16", 2, b"\x80\x3f\x00\xc0"]]},
    }.items():
        yield Case(name, "keys", keying(**given))
    named = {"producer": {"mm_hash": {"engine": "vllm"}}}
    yield Case("an item under an engine's name", "keys", keying(named, mm=[item()]))
    logged = {"request_id": "r1", "timestamp": 1_700_000_000, "bypassed": True, "target": "native"}
    yield Case("a log's own fields", "keys", keying(**logged), "log")


def cases():
    return [*tags(), *fields()]
