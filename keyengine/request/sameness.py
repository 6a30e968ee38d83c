"""Compares a value with its copy, which `==` cannot do for arrays."""

import sys
from collections.abc import Mapping
from typing import Any

from keyengine.errors import RequestError
from keyengine.request.arrays import read_array


def is_same(left: Any, right: Any) -> bool:
    """`==`, in which an array equals its copy, inside an object too."""
    if left is right:
        return True
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return left.keys() == right.keys() and all(is_same(left[at], right[at]) for at in left)
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(is_same, left, right))
    if is_array(left) or is_array(right):
        return type(left) is type(right) and _content(left) == _content(right)
    try:
        return bool(left == right)
    except (ValueError, RuntimeError):  # its `==` met an array
        state = _state_of(left)
        return type(left) is type(right) and bool(state) and is_same(state, _state_of(right))


def is_of(value: object, library: str, kind: str) -> bool:
    # A library that is not imported cannot have made `value`.
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], kind))


def is_array(value: object) -> bool:
    return is_of(value, "numpy", "ndarray") or is_of(value, "torch", "Tensor")


def _content(source: Any) -> object:
    try:
        return read_array(source, "an array")
    except RequestError:
        pass
    if not is_of(source, "torch", "Tensor"):
        return source.dtype, source.shape, source.tolist()
    return source.dtype, source.shape, source.is_meta or source.to_dense().tolist()


def has_own_equality(value: object) -> bool:
    return any("__eq__" in vars(base) for base in type(value).__mro__[:-1])


def _state_of(value: object) -> object:
    try:
        return value.__getstate__()
    except Exception:  # it cannot be pickled
        return None
