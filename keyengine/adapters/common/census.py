"""What each setting and request field of an engine does to its KV.

An adapter keeps its census in `census/*.toml`. A name is left out of a key only because its census
calls it harmless, or because the operator waives it: what nobody has read counts as identity.
"""

import enum
import functools
import tomllib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Self

import msgspec
from msgspec import Meta, Struct

from keyengine.errors import IdentityError, quote

_ADAPTERS = Path(__file__).parents[1]


class Kind(enum.StrEnum):
    SETTING = "setting"
    ENVIRONMENT = "environment"
    REQUEST = "request"
    TRANSFER = "transfer"


class Role(enum.StrEnum):
    NAMESPACE = "namespace"
    LAYOUT = "layout"
    REQUEST = "request"  # in the request's key
    REFUSED = "refused"
    HARMLESS = "harmless"


class Group(Struct, frozen=True, forbid_unknown_fields=True):
    """Names that have one role for one reason.

    The shared code keys or refuses a name that departs from its default. It leaves that to the
    adapter where the group has `entries`, or is `checked`.
    """

    role: Role
    why: Annotated[str, Meta(min_length=1)]
    names: Annotated[tuple[str, ...], Meta(min_length=1)]
    # Where the adapter puts them in the config, such as "kv_dtype" or "namespace.rope".
    entries: tuple[str, ...] = ()
    checked: bool = False  # only some values are refused

    @property
    def is_left_to_adapter(self) -> bool:
        return self.checked or bool(self.entries)


class Census:
    def __init__(self, tables: Iterable[str]) -> None:
        """`tables` are texts in TOML."""
        self._groups: dict[Kind, dict[str, Group]] = {kind: {} for kind in Kind}
        for table in tables:
            for kind, groups in msgspec.convert(
                tomllib.loads(table), dict[Kind, list[Group]]
            ).items():
                for group in groups:
                    self._add(kind, group)
        self._allowed = {
            kind: frozenset(
                name
                for name, group in groups.items()
                if group.role is not Role.REFUSED or group.checked
            )
            for kind, groups in self._groups.items()
        }

    def _add(self, kind: Kind, group: Group) -> None:
        for name in group.names:
            if name in self._groups[kind]:
                raise ValueError(f"the census lists the {kind} {name!r} twice")
            self._groups[kind][name] = group

    @classmethod
    @functools.cache
    def of(cls, adapter: str) -> Self:
        """The census of the package `keyengine.adapters.<adapter>`."""
        files = sorted((_ADAPTERS / adapter / "census").glob("*.toml"))
        if not files:
            raise FileNotFoundError(f"the census of the {adapter} adapter is not installed")
        return cls(file.read_text(encoding="utf-8") for file in files)

    def group(self, kind: Kind, name: str) -> Group | None:
        return self._groups[kind].get(name)

    def names(self, kind: Kind, role: Role | None = None) -> list[str]:
        return [name for name, group in self._groups[kind].items() if role in (None, group.role)]

    def allowed(self, kind: Kind) -> frozenset[str]:
        """The names that need no look from the shared code: keyed, harmless or checked."""
        return self._allowed[kind]

    def unlisted(self, kind: Kind, names: Iterable[str]) -> list[str]:
        return sorted(set(names) - self._groups[kind].keys())

    def names_behind(self, entry: str) -> list[str]:
        """The settings and variables that the adapter puts at `entry` of a config."""
        return [
            name
            for kind in (Kind.SETTING, Kind.ENVIRONMENT)
            for name, group in self._groups[kind].items()
            if entry in group.entries
        ]

    def check_request(self, kind: Kind, present: Collection[str], waived: Collection[str]) -> None:
        """Refuse a request that sets a refused or an unlisted name. `present` is what it sets."""
        allowed = self._allowed[kind]
        if allowed.issuperset(present):
            return
        for name in present:
            if name in allowed:
                continue
            if group := self.group(kind, name):
                raise IdentityError(
                    f"the request sets {name}, which no key can hold: {group.why}",
                    reason="refused_field",
                )
            if name not in waived:
                raise IdentityError(
                    f"the request sets {quote(name)}, and keyengine does not know whether that "
                    "changes KV; if it does not, add the name to waive in the keyengine config",
                    reason="unlisted_field",
                )
