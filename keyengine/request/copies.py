"""Values that a caller could edit: each is copied on its way in, and again on its way out."""

import copy
from array import array
from collections.abc import Callable, Iterator, Mapping
from mmap import mmap
from types import MappingProxyType
from typing import Any

from keyengine._util.frozen import FrozenDict, FrozenList
from keyengine.errors import RequestError, quote
from keyengine.request.sameness import has_own_equality, is_array, is_of, is_same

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
    if isinstance(value, (list, tuple)):
        return [copy_data(item, copy_other) for item in value]
    if isinstance(value, (dict, Mapping)):
        return {name: copy_data(item, copy_other) for name, item in value.items()}
    if is_of(value, "torch", "Tensor"):
        return value.detach().clone()
    if isinstance(value, memoryview | mmap):
        return _copy_buffer(value)
    return copy.deepcopy(value) if _is_editable_data(value) else copy_other(value)


def copy_all(value: Any) -> Any:
    return copy_data(value, _copy_object)


def _holds_editable_data(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_editable_data, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_editable_data, value))
    return _is_editable_data(value)


def _is_editable_data(value: object) -> bool:
    return isinstance(value, array | bytearray | memoryview | mmap | set) or is_array(value)


def _copy_buffer(source: memoryview | mmap) -> Any:
    try:
        with memoryview(source) as view:
            content = view.tobytes()
            if isinstance(source, mmap):
                return content
            layout: Any = view.format, view.shape
            return memoryview(content).cast(*layout) if content else memoryview(content)
    except (TypeError, ValueError) as error:
        raise RequestError(f"a buffer cannot be copied ({error}); pass bytes or an array") from None


def _copy_object(value: object) -> object:
    """A plugin may look a handle up by its identity, and would not find a copy."""
    is_iterator = isinstance(value, Iterator)
    if not (is_iterator or has_own_equality(value)):
        return value
    try:
        copied = copy.deepcopy(value)
        # A copy differs if it holds a handle.
        return copied if is_iterator or is_same(value, copied) else value
    except Exception:
        if is_iterator:
            raise RequestError(f"{quote(value)} can be read only once; pass a list") from None
        return value  # it holds a lock or the like, so it stands for a resource and not for data
