"""One `plan` or `apply`. What can refuse comes first, then what makes the store safer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from keyengine.engine import KeyEngine
from keyengine.errors import MigrationError
from keyengine.logs import LogEntry
from keyengine.migration import cautions, review
from keyengine.migration.case import Case
from keyengine.migration.deployment import LegacyShare
from keyengine.migration.evidence import Evidence
from keyengine.migration.journal import Journal
from keyengine.migration.ledger import case_of
from keyengine.migration.promote import Move, ProgressCallback, Promoter
from keyengine.migration.reading import Reading
from keyengine.migration.reports import Report
from keyengine.migration.room import bytes_needed, fits_anyway, shortage
from keyengine.migration.script import Context, Judge, Script
from keyengine.migration.spool import Spool
from keyengine.migration.steps import Steps, has_history
from keyengine.migration.survey import Survey
from keyengine.migration.workers import Workers
from keyengine.stores import Store

_ENTRIES_WORTH_WORKERS = 5000


@dataclass
class Run:
    engine: KeyEngine
    store: Store
    steps: Steps
    scripts: Sequence[Script]
    progress: ProgressCallback
    processes: int
    trust_log: bool
    check_lock: Callable[[], None] | None  # None in a plan, which writes nothing
    _cleanup: ExitStack = field(default_factory=ExitStack)

    def __post_init__(self) -> None:
        applied = self.check_lock is not None
        self._report = Report(applied, scripts=[script.name for script in self.scripts])
        self._workers = Workers(self.store, self.processes)
        self._early: dict[int, Survey] = {}  # begun while the log was read, by schema

    def carry_out(self, log: Iterable[LogEntry], lora_digests: Mapping[str, str]) -> Report:
        report = self._report
        with self._cleanup, closing(self._workers):
            reading = Reading(log, self.engine, lora_digests, report, self._begin_survey)
            self._cleanup.callback(reading.close)
            context = Context(self.engine, self.store, self.trust_log, reading, report)
            # Every script has its say before the first write, so a bad log changes nothing.
            judges = []
            for script in self.scripts:
                reading.may_be_read_again = script is not self.scripts[-1]
                judge = script.plan(context)
                judges.append(judge and self._cleanup.enter_context(closing(judge)))
            self._check_log(reading, is_given=not (isinstance(log, tuple) and not log))
            report.notes += cautions.of_the_log(reading, trust_log=self.trust_log)
            for script, judge in zip(self.scripts, judges, strict=True):
                if judge is not None and not self._run_script(script, judge):
                    break
                if self.check_lock is not None:
                    self.steps.advance(script, "applied")
        return report

    def _check_log(self, reading: Reading, *, is_given: bool) -> None:
        report = self._report
        if report.unreadable_lines and self.check_lock is not None:
            raise MigrationError(
                f"{report.unreadable_lines:,} record(s) of the log cannot be read, and may "
                f"hide a writer, so nothing was changed; the first is {report.log_errors[0]}"
            )
        if is_given and reading.is_finished and not (report.requests or report.unreadable_lines):
            raise MigrationError(
                "the log shows no request, so nothing was changed. If it was just rotated, give "
                "the older files too. To give the legacy entries up, run apply without --log",
                reason="empty_log",
            )

    def _new_survey(self, script: Script) -> Survey:
        survey = Survey(_stored_schema(script), self.engine.namespace_id)
        return self._cleanup.enter_context(closing(survey))

    def _begin_survey(self) -> None:
        first = self.scripts[0]
        survey = self._early[_stored_schema(first)] = self._new_survey(first)
        self._workers.start(survey, fill=True)

    def _survey(self, script: Script) -> Survey:
        survey = self._early.pop(_stored_schema(script), None)
        for stale in self._early.values():
            self._workers.finish(stale)
        self._early.clear()
        survey = survey or self._new_survey(script)
        self._workers.finish(survey)
        if survey.totals.entries >= _ENTRIES_WORTH_WORKERS:
            self._workers.start(survey, fill=False)
        return survey

    def _run_script(self, script: Script, judge: Judge) -> bool:
        """Whether the step is complete."""
        report = self._report
        had_records = has_history(self.store)
        survey = self._survey(script)
        journal = self.steps.journal(script)
        case = case_of(judge)
        self._correct(script, judge, case, journal, survey)

        promoter = Promoter(self.store, self._workers, report, self.progress)
        pages = self._within_room(promoter.choose(judge, survey), survey, had_records)
        if self.check_lock is None:
            promoter.preview(pages)
        else:
            self._promote(script, promoter, pages, journal, self.check_lock)
        if case is not None:
            report.undated += case.undated
            report.notes += cautions.of_the_case(
                case, report, is_clean=self.engine.clean_for_matches
            )
        report.notes += cautions.of_withdrawals(report)
        report.notes += judge.advice(self.store)

        is_begun = promoter.chosen or script.name in self.steps.statuses()
        if report.requests and report.skipped and not is_begun:
            # A wrong profile or a missing declaration must not clear the way for prune.
            report.notes.append(
                "With nothing to promote, the step is not recorded as applied. To give these "
                "entries up, run apply without --log."
            )
            return False
        return True

    def _correct(
        self, script: Script, judge: Judge, case: Case | None, journal: Journal, survey: Survey
    ) -> None:
        """Remember what the log shows, and withdraw what it contradicts."""
        if case is None:
            self._withdraw(script, judge, None, journal)
            return
        case.share = LegacyShare(self.engine, self.store.flatten)
        case.coverage.is_trusted |= self.trust_log
        evidence = Evidence(self.store, case.share.id)
        case.recall(evidence, journal)
        case.settle(survey)
        try:
            if self.check_lock is not None:
                evidence.add(case.news(trust_log=self.trust_log))
                if journal:
                    journal.begin()
        finally:
            self._withdraw(script, judge, case, journal)

    def _withdraw(self, script: Script, judge: Judge, case: Case | None, journal: Journal) -> None:
        for batch in journal.batches():
            doubtful = case.contradicted(batch) if case else review.contradicted_by(judge, batch)
            self._report.withdrawn += len(doubtful)
            if doubtful and self.check_lock is not None:
                self.check_lock()
                try:
                    self.steps.advance(script, "started")  # so that verify fails if this does
                finally:
                    review.withdraw(self.store, doubtful)
                journal.strike(doubtful)
        journal.check_whole()

    def _within_room(
        self, pages: Iterable[list[Move]], survey: Survey, had_records: bool
    ) -> Iterable[list[Move]]:
        room = self.store.room()
        totals = survey.totals
        self._report.notes += cautions.of_the_store(
            room,
            is_unexplained=bool(totals.of_namespace) and not had_records,
            takes_room=bool(totals.copy_bytes and self._report.requests),
        )
        if room.free_bytes is None or fits_anyway(totals, room.free_bytes):
            return pages
        held: Spool[list[Move]] = self._cleanup.enter_context(closing(Spool()))
        needed = bytes_needed(self.store, pages, held)
        if needed > room.free_bytes:
            self._report.lacking_bytes += needed - room.free_bytes
            self._lack_room(shortage(self.store, room, needed))
        return held

    def _lack_room(self, problem: str) -> None:
        if self.check_lock is None:
            self._report.notes.append(f"WARNING: apply would refuse: {problem}.")
            return
        if withdrawn := self._report.withdrawn:
            problem += f". {withdrawn:,} earlier promotion(s), which may be wrong, were withdrawn"
        raise MigrationError(f"nothing was promoted: {problem}", reason="store_full")

    def _promote(
        self,
        script: Script,
        promoter: Promoter,
        pages: Iterable[list[Move]],
        journal: Journal,
        check_lock: Callable[[], None],
    ) -> None:
        is_begun = False

        def before_page() -> None:
            nonlocal is_begun
            check_lock()
            if not is_begun:
                is_begun = True
                self.steps.advance(script, "started")
                journal.begin()

        promoter.make(pages, journal, before_page)
        check_lock()  # a Redis that restarted may have lost what was just made
        if journal:
            journal.seal()


def _stored_schema(script: Script) -> int:
    """Names of schemas 0 and 1 look alike."""
    return max(script.from_schema, 1)
