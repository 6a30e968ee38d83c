"""What a store remembers of the logs that were applied to it, so that no later run forgets it.

It holds digests and times, and no token or salt. It outlives rollback and prune.
"""

from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import Literal, NamedTuple, Self

import msgspec
from msgspec import Struct

from keyengine.errors import MigrationError
from keyengine.migration.pages import Pages
from keyengine.stores import Store

MARK_BYTES = 16


class Witness(Struct, array_like=True, gc=False):
    """What one logged request addressed."""

    id: bytes  # equal whenever the same record is read, under any namespace or digest map
    entries: list[bytes]  # in the prompt's order
    marks: bytes  # the start of the schema 2 digest, for each leading entry that has one
    doubt: str  # why the others have none
    suspects: list[tuple[bytes, str]]  # entries that it may have written in their place, and why
    bypassed: bool
    loaded: int  # how many leading entries it found in the store
    started: float | None
    ended: float | None

    @classmethod
    def of_suspects(cls, suspects: list[tuple[bytes, str]]) -> Self:
        name = sha256(b"".join([entry for entry, _ in suspects])).digest()[:16]
        return cls(name, [], b"", "", suspects, False, 0, None, None)

    def mark(self, index: int) -> bytes:
        return self.marks[index * MARK_BYTES : (index + 1) * MARK_BYTES]


class Period(NamedTuple):
    start: float
    end: float


class Sighting(NamedTuple):
    """An entry that was in the store, and whose writer the log did not show."""

    entry: bytes
    written: float


class Page(Struct, omit_defaults=True, forbid_unknown_fields=True):
    format: Literal[1]
    witnesses: list[Witness] = []
    sightings: list[Sighting] = []
    ambiguous: list[bytes] = []  # shown by a journal, where no witness is left
    covered: list[Period] = []  # by logs that were declared whole
    gaps: list[Period] = []  # in which a node lost records
    trusted: bool = False  # whether a log was declared whole


class Evidence:
    """For one `LegacyShare`."""

    def __init__(self, store: Store, share: str) -> None:
        self._store = store
        self._pages = Pages(store, f"evidence-{share}")

    def __bool__(self) -> bool:
        return bool(self._pages.names or self._pages.lost)

    def latest_first(self) -> Iterator[Page]:
        for name in self._pages.lost + self._pages.names[::-1]:
            try:
                yield msgspec.msgpack.decode(self._store.read_record(name) or b"", type=Page)
            except msgspec.DecodeError:
                raise MigrationError(
                    f"the record {name} of the store {self._store.url} is lost, damaged or of a "
                    "later release, and with it what an earlier log showed. Restore it, or remove "
                    f"it and the record {self._pages.index_name}, and give every log again",
                    reason="records_lost",
                ) from None

    def add(self, pages: Iterable[Page]) -> None:
        before = len(self._pages.names)
        for page in pages:
            self._pages.append(msgspec.msgpack.encode(page))
        if len(self._pages.names) > before:
            self._pages.write_index()
