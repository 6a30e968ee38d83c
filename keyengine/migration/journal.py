"""The list of what `apply` made. A page is written before its entries, so a crash hides none."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import msgspec

from keyengine._util.scratch import scratch_database
from keyengine.errors import MigrationError
from keyengine.stores import Store

PAGE_SIZE = 1000


class Promotion(NamedTuple):
    source: str
    source_form: str
    version: str  # the source's when it was copied, and so the target's too
    target: str
    target_form: str


class Journal:
    def __init__(self, store: Store, script: str, deployment: str) -> None:
        self._store = store
        self._prefix = f"journal-{script}-{deployment}-"
        self._pages = [name for name in store.record_names() if name.startswith(self._prefix)]

    def append(self, promotions: Sequence[Promotion]) -> None:
        number = int(self._pages[-1].removeprefix(self._prefix)) + 1 if self._pages else 0
        self._pages.append(f"{self._prefix}{number:09}")
        self.rewrite_last(promotions)

    def rewrite_last(self, promotions: Sequence[Promotion]) -> None:
        self._store.write_record(self._pages[-1], zlib.compress(msgspec.json.encode(promotions), 1))

    def strike(self, promotions: Sequence[Promotion]) -> None:
        """Record that these were removed again, as entries with no version."""
        self.append([made._replace(version="") for made in promotions])

    def batches(self) -> Iterator[list[Promotion]]:
        """Each target once, as it was last made: a resumed run lists some a second time."""
        with closing(scratch_database(cache_megabytes=64)) as database:
            database.execute(
                "CREATE TABLE made (source, source_form, version, target, target_form)"
            )
            for page in self._pages:
                database.executemany("INSERT INTO made VALUES (?, ?, ?, ?, ?)", self._read(page))
            rows = database.execute(
                "SELECT * FROM (SELECT max(rowid), * FROM made GROUP BY target, target_form) "
                "WHERE version != ''"
            )
            while batch := rows.fetchmany(PAGE_SIZE):
                yield [Promotion(*row[1:]) for row in batch]

    def _read(self, page: str) -> list[Promotion]:
        try:
            content = zlib.decompress(self._store.read_record(page) or b"")
            return msgspec.json.decode(content, type=list[Promotion])
        except (zlib.error, msgspec.DecodeError):
            raise MigrationError(
                f"the record {page} of the store {self._store.url} is damaged; restore it, or undo "
                "the migration with `keyengine store erase --namespace`, and remove the record"
            ) from None

    def clear(self) -> None:
        while self._pages:
            self._store.write_record(self._pages.pop(), None)
