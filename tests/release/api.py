"""The public names, as a caller sees them, and the changes to them that would break a caller.

Annotations and defining modules are no part of it.
"""

import inspect
from abc import ABC
from importlib import import_module
from inspect import Parameter
from typing import Generic, Protocol

import msgspec

MODULES = [
    "keyengine",
    *(f"keyengine.adapters.{name}" for name in ("sdk", "sglang", "transformers", "trtllm", "vllm")),
    *(f"keyengine.{name}" for name in ("audit", "explain", "logs", "migration", "stores")),
    *(f"keyengine.{name}" for name in ("testing", "wire")),
]
OTHER_NAMES = [
    "keyengine.kernel:describe",
    "keyengine.producers.base:Producer",
    "keyengine.producers.placeholder_substitution:apply_mm_hashes_to_token_ids",
    "keyengine.producers.placeholder_substitution:mm_hash_to_token_values",
]
# Their constructors take private objects, so only the library can call them.
_MADE_BY_THE_LIBRARY = ("Context", "Tracker")
_SPECIAL_METHODS = [
    f"__{name}__"
    for name in ("aenter", "aexit", "call", "contains", "enter", "exit", "getitem", "iter", "len")
]
_REQUIRED = "required"


def exported(modules):
    return [f"{module}:{name}" for module in modules for name in import_module(module).__all__]


def resolve(name):
    module, _, attribute = name.partition(":")
    return getattr(import_module(module), attribute)


def record():
    return {name: describe(resolve(name)) for name in exported(MODULES) + OTHER_NAMES}


def record_lmcache():
    return {name: describe(resolve(name)) for name in exported(["keyengine.adapters.lmcache"])}


def breaks_of_name(name, released):
    module = name.partition(":")[0]
    if name not in OTHER_NAMES and name not in exported([module]):
        return ["it is gone from __all__"]
    return breaks(released, resolve(name))


def describe(value):
    if not inspect.isclass(value):
        return _describe_function(value)
    described = {
        "kind": "class",
        "bases": [base.__name__ for base in value.__mro__[1:] if _is_public_base(base)],
        "fields": _fields(value),
        "to_implement": _to_implement(value),
        "members": {name: _describe_member(value, name) for name in _own_members(value)},
    }
    if _has_public_constructor(value):
        described["parameters"] = _constructor(value)
    if issubclass(value, Exception) and hasattr(value, "reason"):
        described["reason"] = value.reason
    return described


def breaks(released, value):
    """Each way in which a program that was written for `released` could fail with `value`."""
    if released["kind"] != "class" or not inspect.isclass(value):
        return list(_callable_breaks(released, describe(value)))
    return list(_class_breaks(released, value))


def _class_breaks(released, cls):
    bases = [base.__name__ for base in cls.__mro__]
    yield from (f"it is no {base}" for base in released["bases"] if base not in bases)
    fields = _fields(cls)
    # Callers unpack a tuple, so it cannot even grow.
    kept = fields if issubclass(cls, tuple) else [f for f in fields if f in released["fields"]]
    if kept != released["fields"]:
        yield f"the fields were {released['fields']}, and are {fields}"
    for name in _to_implement(cls):
        if name not in released["to_implement"]:
            yield f"an implementation needs {name} too"
    if "reason" in released and cls.reason != released["reason"]:
        yield f"the reason was {released['reason']!r}, and is {cls.reason!r}"
    if "parameters" in released:
        yield from _parameter_breaks(released["parameters"], _constructor(cls))
    for name, member in released["members"].items():
        if not any(name in _declared(base) for base in cls.__mro__):
            yield f"{name} is gone"
            continue
        for problem in _callable_breaks(member, _describe_member(cls, name)):
            yield f"{name}: {problem}"


def _callable_breaks(released, current):
    if released["kind"] != current["kind"]:
        yield f"it was of kind {released['kind']!r}, and is of kind {current['kind']!r}"
    elif "parameters" in released:
        yield from _parameter_breaks(released["parameters"], current["parameters"])


def _parameter_breaks(released, current):
    """A parameter is [name, kind, default]."""
    by_name = {name: (kind, default) for name, kind, default in current}
    for name, kind, default in released:
        if name not in by_name:
            yield f"the parameter {name} is gone"
            continue
        new_kind, new_default = by_name.pop(name)
        if new_kind != kind:
            yield f"the parameter {name} was {kind}, and is {new_kind}"
        if default not in (_REQUIRED, new_default):
            yield f"the default of {name} was {default}, and is {new_default}"
    for name, (_, default) in by_name.items():
        if default == _REQUIRED:
            yield f"the parameter {name} is new and required"
    before, after = (
        [name for name, kind, _ in parameters if "positional" in kind]
        for parameters in (released, current)
    )
    if after[: len(before)] != before:
        yield f"the positional parameters were {before}, and are {after}"


def _describe_function(function, *, skip=0):
    kind = "async function" if inspect.iscoroutinefunction(function) else "function"
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    return {"kind": kind, "parameters": list(map(_describe_parameter, parameters))}


def _describe_parameter(parameter):
    kind = parameter.kind.name.lower()
    if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
        return ["*" if parameter.kind == Parameter.VAR_POSITIONAL else "**", kind, "empty"]
    default = _REQUIRED if parameter.default is Parameter.empty else _spell(parameter.default)
    return [parameter.name, kind, default]


def _spell(default):
    """The text of any other object could hold an address, or a field that was added since."""
    if isinstance(default, list | tuple):
        return f"[{', '.join(map(_spell, default))}]"
    is_plain = default is None or isinstance(default, int | float | str | bytes | dict)
    return repr(default) if is_plain else "an object"


def _describe_member(cls, name):
    member = inspect.getattr_static(cls, name, None)
    if name in _SPECIAL_METHODS:
        return {"kind": "special method"}
    if isinstance(member, classmethod | staticmethod):
        return _describe_function(getattr(cls, name)) | {"kind": "function of the class"}
    if inspect.isfunction(member):
        return _describe_function(member, skip=1)
    return {"kind": "attribute"}


def _constructor(cls):
    if not issubclass(cls, msgspec.Struct):
        constructor = cls.__new__ if hasattr(cls, "_fields") else cls.__init__
        return _describe_function(constructor, skip=1)["parameters"]
    # A Struct's own signature evaluates its annotations, which fails on a recursive alias.
    defaults = dict(zip(cls.__struct_fields__[::-1], cls.__struct_defaults__[::-1], strict=False))
    parameters = []
    for name in cls.__struct_fields__:
        kind = "positional_or_keyword" if name in cls.__match_args__ else "keyword_only"
        default = defaults.get(name, msgspec.NODEFAULT)
        if hasattr(default, "factory"):
            default = default.factory()
        spelled = _REQUIRED if default is msgspec.NODEFAULT else _spell(default)
        parameters.append([name, kind, spelled])
    return parameters


def _has_public_constructor(cls):
    if cls.__name__ in _MADE_BY_THE_LIBRARY or Protocol in cls.__bases__:
        return False
    return bool(_fields(cls)) or inspect.isfunction(cls.__init__)


def _fields(cls):
    return list(getattr(cls, "__struct_fields__", None) or getattr(cls, "_fields", ()))


def _to_implement(cls):
    if Protocol in cls.__bases__:
        return _own_members(cls)
    return sorted(getattr(cls, "__abstractmethods__", ()))


def _own_members(cls):
    """An engine's hook is left out: the engine declares it, and is the one that calls it."""
    own, hooks = set(), set()
    for base in cls.__mro__:
        package = _package(base)
        if package in ("lmcache", "vllm"):
            hooks |= _declared(base)
        elif package == _package(cls):
            own |= _declared(base)
    return sorted(n for n in own - hooks if not n.startswith("_") or n in _SPECIAL_METHODS)


def _declared(cls):
    return {*vars(cls), *inspect.get_annotations(cls)}


def _is_public_base(base):
    if _package(base) == "keyengine":
        return any(resolve(name) is base for name in exported(MODULES))
    return base not in (object, ABC, Generic, Protocol) and not base.__name__.startswith("_")


def _package(cls):
    return cls.__module__.partition(".")[0]
