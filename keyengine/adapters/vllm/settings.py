"""Finds the settings and variables of a vLLM engine that are not at their defaults."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from keyengine.adapters.common.census import Census, Kind, Role

# Each key of these tables is a setting of its own.
FREE_FORM = ("additional_config", "load_config.model_loader_extra_config")
_OWN_OPTIONS = "additional_config.keyengine"


class Departures:
    """Harmless names are left out, so their values are never compared or spelled."""

    def __init__(self, vllm_config: Any) -> None:
        self._census = Census.of("vllm")
        self.settings = dict(self._in_section(vllm_config, ""))
        self.variables = dict(self._in_environment())

    def behind(self, entry: str) -> dict[str, Any]:
        """Those that the census puts at `entry` of a config."""
        departing = self.settings | self.variables
        names = self._census.names_behind(entry)
        return {name: departing[name] for name in names if name in departing}

    def _in_section(self, section: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        if not dataclasses.is_dataclass(section):  # a caller's stand-in declares no defaults
            return
        fields = {field.name: field for field in dataclasses.fields(section)}
        for attribute in fields | _own_attributes(section):
            name = prefix + attribute
            if not self._is_harmless(Kind.SETTING, name):
                value = getattr(section, attribute, None)
                yield from self._in_setting(name, value, fields.get(attribute))

    def _in_setting(
        self, name: str, value: Any, field: dataclasses.Field[Any] | None
    ) -> Iterator[tuple[str, Any]]:
        is_listed = self._census.group(Kind.SETTING, name) is not None
        if name in FREE_FORM and isinstance(value, Mapping):
            for key, item in value.items():
                # keyengine's own options may be there, and `Options.read` checks those.
                if item is not None and not f"{name}.{key}".startswith(_OWN_OPTIONS):
                    yield f"{name}.{key}", item
        elif field is not None and not is_listed and _is_section(value):
            if not self._knows_section(name) and not _is_section(default_of(field)):
                yield name, True  # a new feature is on, though perhaps with all its defaults
            yield from self._in_section(value, f"{name}.")
        elif _departs(value, default_of(field)):
            yield name, value

    def _in_environment(self) -> Iterator[tuple[str, Any]]:
        """Undeclared names are not vLLM's: Kubernetes sets VLLM_SERVICE_HOST and the like."""
        from vllm.envs import environment_variables

        for name in list(os.environ):
            if self._is_harmless(Kind.ENVIRONMENT, name):
                continue
            if read := environment_variables.get(name):
                if _departs(value := read(), _read_unset(name, read)):
                    yield name, value
            elif self._census.group(Kind.ENVIRONMENT, name):
                yield name, os.environ[name]

    def _is_harmless(self, kind: Kind, name: str) -> bool:
        group = self._census.group(kind, name)
        return group is not None and group.role is Role.HARMLESS

    def _knows_section(self, name: str) -> bool:
        return any(known.startswith(f"{name}.") for known in self._census.names(Kind.SETTING))


def _own_attributes(section: Any) -> dict[str, Any]:
    """A cached property is left out: one process may have computed it, and another not."""
    return {
        name: value
        for name, value in getattr(section, "__dict__", {}).items()
        if not name.startswith("__")
        and not isinstance(getattr(type(section), name, None), functools.cached_property)
    }


def _is_section(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def default_of(field: dataclasses.Field[Any] | None) -> Any:
    """None where there is no default."""
    if field is None:
        return None
    declared: Any = field.default
    if hasattr(declared, "is_required"):  # pydantic's own description of a field
        return None if declared.is_required() else declared.get_default(call_default_factory=True)
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return None if declared is dataclasses.MISSING else declared


def _departs(value: Any, default: Any) -> bool:
    return (value == default) is not True  # an array compares to an array


def _read_unset(name: str, read: Callable[[], Any]) -> Any:
    """A variable's default is known only to the function that reads it."""
    text = os.environ.pop(name)
    try:
        return read()
    finally:
        os.environ[name] = text
