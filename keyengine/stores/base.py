"""What writers and the migration need of a store, beyond reading it."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, TypeAlias

import xxhash
from msgspec import Struct

from keyengine._util.batches import batched
from keyengine.errors import StoreError, quote
from keyengine.stores.directory_names import flattened_in_files
from keyengine.stores.reader import Entry, StoreReader
from keyengine.targets import StoredName, read_name

# "gone" is a source that was evicted or rewritten since it was found.
CopyOutcome: TypeAlias = Literal["copied", "exists", "gone"]
LISTING_BATCH = 1000


class Room(Struct, frozen=True, kw_only=True):
    """How much more a store can take, and what it does when it is full."""

    free_bytes: int | None = None  # None if there is no limit, or none is known
    eviction: str | None = None  # the policy by which it makes room, if it does
    may_evict_records: bool = False
    is_known: bool = True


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

    def listing(self) -> Iterator[list[Any]]:
        """The cheap half of `scan`: batches that mean something only to `describe`."""
        return batched(self.scan(), LISTING_BATCH)

    def describe(self, batch: list[Any]) -> list[tuple[Entry, StoredName | None]]:
        """The rest of `scan`, for one batch of `listing`. Another process may do it."""
        return batch

    def reopener(self) -> Callable[[], "Store"] | None:
        """A function that can be pickled, and opens this store in another process.

        None if there is none. Such processes may `describe` and `copy` at once, under one lock.
        """
        return None

    def flatten(self, text: str) -> dict[str, str]:
        """How `scan` would give back a part of a legacy name, in each form that may change it."""
        return flattened_in_files(text)

    def room(self) -> Room:
        return Room(is_known=False)

    def copy_cost(self, source: Entry) -> int:
        """About how many of `room`'s bytes a copy of `source` takes."""
        return source.size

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
