"""Checks or undoes the promotions in a journal."""

from collections.abc import Iterator, Sequence

from keyengine.migration.journal import Promotion
from keyengine.migration.reports import Rollback, Verification
from keyengine.stores import Entry, Store

_MOST_EXAMPLES = 10


def _as_found(
    store: Store, batch: Sequence[Promotion]
) -> Iterator[tuple[Promotion, Entry | None, Entry | None]]:
    sources = store.find([made.source for made in batch], [made.source_form for made in batch])
    targets = store.find([made.target for made in batch], [made.target_form for made in batch])
    return zip(batch, sources, targets, strict=True)


def verify(store: Store, batch: Sequence[Promotion], result: Verification) -> None:
    for made, source, target in _as_found(store, batch):
        is_source_intact = source is not None and source.version == made.version
        if target is None:
            result.missing += is_source_intact
            result.not_comparable += not is_source_intact
            continue
        if source is not None and target.inode is not None and target.inode == source.inode:
            # One file under two names always equals itself; only a write in place can harm it.
            is_sound: bool | None = is_source_intact
        elif source is not None and store.checksum(source) == store.checksum(target):
            is_sound = True
        else:
            is_sound = False if is_source_intact else None
        result.equal += is_sound is True
        result.not_comparable += is_sound is None
        if is_sound is False:
            result.damaged += 1
            if len(result.examples) < _MOST_EXAMPLES:
                result.examples.append(made.target)


def has_lost_a_source(store: Store, batch: Sequence[Promotion]) -> bool:
    return any(target and not source for _, source, target in _as_found(store, batch))


def undo(store: Store, batch: Sequence[Promotion], result: Rollback) -> None:
    doomed = []
    for made, source, target in _as_found(store, batch):
        if target is None:
            # A killed run may have left half of a Redis pair.
            doomed.append(Entry(made.target, made.target_form, 0))
        elif target.version == made.version or (
            source is not None and store.checksum(source) == store.checksum(target)
        ):
            doomed.append(target)
            result.removed.add(target.size)
        else:
            result.kept.add(target.size)
    store.delete(doomed)
