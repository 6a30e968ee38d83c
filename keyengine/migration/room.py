"""Whether a store can take the promoted entries. A full one would evict others, or refuse."""

from collections.abc import Iterable

from keyengine.migration.promote import Move
from keyengine.migration.spool import Spool
from keyengine.migration.survey import Totals
from keyengine.stores import Store
from keyengine.stores.base import Room

_JOURNAL_BYTES_AN_ENTRY = 128


def fits_anyway(totals: Totals, free_bytes: int) -> bool:
    """Whether there is room even if every entry is promoted."""
    return totals.copy_bytes + totals.entries * _JOURNAL_BYTES_AN_ENTRY <= free_bytes


def bytes_needed(store: Store, pages: Iterable[list[Move]], held: Spool[list[Move]]) -> int:
    """It takes all pages, and leaves them in `held`."""
    needed = 0
    for page in pages:
        held.append(page)
        needed += sum([store.copy_cost(source) for source, _ in page])
        needed += len(page) * _JOURNAL_BYTES_AN_ENTRY
    return needed


def shortage(store: Store, room: Room, needed: int) -> str:
    effect = "evict entries to take them" if room.eviction else "refuse the nodes' writes too"
    return (
        f"the promoted entries need about {needed:,} bytes, and the store {store.url} has "
        f"{room.free_bytes:,} free. It would {effect}. Free that much disk, or raise Redis's "
        "maxmemory, or move by phase 'dual'"
    )
