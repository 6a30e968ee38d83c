"""Erases one tenant, one namespace, or a tenant in a namespace."""

import re
from collections.abc import Iterator
from contextlib import nullcontext

from keyengine.errors import ConfigError
from keyengine.key import SCHEMA, tenant_handle
from keyengine.stores.base import Store
from keyengine.stores.inventory import Tally, delete_counting
from keyengine.stores.reader import Entry

TENANT_DIGITS = 24
NAMESPACE_DIGITS = 16


def erase(
    store: Store,
    *,
    salt: str | None = None,
    tenant: str | None = None,
    namespace: str | None = None,
    dry_run: bool = False,
) -> Tally:
    """Delete the schema 2 entries of a tenant, of a namespace id, or of both together.

    Name the tenant by its `salt` or by its handle. `dry_run` only counts. Legacy entries stay.
    """
    if salt is not None:
        if tenant is not None or not salt:
            raise ConfigError("give either a tenant's handle or a salt that is not empty")
        tenant = tenant_handle(salt)
    if tenant is None and namespace is None:
        raise ConfigError("name a tenant or a namespace to erase")
    check_id("tenant", tenant, TENANT_DIGITS)
    check_id("namespace", namespace, NAMESPACE_DIGITS)
    # Without the lock, a running migration would promote the entries again.
    with nullcontext() if dry_run else store.lock():
        return delete_counting(store, _entries_of(store, tenant, namespace), dry_run=dry_run)


def check_id(argument: str, value: object, digits: int) -> None:
    """A salt given in a handle's place would erase nothing. It is not quoted, for that reason."""
    is_valid = isinstance(value, str) and re.fullmatch(f"[0-9a-f]{{{digits}}}", value)
    if value is not None and not is_valid:
        raise ConfigError(f"{argument} takes {digits} hex digits, as `keyengine store` lists")


def _entries_of(store: Store, tenant: str | None, namespace: str | None) -> Iterator[Entry]:
    for entry, known in store.scan():
        if (
            known is not None
            and known.schema == SCHEMA
            and tenant in (None, known.tenant)
            and namespace in (None, known.namespace)
        ):
            yield entry
