"""Judges every old entry of a store, and gives the chosen ones their new names."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

from keyengine._util.batches import batched
from keyengine._util.scratch import scratch_database
from keyengine.migration.journal import PAGE_SIZE, Journal, Promotion
from keyengine.migration.reports import Report
from keyengine.migration.script import Judge
from keyengine.stores import Entry, Store
from keyengine.stores.base import CopyOutcome
from keyengine.targets import read_name

ProgressCallback: TypeAlias = Callable[[str, int, int | None], None]  # stage, done, total if known
_NO_EVIDENCE = ("not_in_log", "not_vouched", "other_deployment")
_Move: TypeAlias = tuple[Entry, str]


class Promotions:
    """The moves that a judge chose, held on disk."""

    def __init__(self, store: Store, report: Report, progress: ProgressCallback) -> None:
        self._store = store
        self._report = report
        self._progress = progress
        self.count = 0
        self._saw_other_names = False  # if the scan saw none, no new name is taken yet
        self._database = scratch_database(cache_megabytes=16)
        self._database.execute("CREATE TABLE moves (name, form, size, version, new_name)")

    def choose(self, judge: Judge, schema: int) -> None:
        judged = 0
        for found in batched(self._store.scan(), PAGE_SIZE):
            batch = [(entry, name) for entry, name in found if name and name.schema == schema]
            self._saw_other_names |= len(batch) < len(found)
            chosen = []
            for (entry, _), (new_name, reason) in zip(batch, judge.judge(batch), strict=True):
                if new_name is None:
                    self._report.skip(str(reason), entry.size)
                else:
                    chosen.append((entry.name, entry.form, entry.size, entry.version, new_name))
            self._database.executemany("INSERT INTO moves VALUES (?, ?, ?, ?, ?)", chosen)
            self.count += len(chosen)
            judged += len(batch)
            self._progress("scanning the store", judged, None)

    def preview(self) -> None:
        for moves in self._outstanding("checking"):
            for source, _ in moves:
                self._report.promoted.add(source.size)

    def make(self, journal: Journal, check_lock: Callable[[], None]) -> None:
        store = self._store
        report = self._report
        for outstanding in self._outstanding("promoting"):
            moves = self._with_versions(outstanding)
            if not moves:
                continue
            check_lock()
            page = [
                Promotion(old.name, old.form, str(old.version), name, store.copy_form(old, name))
                for old, name in moves
            ]
            journal.append(page)
            outcomes = store.copy(moves)
            for (source, _), outcome in zip(moves, outcomes, strict=True):
                if outcome == "gone":
                    report.skip("evicted", source.size)
                else:
                    tally = report.promoted if outcome == "copied" else report.already_promoted
                    tally.add(source.size)
            if set(outcomes) != {"copied"}:
                journal.rewrite_last(self._really_made(page, outcomes))
        check_lock()  # a Redis that restarted may have lost what was just made

    def _really_made(self, page: list[Promotion], outcomes: list[CopyOutcome]) -> list[Promotion]:
        """A name that exists is a live node's, unless a retried command has already made it."""
        found = self._store.find(
            [made.target for made in page], [made.target_form for made in page]
        )
        return [
            made
            for made, outcome, entry in zip(page, outcomes, found, strict=True)
            if outcome == "copied"
            or (outcome == "exists" and entry and entry.version == made.version)
        ]

    def _outstanding(self, stage: str) -> Iterator[list[_Move]]:
        rows = self._database.execute("SELECT * FROM moves")
        done = 0
        while batch := rows.fetchmany(PAGE_SIZE):
            names = [row[-1] for row in batch]
            taken = self._store.contains(names) if self._saw_other_names else [False] * len(names)
            moves = []
            for (name, form, size, version, new_name), is_taken in zip(batch, taken, strict=True):
                if is_taken:
                    self._report.already_promoted.add(size)
                else:
                    moves.append((Entry(name, form, size, version=version), new_name))
            yield moves
            done += len(batch)
            self._progress(stage, done, self.count)

    def _with_versions(self, moves: list[_Move]) -> list[_Move]:
        """Where the scan saw a version, that one was judged, and only it may be copied."""
        if all(source.version is not None for source, _ in moves):
            return moves
        found = self._store.find([old.name for old, _ in moves], [old.form for old, _ in moves])
        present = []
        for (source, new_name), entry in zip(moves, found, strict=True):
            if entry is None:
                self._report.skip("evicted", source.size)
            else:
                present.append((entry, new_name))
        return present

    def close(self) -> None:
        self._database.close()


def contradicted(journal: Journal, judge: Judge) -> Iterator[list[Promotion]]:
    """The earlier promotions that this judge has evidence against, in batches."""
    for batch in journal.batches():
        known = [(made, name) for made in batch if (name := read_name(made.source))]
        verdicts = judge.judge([(Entry(made.source, made.source_form, 0), n) for made, n in known])
        doubtful = [
            made
            for (made, _), (new_name, reason) in zip(known, verdicts, strict=True)
            if new_name != made.target and reason not in _NO_EVIDENCE
        ]
        if doubtful:
            yield doubtful
