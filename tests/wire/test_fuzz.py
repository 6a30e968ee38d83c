"""Whatever bytes or text arrive, the result is an answer or a typed error."""

import random
import re
import resource
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyengine import CacheEngineKey, KeyEngine, KeyEngineError, KeyFormatError, Request
from keyengine.stores import open_store
from keyengine.targets import read_name
from keyengine.wire import messages
from wire.kit import EVERYTHING, PROMPT, SALT, SMALL, Joined, fill, pack, unpack

ENGINE = KeyEngine(SMALL)
ROUNDS = 4000


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    store = open_store(tmp_path_factory.mktemp("kv"))
    fill(ENGINE, store, ENGINE.keys(EVERYTHING))
    return Joined(ENGINE, ENGINE, store)


def calls_of(pair):
    caller, keys = pair.caller, ENGINE.keys(EVERYTHING)
    return [
        caller.hello(),
        caller.stats(),
        caller.keys(EVERYTHING),
        caller.lookup(EVERYTHING),
        caller.lookup(keys),
        caller.lookup_batch([EVERYTHING, keys]),
    ]


def reply_to(pair, frames):
    """The reply's body, checked to be well formed, no accident and no leak."""
    header, body = pair.handle(frames)
    unpack(header, type=messages.Header)
    reply = unpack(body, type=messages.Reply)
    for each in getattr(reply, "results", [reply]):
        if isinstance(each, messages.Refusal):
            assert each.kind != "unavailable", each.message
            assert len(each.message) < 2000 and each.message.isprintable()
            assert SALT not in each.message or each.reason == "unknown_field"
    return reply


def mutated(chance, data, alphabet=range(256)):
    data = list(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, other = (chance.randrange(len(data) + 1) for _ in range(2))
        data[at : at + chance.choice([0, 1, 1, 1, 8])] = chance.choice(
            [[], [chance.choice(alphabet)], [chance.choice(alphabet)], data[other : other + 8]]
        )
    return data


def test_damaged_calls(pair):
    chance, calls, seen = random.Random(1), calls_of(pair), set()
    for _ in range(5 * ROUNDS):
        frames = list(chance.choice(calls).frames)
        which = chance.random() < 0.85
        frames[which] = bytes(mutated(chance, frames[which]))
        reply = reply_to(pair, frames)
        seen.add(getattr(reply, "reason", "answered"))
    assert seen >= {"answered", "malformed", "unknown_field", "invalid_request", "key_format"}
    assert seen >= {f"{what}_mismatch" for what in ("protocol", "schema", "namespace", "settings")}


def test_a_damaged_salt_or_token_never_hits_in_full(pair):
    chance, (header, body) = random.Random(2), pair.caller.lookup(EVERYTHING).frames
    assert reply_to(pair, [header, body]).tokens == 16
    for part in (SALT.encode(), EVERYTHING.packed_tokens):
        for _ in range(ROUNDS // 4):
            if (damaged := bytes(mutated(chance, part))) != part:
                reply = reply_to(pair, [header, body.replace(part, damaged)])
                assert getattr(reply, "tokens", 0) < 16


def test_damaged_replies(pair):
    chance, errors = random.Random(3), 0
    exchanges = [(call, pair.handle(call.frames)) for call in calls_of(pair)]
    for _ in range(ROUNDS):
        call, frames = chance.choice(exchanges)
        frames, which = list(frames), chance.random() < 0.85
        frames[which] = bytes(mutated(chance, frames[which]))
        try:
            pair.caller.read(call, frames)
        except KeyEngineError:
            errors += 1
    assert ROUNDS // 2 < errors < ROUNDS


@given(st.lists(st.binary(max_size=40), max_size=4))
def test_arbitrary_frames(pair, frames):
    assert reply_to(pair, frames).kind in ("protocol", "mismatch")


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_every_field_with_every_kind_of_value(pair):
    odd = [None, True, 0, -1, 2**32, 2**64 - 1, 0.5, float("nan"), "", "\0\x1b", "x" * 5000]
    odd += [b"", bytes(32), [], [None], [[0, 2**40]], {}, {"": {}}, {1: 2}, {"a": 2**64 - 1}]
    for call in calls_of(pair):
        parts = list(map(unpack, call.frames))
        for holder, key in list(places(parts)):
            original = holder[key]
            for holder[key] in odd:
                reply_to(pair, list(map(pack, parts)))
            holder[key] = original


@pytest.mark.parametrize(
    "value",
    [
        b"\xdd\xff\xff\xff\xff",  # a list that claims 2^32 - 1 items
        b"\xdf\xff\xff\xff\xff",
        b"\xc6\xff\xff\xff\xff",
        b"\x91" * 100_000 + b"\0",
        b"\x91" * 40 + b"\0",
        b"\xd4\x05\0",  # an extension type
        b"\xc7\x0c\xff" + b"\0" * 4 + b"\x7f" * 8,  # a timestamp past every calendar
        b"\x81\x80\0",  # a map as a map's key
    ],
    ids=lambda value: value[:5].hex(),
)
def test_hostile_msgpack_in_a_free_form_field(pair, value):
    header, body = pair.caller.lookup(Request(PROMPT, request_configs={"lmcache.x": "@"})).frames
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert reply_to(pair, [header, body]).tokens == 0
    refusal = reply_to(pair, [header, body.replace(pack("@"), value)])
    assert refusal.kind in ("protocol", "request")
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < 100_000


def stored_names():
    request = Request(PROMPT, cache_salt="acme", tags={"team": "a"})
    wide = ENGINE.derive(chunk_size=8, world_size=2, layout={"a": 1}, legacy={"pythonhashseed": 0})
    names = [str(ENGINE.derive(hash="xxh3_128", trusted_clients=True).keys(request)[0])]
    for settings in (
        {"layers": 2},
        {"target": "lmcache-inprocess", "layers": 2},
        {"target": "lmcache-mp", "legacy": {"path": "mp", "algorithm": "blake3"}},
    ):
        engine = wide.derive(**settings)
        for chain in (engine.keys(request), engine.legacy_keys(request)):
            names += engine.stored_names(chain, all_shards=True)
    return names


def check_name(text):
    """Whether `text` was accepted. Only a key's or a name's one true spelling may be."""
    with suppress(KeyFormatError):
        assert str(CacheEngineKey.parse(text)) == text
        assert re.fullmatch(r"[a-z0-9._-]{1,160}", text) and read_name(text).spelling == "native"
    name = read_name(text)
    if name is not None and name.spelling == "native":
        assert name.scope.prefix + name.hash.hex() == text
    elif name is not None:
        assert name.scope.spell(name.hash) == text
    return name is not None


def test_damaged_keys_and_names():
    chance, names = random.Random(4), stored_names()
    assert all(map(check_name, names))
    alphabet = "0123456789abcdefkA._-@%/ \n\0\u0663\udc80"
    accepted = sum(
        check_name("".join(mutated(chance, chance.choice(names), alphabet)))
        for _ in range(10 * ROUNDS)
    )
    assert ROUNDS < accepted < 9 * ROUNDS


@given(st.text(st.characters() | st.sampled_from("ke2.@-_%0")))
def test_arbitrary_text_as_a_key_or_a_name(text):
    with pytest.raises(KeyFormatError):
        CacheEngineKey.parse(text)
    check_name(text)


@pytest.mark.parametrize("unit", ["@", "@1", "@1@0@a@half@", "9", "ke2."])
def test_a_very_long_name_is_read_without_stalling(unit):
    assert not check_name(unit * 20_000)
