"""Asks of a public name all that editors, documentation tools and validators do."""

import inspect
import typing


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
