"""Values that a caller could edit: each is copied on its way in, and again on its way out."""

import copy
import sys
from array import array
from collections.abc import Callable, Iterator, Mapping
from mmap import mmap
from types import MappingProxyType
from typing import Any

from keyengine._util.frozen import FrozenDict, FrozenList
from keyengine.errors import RequestError, quote
from keyengine.request.arrays import read_array

_SCALARS = frozenset([type(None), bool, int, float, str, bytes])


class CopiedOnRead(Mapping[str, Any]):
    """Gives a new copy of an entry at every read, so that no edit of one reaches another reader."""

    __slots__ = ("_copy", "_entries", "_given")

    def __init__(
        self, entries: dict[str, Any], copy: Callable[[Any], Any], *, copies_once: bool = False
    ) -> None:
        self._entries = entries
        self._copy = copy
        self._given: dict[str, Any] | None = {} if copies_once else None

    def __getitem__(self, name: str) -> Any:
        given = {} if self._given is None else self._given
        if name not in given:
            given[name] = self._copy(self._entries[name])
        return given[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        return is_same(self._entries, other)

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**other, **self}

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __repr__(self) -> str:
        return repr(self._entries)


def sealed(entries: dict[str, Any]) -> Mapping[str, Any]:
    """A mapping through which `entries`, which nobody else holds, cannot be changed."""
    if _SCALARS.issuperset(map(type, entries.values())):
        return MappingProxyType(entries)
    return CopiedOnRead(entries, copy_all)


def frozen(value: Any) -> Any:
    """A copy of plain data whose dicts and lists refuse every edit."""
    if isinstance(value, Mapping):
        return FrozenDict({name: frozen(item) for name, item in value.items()})
    if isinstance(value, list | tuple):
        return FrozenList(map(frozen, value))
    return bytes(value) if isinstance(value, bytearray) else value


def frozen_options(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """An array cannot be frozen, so options that hold one are copied at every read."""
    if _holds_editable_data(options):
        return CopiedOnRead(copy_data(options), copy_data)
    return frozen(options)  # type: ignore[no-any-return]


def for_one_reader(mapping: Mapping[str, Any]) -> Mapping[str, Any]:
    """A mapping that copies each entry only once, so that reading it in a loop is cheap."""
    if type(mapping) is not CopiedOnRead or mapping._given is not None:
        return mapping
    return CopiedOnRead(mapping._entries, mapping._copy, copies_once=True)


def copy_data(value: Any, copy_other: Callable[[Any], Any] = lambda other: other) -> Any:
    """Copy containers, as dicts and lists, and arrays. Other objects go to `copy_other`."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Mapping):
        return {name: copy_data(item, copy_other) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [copy_data(item, copy_other) for item in value]
    if _is_of(value, "torch", "Tensor"):
        return value.detach().clone()
    if isinstance(value, memoryview | mmap):
        return _copy_buffer(value)
    return copy.deepcopy(value) if _is_editable_data(value) else copy_other(value)


def copy_all(value: Any) -> Any:
    return copy_data(value, _copy_object)


def is_same(left: Any, right: Any) -> bool:
    """`==`, in which an array equals its copy, and so does an object that has no `==`."""
    if left is right:
        return True
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return left.keys() == right.keys() and all(is_same(left[at], right[at]) for at in left)
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(is_same, left, right))
    if _is_array(left) or _is_array(right):
        return type(left) is type(right) and _content(left) == _content(right)
    try:
        if _has_own_equality(left):
            return bool(left == right)
    except (ValueError, RuntimeError):
        pass  # its `==` met an array
    return type(left) is type(right) and bool(_state(left)) and is_same(_state(left), _state(right))


def _holds_editable_data(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_editable_data, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_editable_data, value))
    return _is_editable_data(value)


def _is_editable_data(value: object) -> bool:
    return isinstance(value, array | bytearray | memoryview | mmap | set) or _is_array(value)


def _is_of(value: object, library: str, kind: str) -> bool:
    # A library that is not imported cannot have made `value`.
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], kind))


def _is_array(value: object) -> bool:
    return _is_of(value, "numpy", "ndarray") or _is_of(value, "torch", "Tensor")


def _content(source: Any) -> object:
    try:
        return read_array(source, "an array")
    except RequestError:
        pass
    if not _is_of(source, "torch", "Tensor"):
        return source.dtype, source.shape, source.tolist()
    return source.dtype, source.shape, source.is_meta or source.to_dense().tolist()


def _has_own_equality(value: object) -> bool:
    return any("__eq__" in vars(base) for base in type(value).__mro__[:-1])


def _state(value: object) -> object:
    try:
        return value.__getstate__()
    except TypeError:
        return None


def _copy_buffer(source: memoryview | mmap) -> bytes | memoryview:
    try:
        with memoryview(source) as view:
            content = view.tobytes()
            if isinstance(source, mmap):
                return content
            return memoryview(content).cast(view.format, view.shape or ())  # type: ignore[call-overload, no-any-return]
    except (TypeError, ValueError) as error:
        raise RequestError(f"a buffer cannot be copied ({error}); pass bytes or an array") from None


def _copy_object(value: object) -> object:
    if type(value) is object:
        return value  # a sentinel, which only its identity tells apart
    try:
        return copy.deepcopy(value)
    except Exception:
        if isinstance(value, Iterator):
            raise RequestError(f"{quote(value)} can be read only once; pass a list") from None
        return value  # it holds a lock or a handle, so it stands for a resource and not for data
