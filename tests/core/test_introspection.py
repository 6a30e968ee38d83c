"""Editors, documentation tools and validators can inspect every public name."""

import inspect
import typing

import pytest

from release import api


def functions_of(cls):
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        function = getattr(member, "fget", None) or getattr(member, "func", None)
        function = function or getattr(member, "__func__", member)
        is_public = not name.startswith("_") or name.endswith("__")
        if is_public and inspect.isfunction(function) and "keyengine" in function.__module__:
            yield function


def inspect_fully(value):
    if inspect.isclass(value):
        for function in functions_of(value):
            inspect_fully(function)
    if inspect.isclass(value) or inspect.isroutine(value):
        typing.get_type_hints(value)
        inspect.signature(value, eval_str=True)


@pytest.mark.parametrize("name", api.exported(api.MODULES) + api.OTHER_NAMES)
def test_a_public_name_has_a_signature_and_type_hints(name):
    inspect_fully(api.resolve(name))


def test_the_walk_finds_a_hint_that_does_not_resolve():
    class Broken:
        @property
        def part(self) -> "Missing":  # noqa: F821
            pass

    Broken.part.fget.__module__ = "keyengine.sample"
    with pytest.raises(NameError):
        inspect_fully(Broken)
