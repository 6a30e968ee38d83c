"""The list of what `apply` made. A page is written before its entries, so a crash hides none."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import msgspec

from keyengine._util.scratch import scratch_database
from keyengine.errors import MigrationError
from keyengine.migration.pages import Pages
from keyengine.stores import Store

PAGE_SIZE = 1000
_TITLE = "journal-"


class Promotion(NamedTuple):
    source: str
    source_form: str
    version: str  # the source's when it was copied, and so the target's too; "" once withdrawn
    target: str
    target_form: str


def encode_page(promotions: Sequence[tuple[str, ...]]) -> bytes:
    """Each item has the fields of a `Promotion`."""
    return zlib.compress(msgspec.json.encode(promotions), 1)


def _read_page(store: Store, name: str) -> list[Promotion] | None:
    try:
        content = zlib.decompress(store.read_record(name) or b"")
        return msgspec.json.decode(content, type=list[Promotion])
    except (zlib.error, msgspec.DecodeError):
        return None


def _loss(store: Store, names: Sequence[str]) -> MigrationError:
    return MigrationError(
        f"{len(names):,} page(s) of the journal in the store {store.url} are lost or damaged, such "
        f"as the record {names[0]}, so the entries that they list cannot be checked, withdrawn or "
        "rolled back. Restore the records, or remove those entries with `keyengine store erase "
        "--namespace` and run `keyengine migrate rollback`",
        reason="records_lost",
    )


def every_promotion(store: Store) -> Iterator[list[Promotion]]:
    """The pages of all journals, as they are."""
    for name in store.record_names():
        if name.startswith(_TITLE):
            page = _read_page(store, name)
            if page is None:
                raise _loss(store, [name])
            yield page


class Journal:
    """One script's promotions for one deployment. Reading passes over a page that is damaged."""

    def __init__(self, store: Store, script: str, deployment: str) -> None:
        self._store = store
        self._pages = Pages(store, f"{_TITLE}{script}-{deployment}")
        self._damaged: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._pages.names or self._pages.lost)

    @property
    def predates_evidence(self) -> bool:
        """Whether the first release wrote it, which kept no record of the log."""
        return bool(self) and not self._pages.has_index

    def begin(self) -> None:
        if not self._pages.has_index:
            self._pages.write_index()

    def append(self, page: bytes) -> str:
        """Add a page from `encode_page`, and give its record's name."""
        return self._pages.append(page)

    def rewrite(self, name: str, page: bytes) -> None:
        self._store.write_record(name, page)

    def strike(self, promotions: Sequence[Promotion]) -> None:
        """Record that these were removed again, as entries with no version."""
        self.append(encode_page([made._replace(version="") for made in promotions]))

    def seal(self) -> None:
        self._pages.write_index()
        self._damaged.update(self._pages.vanished())
        self.check_whole()

    @property
    def is_whole(self) -> bool:
        """Whether no page is lost, and none was found damaged."""
        return not (self._pages.lost or self._damaged)

    def check_whole(self) -> None:
        if not self.is_whole:
            raise _loss(self._store, sorted({*self._pages.lost, *self._damaged}))

    def pages(self) -> Iterator[list[Promotion]]:
        for name in list(self._pages.names):
            page = _read_page(self._store, name)
            if page is None:
                self._damaged.add(name)
            else:
                yield page

    def batches(self) -> Iterator[list[Promotion]]:
        """Each target once, as it was last made: a resumed run lists some a second time."""
        with closing(scratch_database(cache_megabytes=32)) as database:
            database.execute(
                "CREATE TABLE made (source, source_form, version, target, target_form)"
            )
            for page in self.pages():
                database.executemany("INSERT INTO made VALUES (?, ?, ?, ?, ?)", page)
            rows = database.execute(
                "SELECT * FROM (SELECT max(rowid), * FROM made GROUP BY target, target_form) "
                "WHERE version != ''"
            )
            while batch := rows.fetchmany(PAGE_SIZE):
                yield [Promotion(*row[1:]) for row in batch]

    def clear(self) -> None:
        self._pages.clear()
