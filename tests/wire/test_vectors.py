"""vectors.json pins protocol 1. Its frames are never made again: new bytes are a new protocol."""

import json
from pathlib import Path

import pytest
from msgspec import inspect

from keyengine import KeyEngine, KeyEngineError
from keyengine.wire import WireKeys, WireRequest, messages
from keyengine.wire.calls import Caller
from support import ROOT
from wire.kit import Joined, pack, unpack

VECTORS = json.loads(Path(__file__).with_name("vectors.json").read_text())
ENGINE = KeyEngine(VECTORS["config"])
EXCHANGES = VECTORS["exchanges"]


def frames(side):
    return [bytes.fromhex(frame) for frame in side["frames"]]


def readable(value):
    """As the vectors show a frame: JSON, with {"$hex": ...} for msgpack's bin."""
    return json.loads(json.dumps(value, default=lambda data: {"$hex": data.hex()}))


def without_wording(body):
    """An error's message is for people, and may improve."""
    if "results" in body:
        return body | {"results": list(map(without_wording, body["results"]))}
    return body | {"message": ""} if body["op"] == "error" else body


@pytest.fixture
def pair(store):
    for name in VECTORS["stored"]:
        store.put(name, b"kv")
    return Joined(ENGINE, ENGINE, store)


def test_the_server_gives_the_pinned_replies(pair):
    for exchange in EXCHANGES:
        replies = pair.handle(frames(exchange["call"])), frames(exchange["reply"])
        ours, pinned = ([header, pack(without_wording(unpack(body)))] for header, body in replies)
        assert ours == pinned, exchange["name"]


def test_the_client_sends_the_pinned_calls_and_reads_the_pinned_replies():
    caller = Caller(ENGINE)

    def argument(query):
        if "keys" in query:
            return unpack(pack(query["keys"]), type=WireKeys).to_keys()
        return unpack(pack(query["request"]), type=WireRequest).to_request()

    for exchange in EXCHANGES:
        if not exchange["python_client_sends_it"]:
            continue
        body = unpack(frames(exchange["call"])[1])
        arguments = [argument(body["query"])] if "query" in body else []
        arguments += [map(argument, body["queries"])] if "queries" in body else []
        call = getattr(caller, body["op"])(*arguments)
        assert list(call.frames) == frames(exchange["call"]), exchange["name"]
        if exchange["reply"]["body"]["op"] == "error":
            with pytest.raises(KeyEngineError) as caught:
                caller.read(call, frames(exchange["reply"]))
            assert caught.value.reason == exchange["reply"]["body"]["reason"]
        else:
            assert caller.read(call, frames(exchange["reply"])) is not None


def test_the_readable_form_is_what_the_frames_say():
    for side in (exchange[side] for exchange in EXCHANGES for side in ("call", "reply")):
        assert [readable(unpack(frame)) for frame in frames(side)] == [side["header"], side["body"]]


def test_the_vectors_have_every_message_and_the_manual_every_field():
    manual, seen = (ROOT / "docs/protocol.md").read_text(), set()

    def walk(shape):
        if isinstance(shape, inspect.StructType):
            seen.update([shape.tag] if shape.tag else [], (field.name for field in shape.fields))
        for part in ("types", "fields", "item_types"):
            for inner in getattr(shape, part, ()):
                walk(getattr(inner, "type", inner))
        if hasattr(shape, "item_type"):
            walk(shape.item_type)

    for shape in (messages.Header, messages.Call, messages.Reply, messages.Query):
        walk(inspect.type_info(shape))
    assert len(seen) > 60 and not [name for name in seen if f"`{name}`" not in manual]
    for side, union in (("call", messages.Call), ("reply", messages.Reply)):
        tags = {each.__struct_config__.tag for each in union.__args__}
        assert {exchange[side]["body"]["op"] for exchange in EXCHANGES} >= tags
