"""The tenants that were erased from a store, so that no migration brings them back.

Each erasure is a record of its own, and the record's name says it all. The name holds the tenant's
handle, never its salt.
"""

import re
from collections.abc import Iterable

from keyengine.key import ABSENT
from keyengine.stores.base import Store

ERASED = "erased-"
_RECORD = re.compile(rf"{ERASED}([0-9a-f]{{24}})-([0-9a-f]{{16}}|{ABSENT})")


class Erasures:
    def __init__(self, record_names: Iterable[str]) -> None:
        matches = filter(None, map(_RECORD.fullmatch, record_names))
        self._erased = {match.groups() for match in matches}

    def covers(self, tenant: str | None, namespace: str) -> bool:
        return (tenant, ABSENT) in self._erased or (tenant, namespace) in self._erased

    def __bool__(self) -> bool:
        return bool(self._erased)


def read_erasures(store: Store) -> Erasures:
    return Erasures(store.record_names())


def record_erasure(store: Store, tenant: str, namespace: str | None) -> None:
    """With no `namespace`, the tenant is erased from all."""
    store.write_record(f"{ERASED}{tenant}-{namespace or ABSENT}", b"erased\n")
