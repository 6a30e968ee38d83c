"""What a store holds, by schema, namespace and tenant; and erasing one tenant or namespace."""

from collections.abc import Iterator

from msgspec import Struct

from keyengine.batches import batched
from keyengine.errors import ConfigError
from keyengine.key import SCHEMA
from keyengine.stores.base import Entry, Store


class Tally(Struct):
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
    groups: dict[tuple[int, str, str], Holding] = {}
    for entry, known in store.scan():
        key = (known.schema, known.namespace, known.tenant or "") if known else (0, "", "")
        if key not in groups:
            groups[key] = Holding(
                schema=key[0] or None, namespace=key[1] or None, tenant=key[2] or None
            )
        groups[key].add(entry.size)
    return [groups[key] for key in sorted(groups, key=lambda key: (-key[0], key))]


def erase(
    store: Store, *, tenant: str | None = None, namespace: str | None = None, dry_run: bool = False
) -> Tally:
    """Delete the schema 2 entries that have this tenant handle, this namespace id, or both."""
    if tenant is None and namespace is None:
        raise ConfigError("name a tenant or a namespace to erase")

    def chosen() -> Iterator[Entry]:
        for entry, known in store.scan():
            if (
                known is not None
                and known.schema == SCHEMA
                and tenant in (None, known.tenant)
                and namespace in (None, known.namespace)
            ):
                yield entry

    return delete_counting(store, chosen(), dry_run=dry_run)


def delete_counting(store: Store, entries: Iterator[Entry], *, dry_run: bool) -> Tally:
    tally = Tally()
    for batch in batched(entries, 1000):
        if not dry_run:
            store.delete(batch)
        for entry in batch:
            tally.add(entry.size)
    return tally
