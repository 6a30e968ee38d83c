"""What writers and the migration need of a store, beyond reading it."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Literal, TypeAlias

import xxhash

from keyengine.errors import StoreError, quote
from keyengine.stores.reader import Entry, StoreReader
from keyengine.targets import StoredName, read_name

# "gone" is a source that was evicted or rewritten since it was found.
CopyOutcome: TypeAlias = Literal["copied", "exists", "gone"]


class Store(StoreReader):
    """A store that can also be written, listed and migrated."""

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

    def checksum(self, entry: Entry) -> bytes | None:
        payload = self.read(entry)
        return None if payload is None else xxhash.xxh3_128_digest(payload)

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
