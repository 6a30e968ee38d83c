"""What a store holds, by schema, namespace and tenant."""

from collections.abc import Iterator

from msgspec import Struct

from keyengine._util.batches import batched
from keyengine.stores.base import Store
from keyengine.stores.reader import Entry


class Tally(Struct):
    """A count of entries, and of their bytes."""

    entries: int = 0
    bytes: int = 0

    def add(self, size: int) -> None:
        self.entries += 1
        self.bytes += size


class Holding(Tally, kw_only=True):
    """Schemas 0 and 1 look alike and count as 1. Unrecognised names have no schema."""

    schema: int | None
    namespace: str | None
    tenant: str | None


def holdings(store: Store) -> list[Holding]:
    """The latest schema comes first, and unrecognised names last."""
    groups: dict[tuple[int, str, str | None] | None, Holding] = {}
    for entry, known in store.scan():
        owner = None if known is None else (known.schema, known.namespace, known.tenant)
        if owner not in groups:
            schema, namespace, tenant = owner or (None, None, None)
            groups[owner] = Holding(schema=schema, namespace=namespace, tenant=tenant)
        groups[owner].add(entry.size)
    return sorted(groups.values(), key=_place)


def _place(holding: Holding) -> tuple[int, str, str]:
    return -(holding.schema or 0), holding.namespace or "", holding.tenant or ""


def delete_counting(store: Store, entries: Iterator[Entry], *, dry_run: bool) -> Tally:
    tally = Tally()
    for batch in batched(entries, 1000):
        if not dry_run:
            store.delete(batch)
        for entry in batch:
            tally.add(entry.size)
    return tally
