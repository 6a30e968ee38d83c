"""Checks, withdraws or undoes the promotions in a journal."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from keyengine.errors import MigrationError
from keyengine.migration.journal import Promotion
from keyengine.migration.promote import is_erased
from keyengine.migration.reports import Rollback, Verification
from keyengine.migration.script import Judge
from keyengine.stores import Entry, Store
from keyengine.stores.erasures import Erasures
from keyengine.targets import read_name

_MOST_EXAMPLES = 10
_NO_EVIDENCE = ("not_in_log", "not_vouched", "other_deployment")
_State: TypeAlias = Literal["equal", "damaged", "missing", "unknown"]


class _Found(NamedTuple):
    made: Promotion
    source: Entry | None
    target: Entry | None


def _targets(store: Store, batch: Sequence[Promotion]) -> list[Entry | None]:
    return store.find([made.target for made in batch], [made.target_form for made in batch])


def _as_found(store: Store, batch: Sequence[Promotion]) -> Iterator[_Found]:
    sources = store.find([made.source for made in batch], [made.source_form for made in batch])
    return map(_Found, batch, sources, _targets(store, batch))


def _have_equal_bytes(store: Store, source: Entry | None, target: Entry) -> bool:
    checksum = None if source is None else store.checksum(source)
    return checksum is not None and checksum == store.checksum(target)


def _state(store: Store, found: _Found) -> _State:
    made, source, target = found
    is_source_intact = source is not None and source.version == made.version
    if target is None:
        return "missing" if is_source_intact else "unknown"
    if source is not None and target.inode is not None and target.inode == source.inode:
        # One file under two names always equals itself; only a write in place can harm it.
        return "equal" if is_source_intact else "damaged"
    if _have_equal_bytes(store, source, target):
        return "equal"
    return "damaged" if is_source_intact else "unknown"


def _after_a_change(found: _Found) -> _State:
    made, source, target = found
    return "missing" if not target and source and source.version == made.version else "unknown"


def verify(
    store: Store, batch: Sequence[Promotion], erasures: Erasures, result: Verification
) -> None:
    for found in _as_found(store, batch):
        made = found.made
        if found.target is None and is_erased(erasures, made.target):
            result.erased += 1
            continue
        state = _state(store, found)
        if state == "damaged":
            # Either entry may have been evicted or rewritten between finding and reading it.
            [again] = _as_found(store, [made])
            state = state if again == found else _after_a_change(again)
        result.equal += state == "equal"
        result.missing += state == "missing"
        result.not_comparable += state == "unknown"
        result.damaged += state == "damaged"
        if state == "damaged" and len(result.examples) < _MOST_EXAMPLES:
            result.examples.append(made.target)


def has_lost_a_source(store: Store, batch: Sequence[Promotion]) -> bool:
    return any(target and not source for _, source, target in _as_found(store, batch))


def undo(store: Store, batch: Sequence[Promotion], result: Rollback) -> None:
    doomed = []
    for made, source, target in _as_found(store, batch):
        if target is None:
            # A killed run may have left half of a Redis pair.
            doomed.append(Entry(made.target, made.target_form, 0))
        elif target.version == made.version or _have_equal_bytes(store, source, target):
            doomed.append(target)
            result.removed.add(target.size)
        else:
            result.kept.add(target.size)
    store.delete(doomed)


def contradicted_by(judge: Judge, batch: Sequence[Promotion]) -> list[Promotion]:
    """Those that a script's own judge would not make again, for a reason that is evidence."""
    known = [(made, name) for made in batch if (name := read_name(made.source))]
    verdicts = judge.judge([(Entry(made.source, made.source_form, 0), n) for made, n in known])
    return [
        made
        for (made, _), (new_name, reason) in zip(known, verdicts, strict=True)
        if new_name != made.target and reason not in _NO_EVIDENCE
    ]


def withdraw(store: Store, batch: Sequence[Promotion]) -> None:
    """Whatever has these names goes. If a node has since written one, that costs a miss."""
    before = _targets(store, batch)
    store.delete(
        entry or Entry(made.target, made.target_form, 0)
        for made, entry in zip(batch, before, strict=True)
    )
    after = _targets(store, batch)
    if left := [old for old, new in zip(before, after, strict=True) if old and old == new]:
        raise MigrationError(
            f"{len(left):,} promoted entries may be wrong hits, and are still there after they "
            f"were deleted, such as {left[0].name}; remove them, and run the command again",
            reason="not_withdrawn",
        )
