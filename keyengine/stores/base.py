"""The one interface of all stores.

An entry's name is what `KeyEngine.stored_names` gives. The store knows how LMCache lays such a name
out, and every method raises `StoreError` when the store fails.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, Self, TypeAlias

import xxhash

from keyengine.errors import StoreError, quote
from keyengine.schema.targets import StoredName, read_name

# "gone" is a source that was evicted or rewritten since it was found.
CopyOutcome: TypeAlias = Literal["copied", "exists", "gone"]


class Entry(NamedTuple):
    """An entry as it was when found."""

    name: str
    form: str  # how the store lays it out: a file suffix, or "pair" for LMCache's two Redis values
    size: int
    modified: float | None = None  # Unix time, where the store knows it
    version: str | None = None  # changes when the entry is rewritten; a copy has its source's
    inode: int | None = None  # equal for two names of the same bytes


class Store(ABC):
    """Safe to share between threads."""

    url: str  # without credentials

    @abstractmethod
    def contains(self, names: Sequence[str]) -> list[bool]:
        """Whether each name has a whole entry."""

    @abstractmethod
    def find(self, names: Sequence[str], forms: Sequence[str] | None = None) -> list[Entry | None]:
        """Each name's whole entry, with its `version`: in the given form, or else in any."""

    @abstractmethod
    def read(self, entry: Entry) -> bytes | None:
        """The payload, after LMCache's header if it has one. None if the entry is gone."""

    @abstractmethod
    def put(self, name: str, payload: bytes) -> None:
        """Store `payload`. A reader sees all of it or none."""

    @abstractmethod
    def scan(self) -> Iterator[tuple[Entry, StoredName | None]]:
        """Everything but the store's records, each with what its name says, if it is recognised."""

    @abstractmethod
    def delete(self, entries: Iterable[Entry]) -> None:
        """Remove the entries. One that is gone already is no error."""

    @abstractmethod
    def copy(self, moves: Sequence[tuple[Entry, str]]) -> list[CopyOutcome]:
        """Give each found entry a second name, unless that name is taken. Needs the lock.

        No later write by LMCache to the first name changes what the second one holds.
        """

    @abstractmethod
    def copy_form(self, source: Entry, name: str) -> str:
        """The form in which `copy` would write `name`."""

    @abstractmethod
    def record_names(self) -> list[str]:
        """Records are small documents about the store, kept apart from its entries."""

    @abstractmethod
    def read_record(self, name: str) -> bytes | None: ...

    @abstractmethod
    def write_record(self, name: str, content: bytes | None) -> None:
        """Replace a record atomically, or remove it if `content` is None."""

    @abstractmethod
    def lock(self) -> AbstractContextManager[Callable[[], None]]:
        """Keep other runners out, until the block ends or this process dies.

        Gives a function that raises if the lock has been lost.
        """

    def get(self, name: str) -> bytes | None:
        [entry] = self.find([name])
        return None if entry is None else self.read(entry)

    def checksum(self, entry: Entry) -> bytes | None:
        payload = self.read(entry)
        return None if payload is None else xxhash.xxh3_128_digest(payload)

    def close(self) -> None:  # noqa: B027 (a directory holds nothing open)
        """Release connections."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _locked_error(self) -> StoreError:
        return StoreError(
            f"another keyengine process is changing the store {self.url}; wait for it to end",
            reason="locked",
        )


def check_name(name: str) -> None:
    if read_name(name) is None:
        raise StoreError(
            f"{quote(name)} is not an entry's name; pass one from KeyEngine.stored_names",
            reason="store_name",
        )
