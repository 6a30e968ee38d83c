"""Judges every old entry of a store, and gives the chosen ones their new names."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from keyengine._util.batches import batched
from keyengine.migration.journal import PAGE_SIZE, Journal, Promotion, encode_page
from keyengine.migration.reports import Report
from keyengine.migration.script import Judge
from keyengine.migration.spool import Columns, as_columns, from_columns, from_rows
from keyengine.migration.survey import Survey
from keyengine.migration.workers import Workers
from keyengine.stores import Entry, Store
from keyengine.stores.erasures import Erasures, read_erasures
from keyengine.stores.inventory import Tally
from keyengine.targets import read_name

ProgressCallback: TypeAlias = Callable[[str, int, int | None], None]  # stage, done, total if known
Move: TypeAlias = tuple[Entry, str]
# Each page of the journal waits for the disk, so a large store gets larger ones.
_PAGES_OF_A_LARGE_STORE = 32
_LARGEST_PAGE = 5000
# The runner judges on while the workers are slow, and they copy on while it waits for the disk.
_BYTES_AHEAD = 48 << 20


class Moves(list[Move]):
    """One page. It goes to a worker, so it pickles as columns."""

    def __reduce__(self) -> tuple[Any, ...]:
        sources = as_columns([source for source, _ in self])
        return _moves_from, (sources, [name for _, name in self])


def _moves_from(sources: Columns, names: list[str]) -> Moves:
    return Moves(zip(from_columns(Entry, sources), names, strict=True))


class _Result(NamedTuple):
    copied: Tally
    taken: Tally
    gone: Tally


class _Outstanding(NamedTuple):
    moves: list[Move]
    settled: _Result  # of the other moves


class _Copied(NamedTuple):
    result: _Result
    corrected_page: bytes | None


def is_erased(erasures: Erasures, new_name: str) -> bool:
    name = read_name(new_name) if erasures else None
    return name is not None and erasures.covers(name.tenant, name.namespace)


class Promoter:
    """Each stage takes pages from the one before, so that workers copy while this one judges."""

    def __init__(
        self, store: Store, workers: Workers, report: Report, progress: ProgressCallback
    ) -> None:
        self._store = store
        self._workers = workers
        self._report = report
        self._progress = progress
        self.chosen = 0
        self._judged = 0
        self._total = 0

    def choose(self, judge: Judge, survey: Survey) -> Iterator[list[Move]]:
        """The moves that are still to be made, in pages."""
        self._total = survey.totals.entries
        size = min(max(self._total // _PAGES_OF_A_LARGE_STORE, PAGE_SIZE), _LARGEST_PAGE)
        pages = map(Moves, batched(chain.from_iterable(self._judge(judge, survey)), size))
        for page in pages:
            # If the scan saw no other names, no new name is taken yet.
            if survey.totals.others or any(source.version is None for source, _ in page):
                for moves, settled in self._workers.map(_outstanding, chain([page], pages)):
                    self._count(settled)
                    if moves:
                        yield moves
            else:
                yield page

    def _judge(self, judge: Judge, survey: Survey) -> Iterator[list[Move]]:
        erasures = read_erasures(self._store) or None
        for batch in survey:
            moves = []
            for (entry, _), (new_name, reason) in zip(batch, judge.judge(batch), strict=True):
                if new_name is None:
                    self._report.skip(str(reason), entry.size)
                elif not entry.size:
                    self._report.skip("empty", 0)
                elif erasures is not None and is_erased(erasures, new_name):
                    self._report.skip("erased", entry.size)
                else:
                    moves.append((entry, new_name))
            self.chosen += len(moves)
            self._judged += len(batch)
            self._progress("scanning the store", self._judged, self._total)
            yield moves

    def preview(self, pages: Iterable[list[Move]]) -> None:
        for page in pages:
            for source, _ in page:
                self._report.promoted.add(source.size)

    def make(
        self, pages: Iterable[list[Move]], journal: Journal, before_page: Callable[[], None]
    ) -> None:
        listed: deque[str] = deque()

        def journalled() -> Iterator[list[Move]]:
            for page in pages:
                before_page()
                listed.append(journal.append(encode_page(_lines(self._store, page))))
                yield page

        report = self._report
        for result, corrected_page in self._workers.map(_copy, journalled(), _BYTES_AHEAD):
            before_page()  # the workers may be far behind the journal
            record = listed.popleft()
            if corrected_page is not None:
                journal.rewrite(record, corrected_page)
            self._count(result)
            self._progress("promoting", report.promoted.entries, None)

    def _count(self, result: _Result) -> None:
        report = self._report
        _add(report.promoted, result.copied)
        _add(report.already_promoted, result.taken)
        if result.gone.entries:
            _add(report.skipped.setdefault("evicted", Tally()), result.gone)


def _add(total: Tally, part: Tally) -> None:
    total.entries += part.entries
    total.bytes += part.bytes


def _lines(store: Store, moves: list[Move]) -> list[tuple[str, ...]]:
    form = store.copy_form
    return [(old.name, old.form, str(old.version), name, form(old, name)) for old, name in moves]


def _outstanding(store: Store, moves: list[Move]) -> _Outstanding:
    settled = _Result(Tally(), Tally(), Tally())
    free = Moves()
    for move, is_taken in zip(moves, store.contains([name for _, name in moves]), strict=True):
        source, _ = move
        if is_taken:
            settled.taken.add(source.size)
        else:
            free.append(move)
    # Where the scan saw a version, that one was judged, and only it may be copied.
    if all(source.version is not None for source, _ in free):
        return _Outstanding(free, settled)
    found = store.find([old.name for old, _ in free], [old.form for old, _ in free])
    present = Moves()
    for (source, new_name), entry in zip(free, found, strict=True):
        if entry is None:
            settled.gone.add(source.size)
        else:
            present.append((entry, new_name))
    return _Outstanding(present, settled)


def _copy(store: Store, moves: list[Move]) -> _Copied:
    outcomes = store.copy(moves)
    if outcomes.count("copied") == len(moves):
        whole = Tally(len(moves), sum([source.size for source, _ in moves]))
        return _Copied(_Result(whole, Tally(), Tally()), None)
    result = _Result(Tally(), Tally(), Tally())
    tallies = {"copied": result.copied, "exists": result.taken, "gone": result.gone}
    for (source, _), outcome in zip(moves, outcomes, strict=True):
        tallies[outcome].add(source.size)
    # A name that exists is a live node's, unless a retried command has already made it.
    page = from_rows(Promotion, _lines(store, moves))
    found = store.find([made.target for made in page], [made.target_form for made in page])
    really_made = [
        made
        for made, outcome, entry in zip(page, outcomes, found, strict=True)
        if outcome == "copied" or (outcome == "exists" and entry and entry.version == made.version)
    ]
    return _Copied(result, encode_page(really_made))
