"""No edit, of what was passed in or of what is handed out, changes a key."""

import copy
import mmap
import operator
import pickle
import threading
from array import array
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace

import numpy
import pytest
import torch

from keyengine import Config, ExtraKey, KeyEngine, Media, Request, RequestError
from support import BASE, make_engine

TOKENS = [1] * 512


@dataclass
class Steering:
    vector: numpy.ndarray


class Handle:
    def __init__(self):
        self.vector = [1, 2]


def shared_memory():
    memory = mmap.mmap(-1, 2)
    memory.write(b"\1\2")
    return memory


# For each kind of value: how to make one, and how to reach its numbers.
VALUES = {
    "list": (lambda: [1, 2], lambda value: value),
    "nested": (lambda: {"a": ([1, 2],)}, lambda value: value["a"][0]),
    "bytearray": (lambda: bytearray([1, 2]), lambda value: value),
    "memoryview": (lambda: memoryview(array("i", [1, 2])), lambda value: value),
    "mmap": (shared_memory, lambda value: value),
    "array": (lambda: array("i", [1, 2]), lambda value: value),
    "ndarray": (lambda: numpy.array([1, 2]), lambda value: value),
    "nested ndarray": (lambda: [{"a": numpy.array([1, 2])}], lambda value: value[0]["a"]),
    "ndarray of objects": (lambda: numpy.array([[1, 2], []], object), lambda value: value[0]),
    "tensor": (lambda: torch.tensor([1, 2]), lambda value: value),
    "dataclass": (lambda: Steering(numpy.array([1, 2])), lambda value: value.vector),
    "object": (lambda: SimpleNamespace(vector=[1, 2]), lambda value: value.vector),
}
OPTIONS = [kind for kind in VALUES if kind not in ("dataclass", "object")]


def edit(numbers):
    with suppress(TypeError):
        numbers[0] = 9


class Reader:
    """Keys the first number of its value, and then edits it."""

    name, covers = "reader", ("extra.x", "request_configs.x")

    def __init__(self, kind, value=None):
        self.numbers_of = VALUES[kind][1]
        self.first = None if value is None else int(self.numbers_of(value)[0])

    def extra_keys(self, request):
        numbers = self.numbers_of((request.extra | request.request_configs)["x"])
        first = int(numbers[0])
        edit(numbers)
        return [ExtraKey(first)]


@pytest.mark.parametrize("field", ["extra", "request_configs"])
@pytest.mark.parametrize("kind", VALUES)
def test_a_request_is_a_snapshot(kind, field):
    make, numbers_of = VALUES[kind]
    engine = make_engine(plugins=[Reader(kind)])
    expected = make_engine(plugins=[Reader("list")]).keys(Request(TOKENS, extra={"x": [1]}))
    given = make()
    request = Request(TOKENS, **{field: {"x": given}})
    tracker = engine.track(request)
    edit(numbers_of(given))
    assert numbers_of(given)[0] == 9
    for holder in (request, request.replace(), tracker.request):
        edit(numbers_of(getattr(holder, field)["x"]))
        edit(numbers_of(dict(getattr(holder, field))["x"]))
    tracker.extend([], mm=[Media("late", 512, 1)])
    assert engine.keys(request) == engine.keys(request) == tracker.keys == expected
    assert request == request.replace() == Request(TOKENS, **{field: {"x": make()}})
    assert request != Request(TOKENS, **{field: {"x": given}})


def test_a_plugin_gets_values_of_the_kind_that_was_passed():
    sentinel, lock = type("Auto", (), {})(), SimpleNamespace(lock=threading.Lock())
    weight = torch.ones(2, requires_grad=True) * 2
    given = {"set": {1}, "weight": weight, "sentinel": sentinel, "lock": lock, "list": [{}]}
    extra = Request([], extra=given).extra
    assert [type(value) for value in extra.values()] == [type(value) for value in given.values()]
    assert extra["sentinel"] is sentinel and extra["lock"] is lock
    extra["set"].add(2)
    assert extra["set"] == {1}


def test_a_plugin_finds_a_handle_by_its_identity():
    handle = Handle()
    registry = {handle: "v1"}

    class Registered:
        name, covers = "registered", ("extra.x",)

        def extra_keys(self, request):
            value = request.extra.get("x")
            held = getattr(value, "held", value)
            return [ExtraKey(registry[held])] if held in registry else []

    engine = make_engine(plugins=[Registered()])
    known, wrapped, unknown = (
        Request(TOKENS, extra={"x": value})
        for value in (handle, SimpleNamespace(held=handle), Handle())
    )
    assert engine.keys(known) == engine.keys(wrapped) == engine.track(known).keys
    assert engine.keys(known) != engine.keys(unknown) == engine.keys(Request(TOKENS))
    assert known == known.replace() != unknown


def test_a_value_that_can_be_read_only_once_is_refused():
    with pytest.raises(RequestError, match="only once"):
        Request([], extra={"x": (n for n in range(3))})


EDITS = [
    lambda table: table.update(a=1),
    lambda table: table.clear(),
    lambda table: table.pop("rope"),
    lambda table: table.popitem(),
    lambda table: table.setdefault("a", 1),
    lambda table: table.__delitem__("rope"),
    lambda table: table.__ior__({"a": 1}),
    lambda table: table["rope"].__setitem__("a", 1),
    lambda table: table["rope"]["sections"].append(1),
    lambda table: table["rope"]["sections"].sort(),
    lambda table: table["rope"]["sections"].__iadd__([1]),
    lambda table: operator.setitem(table["rope"]["sections"][1], 0, 1),
]


@pytest.mark.parametrize("change", EDITS)
@pytest.mark.parametrize("name", ["namespace", "layout"])
def test_a_config_refuses_every_edit(name, change):
    table = {"rope": {"sections": [2, bytearray(b"a")]}}
    config = make_engine(**{name: table}).config
    built = Config(**BASE, **{name: table})
    for each in (config, built, copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
        with pytest.raises(TypeError):
            change(getattr(each, name))
        assert getattr(each, name) == table


def test_a_copy_of_a_table_can_be_edited():
    engine = make_engine(namespace={"rope": {"sections": [2]}})
    table = copy.deepcopy(engine.config.namespace)
    table["rope"]["sections"].append(3)
    assert engine.derive(namespace=table).namespace_id != engine.derive().namespace_id


@pytest.mark.parametrize("kind", OPTIONS)
def test_a_producer_s_options_are_a_snapshot(kind):
    make, numbers_of = VALUES[kind]
    given = make()
    path = f"{__name__}:Reader"
    options = {"reader": {"kind": kind, "value": given}}
    engine = KeyEngine(BASE | {"producers": [path], "producer": options})
    edit(numbers_of(given))
    edit(numbers_of(engine.config.producer["reader"]["value"]))
    with pytest.raises(TypeError):
        engine.config.producer["reader"]["value"] = given
    assert [producer.first for producer in KeyEngine(engine.config).producers] == [1]


def test_a_config_that_is_built_directly_holds_no_list():
    assert Config(**BASE, separator=[1], producers=["lora"]).separator == (1,)


def test_edits_of_a_chain_s_lists_reach_no_other_chain():
    engine = make_engine(phase="legacy", legacy={"vllm": False})
    tracker = engine.track(Request(TOKENS))
    [chain] = tracker.plan.reads
    texts = chain.texts()
    chain.hashes[-1] = 0
    chain.spans.clear()
    tracker.keys.spans.clear()
    assert chain.texts() == chain.for_shard().texts() == texts
    tracker.extend(TOKENS)
    assert tracker.plan.reads[0].texts() == engine.legacy_keys(Request(TOKENS * 2)).texts()
    assert tracker.keys.spans == engine.keys(Request(TOKENS * 2)).spans
