"""The chains of keys that one request reads and writes."""

from msgspec import Struct

from keyengine.key import Keys
from keyengine.legacy.keys import LegacyKeys


class Plan(Struct, frozen=True):
    """The chains of keys for one request. If both are empty, it bypasses the cache.

    Look up every chain in `reads`, and use the one with the longest hit; the first wins a tie.
    Store each chunk under every chain in `writes`, chunks that hit under another chain included.
    `no_legacy` says why a phase that has legacy keys gives this request none.
    """

    reads: tuple[Keys | LegacyKeys, ...]
    writes: tuple[Keys | LegacyKeys, ...]
    no_legacy: str | None = None
