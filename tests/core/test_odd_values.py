"""Whatever a public call is given, it reads it rightly or raises a `KeyEngineError`."""

import ctypes
import io
import mmap
import pickle
from array import array
from contextlib import suppress
from types import SimpleNamespace

import numpy
import pytest
import torch

import keyengine as ke
from keyengine import KeyEngineError, Media, Request, RequestError
from keyengine.explain import explain
from keyengine.migration import lost_media
from keyengine.producers import placeholder_substitution as drop_ins
from keyengine.request import tokens
from keyengine.stores import lookup
from support import BASE, make_engine

RAW = array("I", [1, 2]).tobytes()


def shared_memory():
    memory = mmap.mmap(-1, len(RAW))
    memory.write(RAW)
    return memory


@pytest.mark.parametrize(
    "buffer",
    [
        shared_memory(),
        memoryview(shared_memory()),
        memoryview(shared_memory()).cast("b"),
        io.BytesIO(RAW).getbuffer(),
        memoryview(RAW).cast("b"),
        memoryview(RAW).cast("@B"),
        pickle.PickleBuffer(RAW),
        pickle.PickleBuffer(memoryview(bytearray(RAW))),
        memoryview(array("I", [1, 2])).cast("B"),
        memoryview(numpy.array([1, 2], numpy.uint32)).cast("B"),
        (ctypes.c_ubyte * 8).from_buffer_copy(RAW),
        ctypes.create_string_buffer(RAW),
        numpy.bytes_(RAW),
        numpy.void(RAW),
        numpy.datetime64(1, "s"),
    ],
    ids=lambda buffer: type(buffer).__name__,
)
def test_raw_bytes_are_no_tokens(buffer):
    for read in (Request, make_engine().track(Request([])).extend):
        with pytest.raises(RequestError):
            read(buffer)


@pytest.mark.parametrize(
    "buffer",
    [
        memoryview(shared_memory()).cast("I"),
        io.BytesIO(RAW).getbuffer().cast("i"),
        numpy.frombuffer(shared_memory(), numpy.uint32),
        memoryview(array("B", [1, 2])),
        memoryview(numpy.array([1, 2], numpy.int8)),
    ],
)
def test_a_buffer_that_states_its_width_is_read(buffer):
    assert Request(buffer).tokens.tolist() == [1, 2]


@pytest.mark.parametrize(
    "ids", [array("q", [1]), array("H", [1, 2]), array("f", [1]), array("i", [-1])]
)
def test_packed_tokens_of_another_width_are_refused(ids):
    with pytest.raises(RequestError):
        Request.from_packed(memoryview(ids))


def test_packed_tokens_are_read_from_any_view_of_them():
    views = [memoryview(RAW), Request([1, 2]).tokens, memoryview(RAW).cast("I", (1, 2))]
    assert {Request.from_packed(view) for view in views} == {Request([1, 2])}


def test_a_released_view_is_refused():
    view = memoryview(RAW)
    view.release()
    for read in (Request, Request.from_packed, lambda it: Request([], mm=it)):
        with pytest.raises(RequestError):
            read(view)
    with pytest.raises(RequestError):
        Request([], extra={"x": view})


def test_zeros_of_two_signs_are_two_tags():
    with pytest.raises(RequestError, match="one value in tags and another"):
        Request([], tags={"a": 0.0}, request_configs={"lmcache.tag.a": -0.0})


@pytest.mark.parametrize("needle", [[5], [5, 5], [1280], [0, 5, 0]])
def test_the_search_in_c_finds_what_python_finds(needle, monkeypatch):
    packed = tokens.pack([0] * 63 + [5, 5, 0, 1280] + [0] * 128 + [5, 0, 5])
    spans = [(start, end) for start in range(0, 205, 3) for end in (0, 64, 65, 196, 198, 999)]
    found = [tokens.find(packed, tokens.pack(needle), *span) for span in spans]
    monkeypatch.setattr(tokens, "PACKS_IN_C", False)
    assert found == [tokens.find(packed, tokens.pack(needle), *span) for span in spans]
    assert any(found)


def odd_values():
    endless = []
    endless.append(endless)
    pair, duration = numpy.array([1, 2]), numpy.timedelta64(1, "s")
    yield from (pair, numpy.array(1), numpy.array([]), numpy.ones((2, 2)), numpy.array(["a", "b"]))
    yield from (numpy.array([Media("a", 0, 1)] * 2), duration, [duration], {"a": duration})
    yield from (torch.tensor([1, 2]), torch.tensor(1), torch.ones(2, 2, device="meta"))
    yield from (torch.ones(2, 2).to_sparse(), [pair], {"a": pair}, {1: 2}, {10**5000: 1}, {1})
    yield from (None, True, -1, 1.5, float("nan"), 1j, 10**5000, "x", "a\0", "\ud800", RAW)
    yield from (object(), int, [[1], [2]], endless, {"a": endless}, range(10**30))


ENGINE = make_engine(chunk_size=2, legacy={"vllm": False})
REQUEST = Request([1, 2, 3, 4], [Media("a", 0, 1)])
KEYS, LEGACY_KEYS = ENGINE.keys(REQUEST), ENGINE.legacy_keys(REQUEST)
IDENTITY = dict.fromkeys(
    ["mm", "lora", "cache_salt", "prompt_embeds", "tags", "request_configs", "extra"]
)
SETTINGS = {name: getattr(ENGINE.config, name) for name in ke.Config.__struct_fields__}
SHARD = {"worker_id": None, "layer": None, "group": None}
NO_STORE = SimpleNamespace(contains=lambda names: [False] * len(names))
# Each call, with arguments that it accepts.
CALLS = [
    (Request, IDENTITY | {"tokens": [1]}),
    (REQUEST.replace, IDENTITY | {"tokens": [1]}),
    (Request.from_packed, {"packed": RAW}),
    (lambda x: Request([], extra={"a": x}) == Request([], extra={"a": x}), {"x": 1}),
    (Media, {"identifier": "a", "offset": 0, "length": 1, "legacy_identifier": None}),
    (ke.LoRA, {"name": "a", "digest": None, "start": 0}),
    (ke.PromptEmbeds, {"rows": ()}),
    (ke.PromptEmbeds.from_array, {"embeddings": numpy.ones((2, 2)), "is_token_ids": None}),
    (ke.ExtraKey, {"value": 1, "start": 0, "end": None}),
    (ke.KeyEngine, {"config": BASE, "plugins": ()}),
    (ke.Config, SETTINGS),
    (ENGINE.derive, SETTINGS),
    (lambda **legacy: ENGINE.derive(legacy=legacy), {"schema": 1, "pythonhashseed": None}),
    *((call, {"request": REQUEST}) for call in (ENGINE.keys, ENGINE.track, ENGINE.plan)),
    (ENGINE.lost_by_legacy_key, {"request": REQUEST}),
    (ENGINE.legacy_keys, {"request": REQUEST, "schema": 1}),
    (ENGINE.stored_names, {"keys": KEYS, "all_shards": False}),
    (lambda **given: ENGINE.track(REQUEST).extend(**given), {"tokens": [1], "mm": ()}),
    (lambda **given: ENGINE.track(REQUEST).truncate(**given), {"token_count": 1}),
    *((each.for_shard, SHARD) for each in (KEYS, LEGACY_KEYS, KEYS[0], KEYS.scope)),
    *((each.prefix, {"count": 1}) for each in (KEYS, LEGACY_KEYS)),
    (ke.CacheEngineKey.parse, {"text": str(KEYS[0])}),
    (lambda **given: ke.Scope(**given).prefix, {"namespace": "a", "tenant": None, "layout": None}),
    (ke.tenant_handle, {"cache_salt": "a"}),
    (ke.media_id, {"media": RAW, "options": None}),
    (drop_ins.mm_hash_to_token_values, {"identifier": "a", "length": 1}),
    (
        drop_ins.apply_mm_hashes_to_token_ids,
        {
            "token_ids": torch.tensor([1, 2]),
            "mm_hashes": ["a", "b"],
            "mm_positions": [SimpleNamespace(offset=0, length=1)] * 2,
        },
    ),
    (lookup, {"engine": ENGINE, "store": NO_STORE, "chains": [KEYS]}),
    (lost_media, {"request": REQUEST, "schema": 1}),
    (explain, {"engine": ENGINE, "request": REQUEST, "other": None, "other_engine": None}),
]


@pytest.mark.parametrize(("call", "arguments"), CALLS, ids=lambda it: getattr(it, "__name__", ""))
def test_no_odd_value_raises_a_bare_exception(call, arguments):
    call(**arguments)
    for value in odd_values():
        for name in arguments:
            with suppress(KeyEngineError):
                call(**arguments | {name: value})
