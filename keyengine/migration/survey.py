"""One scan of a store, held on disk, so that it can be read again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from keyengine.migration.spool import Columns, Spool, as_columns, from_columns
from keyengine.stores import Entry, Store
from keyengine.targets import StoredName


@dataclass
class Totals:
    entries: int = 0  # of the schema that is surveyed
    copy_bytes: int = 0  # the room that copies of them all would take
    others: int = 0
    of_namespace: int = 0  # those of the others that are in the new namespace


class Survey:
    """The entries of one schema."""

    def __init__(self, schema: int, namespace: str) -> None:
        self._schema = schema
        self._namespace = namespace
        self._batches: Spool[tuple[Columns, Columns]] = Spool()
        self.totals = Totals()

    def fill(self, store: Store, is_cancelled: Callable[[], bool] = lambda: False) -> Totals:
        schema = self._schema
        totals = Totals()
        for listed in store.listing():
            if is_cancelled():
                break
            found = store.describe(listed)
            entries = [entry for entry, name in found if name and name.schema == schema]
            names = [name for _, name in found if name and name.schema == schema]
            self._batches.append((as_columns(entries), as_columns(names)))
            totals.entries += len(entries)
            totals.copy_bytes += sum(map(store.copy_cost, entries))
            if len(entries) < len(found):
                totals.others += len(found) - len(entries)
                owners = [name.namespace for _, name in found if name]
                totals.of_namespace += owners.count(self._namespace)
        return totals

    def __iter__(self) -> Iterator[list[tuple[Entry, StoredName]]]:
        for entries, names in self._batches:
            pairs = zip(from_columns(Entry, entries), from_columns(StoredName, names), strict=True)
            yield list(pairs)

    def close(self) -> None:
        self._batches.close()
