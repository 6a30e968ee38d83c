"""Turns an engine's setting into a value that a namespace holds.

Stored names depend on these spellings, so an adapter keeps the one that it was released with.
"""

import dataclasses
import enum
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from keyengine.errors import ConfigError

_SCALARS = (bool, int, float, str)


class Spelling(ABC):
    def plain(self, value: object) -> Any:
        """`value` in the types of JSON."""
        if value is None or type(value) in _SCALARS:
            return value
        if isinstance(value, Mapping):
            return {self._key(name): self.plain(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.plain(item) for item in value]
        return self._other(value)

    @abstractmethod
    def entry(self, value: object) -> Any:
        """`value` as one entry of [namespace] or [layout]."""

    @abstractmethod
    def _key(self, name: object) -> str: ...

    @abstractmethod
    def _other(self, value: object) -> Any: ...


class _AsTables(Spelling):
    """Nested values stay nested. An object is spelled by its `to_dict`, or else by its text."""

    def entry(self, value: object) -> Any:
        return self.plain(value)

    def _key(self, name: object) -> str:
        spelled = self.plain(name)
        return spelled if isinstance(spelled, str) else json.dumps(spelled)

    def _other(self, value: object) -> Any:
        if isinstance(value, _SCALARS):
            return json.loads(json.dumps(value))  # a member of an enum stands for its value
        if isinstance(value, set | frozenset):
            return self.plain(sorted(value, key=str))
        return self.plain(value.to_dict()) if hasattr(value, "to_dict") else str(value)


class _AsText(Spelling):
    """Nested values become JSON text, so that TOML can hold them even if they hold None."""

    def entry(self, value: object) -> Any:
        return value if type(value) in _SCALARS else self.text(value)

    def text(self, value: object) -> str:
        return json.dumps(self.plain(value), sort_keys=True, separators=(",", ":"))

    def _key(self, name: object) -> str:
        return str(name)

    def _other(self, value: object) -> Any:
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, _SCALARS):
            return value
        if isinstance(value, set | frozenset):
            return sorted(map(self.text, value))
        if dataclasses.is_dataclass(value):
            fields = dataclasses.fields(value)
            return {field.name: self.plain(getattr(value, field.name)) for field in fields}
        if type(value).__module__ == "torch":
            return str(value)
        raise ConfigError(
            f"a setting that changes KV holds a {type(value).__name__}, which cannot be named in "
            "a key; give that setting as plain JSON values"
        )


class _AsStructure(_AsText):
    """As text, for more kinds of value: paths, bytes, classes and pydantic's records."""

    def _other(self, value: object) -> Any:
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, type):
            return f"{value.__module__}.{value.__qualname__}"
        is_record = hasattr(value, "model_dump") or isinstance(value, SimpleNamespace)
        if is_record:
            return {type(value).__name__: self.plain(vars(value))}
        return super()._other(value)


AS_TABLES = _AsTables()
AS_TEXT = _AsText()
AS_STRUCTURE = _AsStructure()


def those_set(**entries: object) -> dict[str, Any]:
    """An entry that is empty, zero or false is left out, so that a new setting renames nothing."""
    return {name: value for name, value in entries.items() if value}
