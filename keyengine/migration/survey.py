"""One scan of a store, held on disk, so that it can be read again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from keyengine.migration.spool import Spool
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
        self._batches: Spool[list[tuple[Entry, StoredName]]] = Spool()
        self.totals = Totals()

    def fill(self, store: Store, is_cancelled: Callable[[], bool] = lambda: False) -> Totals:
        totals = Totals()
        for listed in store.listing():
            if is_cancelled():
                break
            found = store.describe(listed)
            batch = [(entry, name) for entry, name in found if name and name.schema == self._schema]
            self._batches.append(batch)
            totals.entries += len(batch)
            totals.copy_bytes += sum([store.copy_cost(entry) for entry, _ in batch])
            if len(batch) < len(found):
                totals.others += len(found) - len(batch)
                owners = [name.namespace for _, name in found if name]
                totals.of_namespace += owners.count(self._namespace)
        return totals

    def __iter__(self) -> Iterator[list[tuple[Entry, StoredName]]]:
        return iter(self._batches)

    def close(self) -> None:
        self._batches.close()
