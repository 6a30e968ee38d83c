"""Where KV entries live: a directory, Redis or S3. docs/stores.md gives the layouts."""

from keyengine.legacy.lmcache_names import LMCacheScope
from keyengine.stores.base import CopyOutcome, Room, Store
from keyengine.stores.erasure import erase
from keyengine.stores.inventory import Tally
from keyengine.stores.lookup import Hit, lookup
from keyengine.stores.reader import Entry, StoreReader
from keyengine.stores.urls import open_store
from keyengine.targets import StoredName, read_name

__all__ = [
    "CopyOutcome",
    "Entry",
    "Hit",
    "LMCacheScope",
    "Room",
    "Store",
    "StoreReader",
    "StoredName",
    "Tally",
    "erase",
    "lookup",
    "open_store",
    "read_name",
]
