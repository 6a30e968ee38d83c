"""Runs the scripts on a store, and keeps the store's record of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Literal

from keyengine._util.scratch import scratch_errors
from keyengine.engine import KeyEngine
from keyengine.errors import MigrationError
from keyengine.logs import LogEntry
from keyengine.migration import review
from keyengine.migration.deployment import LegacyShare, deployment_id
from keyengine.migration.journal import Journal, Promotion
from keyengine.migration.promote import ProgressCallback, Promotions, contradicted
from keyengine.migration.reports import Report, Rollback, Status, Verification
from keyengine.migration.script import Context, Judge, Script, load_scripts
from keyengine.stores import Store
from keyengine.stores.inventory import Tally, delete_counting, holdings
from keyengine.stores.state import StepState, StoreState, read_state, write_state


class Migration:
    """Moves the entries of one engine's deployment in `store` to the current schema.

    `progress` is called with a stage's name, the count done, and the total if it is known.
    `scripts` is a folder to use in place of the shipped one.
    """

    def __init__(
        self,
        engine: KeyEngine,
        store: Store,
        *,
        progress: ProgressCallback | None = None,
        scripts: Path | None = None,
    ) -> None:
        self._engine = engine
        self._store = store
        self._progress: ProgressCallback = progress or (lambda stage, done, total: None)
        self._deployment = deployment_id(engine)
        self._known_scripts = load_scripts(scripts)
        start = engine.config.legacy.schema
        self._scripts = [each for each in self._known_scripts if each.from_schema >= start]

    def status(self) -> Status:
        engine = self._engine
        state = read_state(self._store)
        return Status(
            namespace=engine.namespace_id,
            phase=engine.config.phase,
            target=engine.config.target,
            clean_for_matches=engine.clean_for_matches,
            schema=state.schema,
            steps=list(state.steps),
            pending=self._pending(),
            holdings=holdings(self._store),
        )

    def plan(
        self,
        log: Iterable[LogEntry] = (),
        *,
        trust_log: bool = False,
        lora_digests: Mapping[str, str] | None = None,
    ) -> Report:
        """What `apply` would do. Writes nothing to the store."""
        return self._run(log, trust_log, lora_digests or {}, check_lock=None)

    def apply(
        self,
        log: Iterable[LogEntry] = (),
        *,
        trust_log: bool = False,
        lora_digests: Mapping[str, str] | None = None,
    ) -> Report:
        """Give the entries that are safe a second, new name. Run it again to resume."""
        with self._store.lock() as check_lock:
            return self._run(log, trust_log, lora_digests or {}, check_lock)

    def verify(self) -> Verification:
        result = Verification(is_complete=not self._pending())
        with scratch_errors():
            for script in self._known_scripts:
                for batch in self._journal_batches(script, "verifying"):
                    review.verify(self._store, batch, result)
        return result

    def rollback(self) -> Rollback:
        """Remove what `apply` made, and nothing else."""
        result = Rollback()
        with self._store.lock() as check_lock, scratch_errors():
            steps = self._steps()
            if self._holds_only_copies():
                raise MigrationError(
                    "the legacy entries were pruned, so the promoted ones are the only copies; to "
                    "delete them anyway, use `keyengine store erase --namespace`"
                )
            for script in reversed([each for each in self._known_scripts if each.name in steps]):
                self._mark(script, "started")
                for batch in self._journal_batches(script, "rolling back"):
                    check_lock()
                    review.undo(self._store, batch, result)
                self._journal(script).clear()
                self._mark(script, None)
        return result

    def prune(self, *, dry_run: bool = False) -> Tally:
        """Delete this deployment's legacy entries, promoted or not. It cannot be undone."""
        if pending := self._pending():
            raise MigrationError(
                f"{', '.join(pending)} has not been applied for this config; run "
                "`keyengine migrate apply` first (without --log if there is none)"
            )
        share = LegacyShare(self._engine)
        legacy = (entry for entry, name in self._store.scan() if name and share.holds(entry, name))
        if dry_run:
            return delete_counting(self._store, legacy, dry_run=True)
        with self._store.lock():
            for script in self._scripts:
                self._mark(script, "pruned")
            return delete_counting(self._store, legacy, dry_run=False)

    def _run(
        self,
        log: Iterable[LogEntry],
        trust_log: bool,
        lora_digests: Mapping[str, str],
        check_lock: Callable[[], None] | None,
    ) -> Report:
        report = Report(applied=check_lock is not None, scripts=[s.name for s in self._scripts])
        context = Context(self._engine, self._store, trust_log, log, lora_digests, report)
        with scratch_errors(), ExitStack() as cleanup:
            # Every script has its say before the first write, so a bad log changes nothing.
            judges = []
            for script in self._scripts:
                judge = script.plan(context)
                judges.append(judge and cleanup.enter_context(closing(judge)))
            if report.unreadable_lines and check_lock is not None:
                raise MigrationError(
                    f"{report.unreadable_lines:,} record(s) of the log cannot be read, and may "
                    f"hide a writer, so nothing was changed; the first is {report.log_errors[0]}"
                )
            for script, judge in zip(self._scripts, judges, strict=True):
                self._run_script(script, judge, report, check_lock)
        return report

    def _run_script(
        self,
        script: Script,
        judge: Judge | None,
        report: Report,
        check_lock: Callable[[], None] | None,
    ) -> None:
        journal = self._journal(script)
        with closing(Promotions(self._store, report, self._progress)) as promotions:
            if judge is not None:
                promotions.choose(judge, max(script.from_schema, 1))
                report.notes += judge.advice(self._store)
                for batch in contradicted(journal, judge):
                    report.withdrawn += len(batch)
                    if check_lock is not None:
                        review.undo(self._store, batch, Rollback())
                        journal.strike(batch)
            status = self._steps().get(script.name)
            if judge and report.requests and report.skipped and not (promotions.count or status):
                # A wrong profile or a missing declaration must not clear the way for prune.
                report.notes.append(
                    "With nothing to promote, the step is not recorded as applied. To give these "
                    "entries up, run apply without --log."
                )
                return
            if check_lock is None:
                promotions.preview()
                return
            self._mark(script, "pruned" if status == "pruned" else "started")
            promotions.make(journal, check_lock)
            self._mark(script, "pruned" if status == "pruned" else "applied")

    def _holds_only_copies(self) -> bool:
        if "pruned" in self._steps().values():
            return True
        # Another target or namespace may have pruned the same legacy entries.
        return any(step.status == "pruned" for step in read_state(self._store).steps) and any(
            review.has_lost_a_source(self._store, batch)
            for script in self._known_scripts
            for batch in self._journal(script).batches()
        )

    def _journal(self, script: Script) -> Journal:
        return Journal(self._store, script.name, self._deployment)

    def _journal_batches(self, script: Script, stage: str) -> Iterator[list[Promotion]]:
        done = 0
        for batch in self._journal(script).batches():
            yield batch
            done += len(batch)
            self._progress(stage, done, None)

    def _steps(self) -> dict[str, str]:
        steps = read_state(self._store).steps
        return {step.script: step.status for step in steps if step.deployment == self._deployment}

    def _pending(self) -> list[str]:
        steps = self._steps()
        return [each.name for each in self._scripts if steps.get(each.name) in (None, "started")]

    def _mark(self, script: Script, status: Literal["started", "applied", "pruned"] | None) -> None:
        own = (self._deployment, script.name)
        steps = [s for s in read_state(self._store).steps if (s.deployment, s.script) != own]
        if status is not None:
            schemas = script.from_schema, script.to_schema
            steps.append(StepState(script.name, self._deployment, *schemas, status))
        steps.sort(key=lambda step: (step.deployment, step.script))
        reached = [s.from_schema if s.status == "started" else s.to_schema for s in steps]
        write_state(self._store, StoreState(schema=max(reached, default=None), steps=tuple(steps)))
