"""Requests that are refused, each beside one that is not."""

from core.spec.notation import LONE_SURROGATE, TOKENS, Refusal, item, keying, nest, repeat

ROW = ["float32", 1, bytes.fromhex("0000803f")]
SPAN = {"offset": 1, "length": 2}
PRODUCERS = ["mm_hash", "lora", "cache_salt", "prompt_embeds", "tags"]


def pair(rule, name, refused, accepted, settings=None, optional=None):
    inputs = [keying(settings, **fields) for fields in (refused, accepted)]
    return Refusal(rule, name, "keys", *inputs, optional)


def field(rule, name, what, refused, accepted, settings=None):
    return pair(rule, f"{name}: {what}", {name: refused}, {name: accepted}, settings)


def media(rule, what, refused, accepted):
    return field(rule, "mm", what, [item(**refused)], [item(**accepted)])


def lines():
    def line(rule, name, refused, accepted):
        config = {"config": keying()["config"]}
        return Refusal(rule, name, "keys", config | {"line": refused}, config | {"line": accepted})

    def having(text):
        return f'{{"tokens": [1, 2, 3, 4], {text}}}'

    plain = '{"tokens": [1, 2, 3, 4]}'
    yield line("json", "a line that is cut short", plain[:-1], plain)
    yield line("json", "text after the object", plain + " x", plain + " ")
    yield line("json", "a line break", plain.replace("4", "4\n"), plain.replace("4", "4\t"))
    yield line("json", "a line that is no object", '"tokens"', plain)
    yield line("json", "a token with a leading zero", plain.replace("1", "01"), plain)
    yield line("token-id", "the token 1e0", plain.replace("1", "1e0"), plain.replace("1", "-0"))
    for rule, refused, accepted in [
        ("json", "NaN", '"NaN"'),
        ("json", "1e309", "1e308"),
        ("json", r'"\ud83d"', r'"\ud83d\ude00"'),
        ("integer", str(2**63), f"{2**63}.0"),
    ]:
        tags = [having(f'"tags": {{"a": {text}}}') for text in (refused, accepted)]
        yield line(rule, f"the tag {refused} in a line", *tags)
    salted = '"cache_salt": "acme"'
    for name, refused, accepted in [
        ("a salt, then none", f'{salted}, "cache_salt": null', salted),
        ("a salt twice, once escaped", rf'{salted}, "cache_\u0073alt": "acme"', salted),
        ("a tag twice", '"tags": {"a": 1, "a": 1}', '"tags": {"a": 1, "A": 1}'),
    ]:
        yield line("name-twice", name, having(refused), having(accepted))


def shape():
    yield pair("field-unknown", "an unknown field", {"salt": "a"}, {"cache_salt": "a"})
    yield pair("field-unknown", "an unknown field that is null", {"salt": None}, {"lora": None})
    yield media("field-unknown", "an unknown field", {"modality": "image"}, {})
    yield field("field-unknown", "lora", "a path", {"name": "a", "path": "/a"}, {"name": "a"})
    yield field("field-missing", "tokens", "null", None, [])
    for name in ("identifier", "offset", "length"):
        yield media("field-missing", f"no {name}", {name: None}, {"legacy_identifier": None})
    yield field("field-type", "tokens", "text", "1234", TOKENS)
    yield field("field-type", "mm", "one item, not in a list", item(), [item()])
    yield field("field-type", "mm", "an item as a list", [["a", 1, 2]], [item()])
    yield field("field-type", "lora", "a slot number", 1, "1")
    yield field("field-type", "lora", "false", False, None)
    for name in ("tags", "request_configs", "extra"):
        yield field("field-type", name, "a list", [], {})
    yield field("embeds-not-logged", "prompt_embeds", "true", True, False)
    yield field("embeds-not-logged", "prompt_embeds", "rows", [[1]], None)
    yield field("two-spellings", "prompt_token_ids", "other tokens", TOKENS[:3], TOKENS)
    yield field("token-id", "prompt_token_ids", "true for 1", [True, *TOKENS[1:]], TOKENS)
    vllm = {"mm_hashes": ["a"], "mm_positions": [SPAN]}
    for rule, name, refused, accepted in [
        ("two-spellings", "mm and mm_hashes", {"mm": [item()]}, {"mm": []}),
        ("media-pairs", "a hash without a position", {"mm_positions": None}, {}),
        ("media-pairs", "a position without a hash", {"mm_positions": [SPAN, SPAN]}, {}),
        ("field-type", "a position as a pair", {"mm_positions": [[1, 2]]}, {}),
        ("field-unknown", "a position with an end", {"mm_positions": [SPAN | {"end": 3}]}, {}),
        ("label", "a hash that is a number", {"mm_hashes": [7]}, {"mm_hashes": ["7"]}),
    ]:
        yield pair(rule, name, vllm | refused, vllm | accepted)


def numbers():
    for refused, accepted in ((-1, 0), (2**32, 2**32 - 1), (1.0, 1), (True, 1), ("1", 1), ([1], 1)):
        ids = ([token, 2, 3, 4] for token in (refused, accepted))
        yield field("token-id", "tokens", f"the id {refused!r}", *ids)
    yield field("token-id", "tokens", "-1 in a tail with no key", [*TOKENS, -1], [*TOKENS, 0])
    counts = (repeat([7], 2**24 + more) for more in (1, 0))
    yield field("token-count", "tokens", "2^24+1 ids", *counts, {"chunk_size": 2**24})
    yield field("media-count", "mm", "65,537", repeat([item()], 65_537), repeat([item()], 65_536))
    for name, least in (("offset", 0), ("length", 1), ("start", 0)):
        for refused, accepted in ((least - 1, least), (2**32, 2**32 - 1), (1.0, 1), (True, 1)):
            what = f"the {name} {refused}"
            if name == "start":
                loras = ({"name": "a", name: number} for number in (refused, accepted))
                yield field("position", "lora", what, *loras)
            else:
                yield media("position", what, {name: refused}, {name: accepted})
    yield field("embeds", "embed_rows", "a hidden size of 0", [["float32", 0, b""]], [ROW])
    counts = (repeat([None], 2**24 + more) for more in (1, 0))
    yield field("embeds", "embed_rows", "2^24+1 positions", *counts)


def labels():
    places = {
        "a salt": lambda text: {"cache_salt": text},
        "an identifier": lambda text: {"mm": [item(text)]},
        "a legacy identifier": lambda text: {"mm": [item(legacy_identifier=text)]},
        "a LoRA's name": lambda text: {"lora": {"name": text}},
        "a LoRA's digest": lambda text: {"lora": {"name": "a", "digest": text}},
        "a tag's name": lambda text: {"tags": {"$map": [[text, 1]]}},
        "a tag's value": lambda text: {"tags": {"a": text}},
    }
    longest = repeat("é", 2048)
    for place, having in places.items():
        too_long = having({"$join": [longest, "x"]})
        yield pair("label", f"{place} of 4,097 bytes", too_long, having(longest))
        yield pair(
            "unicode", f"{place} with a lone surrogate", having(LONE_SURROGATE), having("\0")
        )
        if place not in ("a salt", "a tag's value"):
            yield pair("label", f"{place} that is empty", having(""), having(" "))
        if "tag" not in place:
            yield pair("label", f"{place} that is a number", having(7), having("7"))
    yield field("label", "lora", "empty text", "", "a")
    yield field("label", "lora", "no name and no digest", {"start": 1}, {"start": 1, "digest": "a"})
    names = ({"digest": "a", "name": repeat("n", 4096 + more)} for more in (1, 0))
    yield field("label", "lora", "a long name beside a digest", *names)


def tags():
    for what, value in (("a list", ["x"]), ("a map", {}), ("bytes", b"x")):
        yield field("tag-value", "tags", f"{what} as a value", {"a": value}, {"a": "x"})
    yield field("integer", "tags", "2^63", {"a": 2**63}, {"a": 2**63 - 1})
    yield field("nan", "tags", "NaN", {"a": float("nan")}, {"a": float("-inf")})
    tagged = ({"lmcache.tag.a": [1]}, {"lmcache.a": [1]})
    yield field("tag-value", "request_configs", "a tag that is a list", *tagged)
    nameless = ({"lmcache.tag.": 1}, {"lmcache.tag": 1})
    yield field("label", "request_configs", "a tag with no name", *nameless)
    long = (
        {"$map": [[{"$join": ["lmcache.tag.", repeat("n", size)]}, 1]]} for size in (4085, 4084)
    )
    yield field("label", "request_configs", "a name of 4,097 bytes with its prefix", *long)
    for one, other in (("x", "y"), (1, 1.0), (1, True), (1, "1"), (0.0, -0.0)):
        both = ({"tags": {"a": one}, "request_configs": {"lmcache.tag.a": v}} for v in (other, one))
        yield pair("tag-conflict", f"a tag as {one!r} and as {other!r}", *both)


def plugins():
    for rule, what, refused, accepted in [
        ("extra-key-span", "the start -1", ["v", -1, None], ["v", 0, None]),
        ("extra-key-span", "the start 2^32", ["v", 2**32, None], ["v", 2**32 - 1, None]),
        ("extra-key-span", "an empty span", ["v", 2, 2], ["v", 2, 3]),
        ("extra-key-span", "the end 2^33+1", ["v", 2, 2**33 + 1], ["v", 2, 2**33]),
        ("depth", "a value 33 deep", [nest(33), 0, None], [nest(32), 0, None]),
        ("nan", "NaN past the tokens", [float("nan"), 9, None], [b"NaN", 9, None]),
    ]:
        yield field(rule, "plugin_keys", what, [["steering", *refused]], [["steering", *accepted]])


def identity():
    for producer, name, present, absent in [
        ("mm_hash", "mm", [item(offset=9)], []),
        ("lora", "lora", {"name": "a", "start": 9}, None),
        ("cache_salt", "cache_salt", "acme", ""),
        ("prompt_embeds", "embed_rows", [None, ROW], [None, None]),
        ("tags", "tags", {"a": False}, {"a": None}),
        ("tags", "request_configs", {"lmcache.tag.a": 1}, {"lmcache.ttl": 1}),
    ]:
        others = {"producers": [each for each in PRODUCERS if each != producer]}
        yield field("uncovered", name, f"without {producer}", present, absent, others)
    substituting = {"producers": ["placeholder_substitution"]}
    yield field("uncovered", "mm", "under substitution alone", [item()], [], substituting)
    yield field("uncovered", "extra", "with no plugin", {"a": 0}, {"a": None})
    for name in ("user", "LMCache.tag.a", "lmcache"):
        yield field("uncovered", "request_configs", name, {name: 1}, {"lmcache.user": 1})
    for refused, accepted in [
        ("renderer0-mm-1-image-0", "chatcmpl-a2a48871c4aad192-image-0"),
        ("renderer-mm-12-video-3", "renderer-mm--video-3"),
        ("sql:renderer0-mm-1-image-0", "sqlrenderer0-mm-1-image-0"),
        ("renderer10-mm-1-image_embeds-10", "renderer10-mm-1-image-embeds-10"),
        ("renderer0-mm-1-\u2603-0", "renderer0-mm-1-*-0"),
        ("renderer0-mm-1-图像-0", "renderer0-mm-1-图像-0\n"),
    ]:
        yield media("counter-id", refused, {"identifier": refused}, {"identifier": accepted})
    trusting = {"producer": {"mm_hash": {"trust_uuids": True}}}
    ids = ("uuid:renderer0-mm-1-image-0", "uuid:1")
    salted = ({"mm": [item(identifier)], "cache_salt": "acme"} for identifier in ids)
    yield pair("counter-id", "a counter with a salt and trust_uuids", *salted, trusting)
    for refused, accepted in (("uuid:1", "UUID:1"), ("sql:uuid:1", "sqluuid:1")):
        yield media("client-uuid", refused, {"identifier": refused}, {"identifier": accepted})
    uuid = {"mm": [item("uuid:1")]}
    salts = (uuid | {"cache_salt": salt} for salt in ("", "acme"))
    yield pair("client-uuid", "a uuid with an empty salt", *salts)
    yield Refusal("client-uuid", "trust_uuids", "keys", keying(**uuid), keying(trusting, **uuid))
    strict = {"producer": {"lora": {"require_digest": True}}}
    yield field("lora-digest", "lora", "a bare name", "a", {"digest": "a"}, strict)


def guard():
    for rule, name, tokens, refused, accepted in [
        ("stray-placeholder", "no media", [1, 7, 7, 2], [], [(1, 2)]),
        ("stray-placeholder", "just before a span", [1, 7, 7, 2], [(2, 2)], [(1, 3)]),
        ("stray-placeholder", "just after a span", [1, 7, 8, 2], [(1, 1)], [(1, 1), (2, 1)]),
        ("stray-placeholder", "in a tail with no key", [1, 2, 3, 4, 8], [], [(4, 1)]),
        ("empty-span", "a span that ends with the tokens", [1, 2, 3, 4], [(2, 2)], [(2, 3)]),
        ("empty-span", "a span inside another", [7, 2, 8, 4], [(0, 4), (1, 1)], [(0, 4), (1, 2)]),
    ]:
        requests = (
            {"tokens": tokens, "mm": [item("a", *span) for span in spans]}
            for spans in (refused, accepted)
        )
        yield pair(rule, f"placeholders: {name}", *requests, {"placeholder_token_ids": [7, 8]})


def repeats():
    def segments(count):
        return {"tokens": repeat([1, 9], count)}

    # Over 4 segments each item repeats 3 times: 3 * 43,733 * 512 <= 2^26 + 4 * 2^14.
    items = (segments(4) | {"mm": repeat([item("a", 0, 8)], count)} for count in (43_734, 43_733))
    yield pair("repeats", "many items in every segment", *items, {"separator": [9]})
    # The record has 33 bytes around the text: 65 * (1,049,047 + 33) <= 2^26 + 66 * 2^14.
    values = (
        segments(66) | {"plugin_keys": [["steering", repeat("v", size), 0, None]]}
        for size in (1_049_048, 1_049_047)
    )
    yield pair("repeats", "a long value in every segment", *values, {"separator": [9]})


def cases():
    groups = (lines, shape, numbers, labels, tags, plugins, identity, guard, repeats)
    return [case for group in groups for case in group()]
