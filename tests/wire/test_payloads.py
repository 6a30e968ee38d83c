import enum
import pickle
import uuid

import msgspec
import numpy as np
import pytest

from keyengine import KeyFormatError, Media, Request, RequestError
from keyengine.wire import WireKeys, WireRequest
from support import make_engine
from wire.kit import EVERYTHING, PROMPT, SALT, Steering, pack, unpack


class Metadata(msgspec.Struct):
    """A connector's own scheduler-to-worker message."""

    request: WireRequest
    keys: WireKeys


class Mode(str, enum.Enum):  # noqa: UP042 (this kind's str() is not its value)
    FAST = "fast"


def crossed(request):
    return unpack(pack(WireRequest.from_request(request)), type=WireRequest).to_request()


def test_the_struct_has_a_field_for_all_that_a_request_holds():
    held = {slot.removeprefix("_") for slot in Request.__slots__}
    assert set(WireRequest.__struct_fields__) == held - {"packed"} | {"tokens"}


@pytest.mark.parametrize(
    "carry",
    [lambda sent: unpack(pack(sent), type=Metadata), lambda x: pickle.loads(pickle.dumps(x))],
)
@pytest.mark.parametrize(
    "settings",
    [
        {"chunk_size": 4, "world_size": 2, "worker_id": 1, "layout": {"order": "hnd"}},
        {"chunk_size": 5, "partial_chunks": True, "hash": "xxh3_128", "trusted_clients": True},
        {"separator": [7005]},
        {"chunk_size": 256},
    ],
)
def test_a_connector_can_embed_a_request_and_its_keys(carry, settings):
    engine = make_engine(**settings)
    keys = engine.keys(EVERYTHING)
    arrived = carry(Metadata(WireRequest.from_request(EVERYTHING), WireKeys.from_keys(keys)))
    assert arrived.request.to_request() == EVERYTHING
    assert engine.keys(arrived.request.to_request()) == keys == arrived.keys.to_keys()


def test_an_embedded_struct_refuses_a_field_that_it_does_not_know():
    with pytest.raises(msgspec.ValidationError, match="steering"):
        unpack(pack({"tokens": b"", "steering": 1}), type=WireRequest)


def test_tags_keep_their_types_and_their_order():
    arrived = crossed(EVERYTHING).tags
    assert [(name, type(value)) for name, value in arrived.items()] == [
        ("team", str),
        ("tier", int),
        ("share", float),
        ("beta", bool),
    ]


@pytest.mark.parametrize(
    "value",
    [
        {"layers": (1, 2), "vector": b"\0\1", "none": None, "big": 2**63 - 1},
        [np.int64(3), np.float64(0.5), bytearray(b"x"), Mode.FAST, -0.0],
    ],
)
def test_a_plugin_field_arrives_with_the_same_keys(value):
    engine = make_engine(chunk_size=4, plugins=[Steering()])
    request = Request(PROMPT, extra={"steering": value})
    assert engine.keys(crossed(request)) == engine.keys(request) != engine.keys(Request(PROMPT))


@pytest.mark.parametrize("value", [{1, 2}, uuid.UUID(int=1), {1: "a"}, 2**64, np.zeros(2)])
@pytest.mark.parametrize("field", ["extra", "request_configs"])
def test_a_value_that_would_arrive_as_another_is_refused(field, value):
    with pytest.raises(RequestError, match=f"{field}.*steering"):
        WireRequest.from_request(Request(PROMPT, **{field: {"steering": value}}))


def test_text_of_any_str_type_crosses():
    text = np.str_("acme")
    request = Request(PROMPT, [Media(text, 0, 1)], text, text, tags={text: text})
    assert crossed(request) == request


def test_a_repr_shows_neither_salt_nor_tokens():
    shown = repr(WireRequest.from_request(Request([0x41414141], cache_salt=SALT)))
    assert SALT not in shown and "AAAA" not in shown


@pytest.mark.parametrize(
    "change",
    [
        {"digests": b"short"},
        {"spans": ((0, 4),)},
        {"spans": ((0, 4), (2, 8), (8, 12), (12, 16))},
        {"spans": ((0, 4), (4, 4), (8, 12), (12, 16))},
        {"prefix": "ke3.0123456789abcdef._._.1-0-_-0."},
        {"prefix": "ke2.0123456789abcdef._._.1-0-_-0." + "0" * 32, "digests": bytes(64)},
    ],
)
def test_damaged_keys_are_refused(engine, change):
    damaged = msgspec.structs.replace(WireKeys.from_keys(engine.keys(Request(PROMPT))), **change)
    with pytest.raises(KeyFormatError):
        damaged.to_keys()
