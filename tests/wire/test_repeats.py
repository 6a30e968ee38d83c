"""A key that stands twice is refused wherever it stands, and another order of keys is not."""

import io
import json

import msgspec
import pytest
from msgspec import Raw

from keyengine import LogError
from keyengine.logs import read_log
from keyengine.wire import ProtocolError, WireRequest, messages
from keyengine.wire.handler import Handler
from keyengine.wire.settings import Settings
from support import make_engine
from wire.kit import EVERYTHING, Steering, fill, pack, unpack

ENGINE = make_engine(chunk_size=4, plugins=[Steering()])
REQUEST = EVERYTHING.replace(extra={"steering": [{"layers": {"3": 1}}]})
HEADER = {"protocol": 1, "id": 7, "schema": 2, "namespace": ENGINE.namespace_id}
SETTINGS = unpack(pack(Settings.of(ENGINE)))
QUERY = {"request": unpack(pack(WireRequest.from_request(REQUEST)))}
LOOKUP = {"op": "lookup", "settings": SETTINGS, "query": QUERY}
MAP_HEADS = [
    lambda size: bytes([0x80 | size]),
    lambda size: b"\xde" + size.to_bytes(2),
    lambda size: b"\xdf" + size.to_bytes(4),
]


def with_a_repeat(value, spell):
    """Each variant of `value` in which one key of one map stands twice, as `spell` writes it."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield spell([*value.items(), (name, item)])
            yield from (value | {name: other} for other in with_a_repeat(item, spell))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from (
                [*value[:at], other, *value[at + 1 :]] for other in with_a_repeat(item, spell)
            )


def speller(head):
    return lambda pairs: Raw(head(len(pairs)) + b"".join(pack(k) + pack(v) for k, v in pairs))


def backwards(value, spell):
    if isinstance(value, dict):
        return spell([(name, backwards(item, spell)) for name, item in reversed(value.items())])
    return [backwards(item, spell) for item in value] if isinstance(value, list) else value


@pytest.fixture
def call(store):
    fill(ENGINE, store, ENGINE.keys(REQUEST))
    handler = Handler(ENGINE, store)
    return lambda *frames: list(map(unpack, handler.answer(handler.read(list(map(pack, frames))))))


@pytest.mark.parametrize("spell", [speller(head) for head in MAP_HEADS])
def test_a_repeat_anywhere_in_a_call_is_refused(call, spell):
    calls = [(header, LOOKUP) for header in with_a_repeat(HEADER, spell)]
    for body in (LOOKUP, {"op": "hello", "settings": SETTINGS}):
        calls += [(HEADER, each) for each in with_a_repeat(body, spell)]
    assert len(calls) > 60
    for frames in calls:
        header, reply = call(*frames)
        assert (header["id"], reply["op"], reply.get("kind")) == (7, "error", "protocol")


@pytest.mark.parametrize("spell", [speller(head) for head in MAP_HEADS])
def test_any_order_and_any_width_of_a_map_hits(call, spell):
    _, reply = call(backwards(HEADER, spell), backwards(LOOKUP, spell))
    assert reply == {"op": "hit", "tokens": 16, "chunks": 4, "schema": 2}


def test_two_spellings_of_one_key_are_a_repeat(call):
    fields = pack("tokens") + pack(REQUEST.packed_tokens) + pack("cache_salt") + pack("acme")
    request = Raw(b"\x83" + fields + b"\xd9\x0acache_salt" + pack(None))
    _, reply = call(HEADER, LOOKUP | {"query": {"request": request}})
    assert "one key twice" in reply["message"]


def test_in_a_batch_the_query_with_the_repeat_fails_alone(call):
    spell = speller(MAP_HEADS[0])
    queries = [QUERY, next(with_a_repeat(QUERY, spell))]
    _, reply = call(HEADER, {"queries": queries, "settings": SETTINGS, "op": "lookup_batch"})
    assert [result["op"] for result in reply["results"]] == ["hit", "error"]


def test_a_client_refuses_a_repeat_in_a_reply():
    reply = {"op": "hits", "results": [{"op": "hit", "tokens": 0, "chunks": 0, "schema": None}]}
    for spoiled in with_a_repeat(reply, speller(MAP_HEADS[0])):
        with pytest.raises(ProtocolError):
            messages.decode(pack(spoiled), messages.Reply, "the reply")


def test_a_repeat_anywhere_in_a_log_line_is_refused():
    def spell(pairs):
        members = [f"{json.dumps(name)}: {json.dumps(item)}" for name, item in pairs]
        return Raw(f"{{{', '.join(members)}}}".encode())

    mm = [{"identifier": "a", "offset": 0, "length": 1}]
    plain = {"tokens": [1], "mm": mm, "lora": {"name": "l"}, "cache_salt": "s", "tags": {"t": 1}}
    for record in (plain, plain | {"extra": {"x": [1, {"y": 2}]}}):
        lines = [msgspec.json.encode(each) for each in (record, *with_a_repeat(record, spell))]
        sound, *spoiled = read_log(io.BytesIO(b"\n".join(lines)))
        assert sound.error is None and len(spoiled) == len(lines) - 1
        assert all(
            isinstance(each.error, LogError) and "twice" in str(each.error) for each in spoiled
        )
