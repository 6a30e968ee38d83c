"""Runs the scripts on a store, and keeps the store's record of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path

from keyengine._util.scratch import scratch_errors
from keyengine.adapters.common.published import names_no_weights
from keyengine.engine import KeyEngine
from keyengine.errors import MigrationError, StoreError
from keyengine.logs import LogEntry
from keyengine.migration import review
from keyengine.migration.case import Case
from keyengine.migration.deployment import LegacyShare, deployment_id
from keyengine.migration.evidence import Evidence
from keyengine.migration.journal import Journal, Promotion
from keyengine.migration.promote import ProgressCallback
from keyengine.migration.reports import Report, Rollback, Status, Verification
from keyengine.migration.run import Run
from keyengine.migration.script import Script, load_scripts
from keyengine.migration.steps import Steps, has_history
from keyengine.stores import Store
from keyengine.stores.directory import DirectoryStore
from keyengine.stores.erasures import read_erasures
from keyengine.stores.inventory import Tally, delete_counting, holdings
from keyengine.stores.state import read_state


class Migration:
    """Moves the entries of one engine's deployment in `store` to the current schema.

    `progress` is called with a stage's name, the count done, and the total if it is known.
    `scripts` is a folder to use in place of the shipped one. With several `processes`, `plan`
    and `apply` fork that many for a large store.
    """

    def __init__(
        self,
        engine: KeyEngine,
        store: Store,
        *,
        progress: ProgressCallback | None = None,
        scripts: Path | None = None,
        processes: int = 1,
    ) -> None:
        if names_no_weights(engine.config.namespace):
            raise MigrationError(
                "the config was written while the engine's weights had no name, so no engine reads "
                "its namespace; use the file again once the weight update is done",
                reason="weights_unknown",
            )
        self._engine = engine
        self._store = store
        self._progress: ProgressCallback = progress or (lambda stage, done, total: None)
        self._processes = processes
        self._steps = Steps(store, deployment_id(engine))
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
        """Give the entries that are safe a second, new name. Run it again to resume.

        The store remembers what `log` shows. Leave `log` out to stamp the store: an empty one is
        refused.
        """
        with self._store.lock() as check_lock:
            return self._run(log, trust_log, lora_digests or {}, check_lock)

    def verify(self) -> Verification:
        result = Verification(is_complete=not self._pending())
        erasures = read_erasures(self._store)
        with scratch_errors():
            for script in self._known_scripts:
                journal = self._steps.journal(script)
                for batch in self._batches(journal, "verifying"):
                    review.verify(self._store, batch, erasures, result)
                journal.check_whole()
        return result

    def rollback(self) -> Rollback:
        """Remove what `apply` made, and nothing else. What its logs showed is not forgotten."""
        result = Rollback()
        with self._store.lock() as check_lock, scratch_errors():
            if self._holds_only_copies():
                raise MigrationError(
                    "the legacy entries were pruned, so the promoted ones are the only copies; to "
                    "delete them anyway, use `keyengine store erase --namespace`"
                )
            self._check_records_exist()
            for script in reversed(self._known_scripts):
                self._roll_back(script, check_lock, result)
        return result

    def _roll_back(self, script: Script, check_lock: Callable[[], None], result: Rollback) -> None:
        journal = self._steps.journal(script)
        if not journal and script.name not in self._steps.statuses():
            return
        try:
            self._steps.mark(script, "started")
            self._remember_withdrawals(journal)
        except StoreError as error:
            if error.reason != "store_full":  # deleting needs no room, and makes some
                raise
        for batch in self._batches(journal, "rolling back"):
            check_lock()
            review.undo(self._store, batch, result)
        if not journal.is_whole and self._entries_of_namespace():
            journal.check_whole()
        journal.clear()
        self._steps.mark(script, None)

    def _remember_withdrawals(self, journal: Journal) -> None:
        if journal.predates_evidence:
            with closing(Case(self._engine, self._store.flatten)) as case:
                evidence = Evidence(self._store, case.share.id)
                case.recall(evidence, journal)
                evidence.add(case.news(trust_log=False))

    def _check_records_exist(self) -> None:
        """Nothing removes a directory's records by itself, so there none means no migration."""
        if type(self._store) is DirectoryStore or has_history(self._store):
            return
        if entries := self._entries_of_namespace():
            raise MigrationError(
                f"the store has no record of a migration, and this namespace has {entries:,} "
                "entries under schema 2; nothing was removed. If apply made any of them, the "
                "journal was evicted or deleted: use `keyengine store erase --namespace`",
                reason="records_lost",
            )

    def _entries_of_namespace(self) -> int:
        own = self._engine.namespace_id
        return sum(each.entries for each in holdings(self._store) if each.namespace == own)

    def prune(self, *, dry_run: bool = False) -> Tally:
        """Delete this deployment's legacy entries, promoted or not. It cannot be undone."""
        if pending := self._pending():
            raise MigrationError(
                f"{', '.join(pending)} has not been applied for this config; run "
                "`keyengine migrate apply` first (without --log if there is none)"
            )
        share = LegacyShare(self._engine, self._store.flatten)
        legacy = (entry for entry, name in self._store.scan() if name and share.holds(entry, name))
        if dry_run:
            return delete_counting(self._store, legacy, dry_run=True)
        with self._store.lock():
            for script in self._scripts:
                self._steps.mark(script, "pruned")
            return delete_counting(self._store, legacy, dry_run=False)

    def _run(
        self,
        log: Iterable[LogEntry],
        trust_log: bool,
        lora_digests: Mapping[str, str],
        check_lock: Callable[[], None] | None,
    ) -> Report:
        run = Run(
            self._engine,
            self._store,
            self._steps,
            self._scripts,
            self._progress,
            self._processes,
            trust_log,
            check_lock,
        )
        with scratch_errors():
            return run.carry_out(log, lora_digests)

    def _holds_only_copies(self) -> bool:
        if "pruned" in self._steps.statuses().values():
            return True
        # Another target or namespace may have pruned the same legacy entries.
        return any(step.status == "pruned" for step in read_state(self._store).steps) and any(
            review.has_lost_a_source(self._store, batch)
            for script in self._known_scripts
            for batch in self._steps.journal(script).batches()
        )

    def _batches(self, journal: Journal, stage: str) -> Iterator[list[Promotion]]:
        done = 0
        for batch in journal.batches():
            yield batch
            done += len(batch)
            self._progress(stage, done, None)

    def _pending(self) -> list[str]:
        steps = self._steps.statuses()
        return [each.name for each in self._scripts if steps.get(each.name) in (None, "started")]
