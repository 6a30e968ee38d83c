"""Where KV entries live: a directory, or Redis. docs/stores.md gives the layouts."""

from keyengine.stores.base import Entry, Store
from keyengine.stores.lookup import Hit, lookup
from keyengine.stores.urls import open_store

__all__ = ["Entry", "Hit", "Store", "lookup", "open_store"]
