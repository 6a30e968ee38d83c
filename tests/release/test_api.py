"""A program that was written against a release finds each name, and can call it as it did."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

import pytest
from msgspec import Struct

from release import api
from release.pins import each_pin


@each_pin("api")
def test_a_released_name_is_as_it_was(name, released):
    assert api.breaks_of_name(name, released) == []


def test_a_name_that_is_not_exported_is_a_break():
    released = api.describe(api.resolve("keyengine:media_id"))
    assert api.breaks_of_name("keyengine.logs:media_id", released) == ["it is gone from __all__"]


def defined(source):
    """The `It` that `source` defines."""
    scope = {each.__name__: each for each in (ABC, abstractmethod, NamedTuple, Protocol, Struct)}
    scope["__name__"] = "sample"
    exec(source, scope)
    return scope["It"]


FUNCTION = "def It(a, b=1, *, c=2): ..."
CLASS = "class It(KeyError):\n def __init__(self, a): ...\n def get(self, b): ...\n size = 1"
STRUCT = "class It(Struct):\n a: int\n b: list = []"
TUPLE = "class It(NamedTuple):\n a: int\n b: int = 0"
ABSTRACT = "class It(ABC):\n @abstractmethod\n def get(self): ..."
PROTOCOL = "class It(Protocol):\n def get(self): ..."


@pytest.mark.parametrize(
    ("before", "after", "problem"),
    [
        (FUNCTION, "def It(a, b=1): ...", "c is gone"),
        (FUNCTION, "def It(x, b=1, *, c=2): ...", "a is gone"),
        (FUNCTION, "def It(a, *, b=1, c=2): ...", "is keyword_only"),
        (FUNCTION, "def It(a, /, b=1, *, c=2): ...", "is positional_only"),
        (FUNCTION, "def It(b=1, a=0, *, c=2): ...", "positional parameters were"),
        (FUNCTION, "def It(a, new=0, b=1, *, c=2): ...", "positional parameters were"),
        (FUNCTION, "def It(a, b=True, *, c=2): ...", "default of b was 1"),
        (FUNCTION, "def It(a, b, *, c=2): ...", "default of b was 1"),
        (FUNCTION, "def It(a, b=1, *, c=2, new): ...", "new and required"),
        (FUNCTION, f"async {FUNCTION}", "async function"),
        ("def It(**options): ...", "def It(): ...", "** is gone"),
        (CLASS, FUNCTION, "was of kind 'class'"),
        (CLASS, CLASS.replace("KeyError", "LookupError"), "no KeyError"),
        (CLASS, CLASS.replace("self, a", "self, a, new"), "new and required"),
        (CLASS, CLASS.replace("get", "fetch"), "get is gone"),
        (CLASS, CLASS.replace("self, b", "self, x"), "get: the parameter b is gone"),
        (CLASS, CLASS.replace("size = 1", "def size(self): ..."), "size: it was of kind"),
        (f"{CLASS}\n def __len__(self): ...", CLASS, "__len__ is gone"),
        (f"{CLASS}\n reason = 'a'", f"{CLASS}\n reason = 'b'", "the reason was"),
        (STRUCT, STRUCT.replace("a: int", "a: int\n new: int = 0"), "positional parameters were"),
        (STRUCT, STRUCT.replace("[]", "None"), "default of b was []"),
        (STRUCT, STRUCT.replace("Struct", "Struct, kw_only=True"), "is keyword_only"),
        (STRUCT, "class It(Struct):\n b: list\n a: int", "the fields were"),
        (TUPLE, f"{TUPLE}\n new: int = 0", "the fields were"),
        (ABSTRACT, f"{ABSTRACT}\n @abstractmethod\n def new(self): ...", "needs new too"),
        (PROTOCOL, f"{PROTOCOL}\n def new(self): ...", "needs new too"),
    ],
)
def test_the_check_finds_a_break(before, after, problem):
    assert problem in "\n".join(api.breaks(api.describe(defined(before)), defined(after)))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (FUNCTION, "def It(a: str = '', b=1, new=0, *, other=3, c=2, **more) -> int: ..."),
        (CLASS, f"{CLASS}\n def new(self, a): ..."),
        (CLASS, CLASS.replace("It", "Base") + "\nclass It(Base):\n size = property(len)"),
        (STRUCT, f"{STRUCT}\n new: int = 0"),
        (TUPLE, f"{TUPLE}\n def new(self): ..."),
        (ABSTRACT, f"{ABSTRACT}\n def new(self): ..."),
        (PROTOCOL, PROTOCOL),
    ],
)
def test_the_check_lets_a_name_grow(before, after):
    assert api.breaks(api.describe(defined(before)), defined(after)) == []
