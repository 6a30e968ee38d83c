"""Erases one tenant, one namespace, or a tenant in a namespace."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple, Protocol, Self, runtime_checkable

from keyengine.errors import ConfigError
from keyengine.key import SCHEMA, tenant_handle
from keyengine.stores.base import Store
from keyengine.stores.erasures import record_erasure
from keyengine.stores.inventory import Tally, delete_counting
from keyengine.stores.reader import Entry
from keyengine.targets import StoredName, read_name

TENANT_DIGITS = 24
NAMESPACE_DIGITS = 16


class Owners(NamedTuple):
    """Whose entries to erase. An empty set stands for all."""

    tenants: frozenset[str]
    namespaces: frozenset[str]

    @classmethod
    def of_one(cls, tenant: str | None, namespace: str | None) -> Self:
        return cls(frozenset(filter(None, [tenant])), frozenset(filter(None, [namespace])))

    def own(self, known: StoredName | None) -> bool:
        if known is None or (self.tenants and known.tenant not in self.tenants):
            return False
        # A legacy name has a tenant on the MP path, and never a namespace id.
        return not self.namespaces or (
            known.schema == SCHEMA and known.namespace in self.namespaces
        )

    def entries_in(self, store: Store) -> Iterator[Entry]:
        for entry, known in store.scan():
            # An empty entry holds no KV, but its name may hold the salt.
            if self.own(known if entry.size else read_name(entry.name)):
                yield entry

    def delete_from(self, store: Store, also: Iterable[Entry] = ()) -> Tally:
        """Needs the lock: a running migration would promote the entries again."""
        # A namespace alone is not recorded, since erasing it is the way to start a migration over.
        for tenant in self.tenants:
            for namespace in self.namespaces or {None}:
                record_erasure(store, tenant, namespace)
        return delete_counting(store, chain(also, self.entries_in(store)), dry_run=False)

    def delete_history_of(self, store: Store, also: Iterable[Entry] = ()) -> None:
        if isinstance(store, KeepsHistory):
            names = {entry.name for entry in also}
            store.delete_history(lambda name: name in names or self.own(read_name(name)))


@runtime_checkable
class KeepsHistory(Protocol):
    """A store that may still hold what was deleted."""

    def delete_history(self, is_doomed: Callable[[str], bool]) -> None: ...


def erase(
    store: Store,
    *,
    salt: str | None = None,
    tenant: str | None = None,
    namespace: str | None = None,
    dry_run: bool = False,
) -> Tally:
    """Delete the entries whose names show a tenant, a namespace id, or both together.

    Name the tenant by its `salt` or by its handle. No migration promotes to it afterwards.
    `dry_run` only counts.
    """
    if salt is not None:
        if tenant is not None or not salt:
            raise ConfigError("give either a tenant's handle or a salt that is not empty")
        tenant = tenant_handle(salt)
    if tenant is None and namespace is None:
        raise ConfigError("name a tenant or a namespace to erase")
    check_id("tenant", tenant, TENANT_DIGITS)
    check_id("namespace", namespace, NAMESPACE_DIGITS)
    owners = Owners.of_one(tenant, namespace)
    if dry_run:
        return delete_counting(store, owners.entries_in(store), dry_run=True)
    with store.lock():
        erased = owners.delete_from(store)
        owners.delete_history_of(store)
    return erased


def check_id(argument: str, value: object, digits: int) -> None:
    """A salt given in a handle's place would erase nothing. It is not quoted, for that reason."""
    is_valid = isinstance(value, str) and re.fullmatch(f"[0-9a-f]{{{digits}}}", value)
    if value is not None and not is_valid:
        raise ConfigError(f"{argument} takes {digits} hex digits, as `keyengine store` lists")
