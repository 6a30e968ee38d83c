import functools
import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO

import click

from keyengine.cli import options
from keyengine.cli.output import (
    FAILED,
    print_json,
    print_table,
    progress_bar,
    size_text,
    warn,
)
from keyengine.cli.store import print_holdings
from keyengine.engine import KeyEngine
from keyengine.errors import printable
from keyengine.legacy.phases import PhasePolicy
from keyengine.logs import LogEntry
from keyengine.logs.sources import Logs
from keyengine.migration import Migration, Report, cautions
from keyengine.migration.digests import read_digests
from keyengine.migration.promote import ProgressCallback
from keyengine.migration.reports import REASONS
from keyengine.stores.inventory import Tally, holdings

# A directory takes one link at a time, and Redis one command, so more would only take memory.
_MOST_PROCESSES = 3


@click.group()
def migrate() -> None:
    """Move a store from LMCache's keys to schema 2: status, plan, apply, verify, then prune."""


def _subcommand(function: Callable[..., None]) -> click.Command:
    decorated = options.store_option(options.json_option(function))
    return migrate.command()(options.engine_options()(decorated))


def _processes() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    return min(cores, _MOST_PROCESSES)


@contextmanager
def _migration(engine: KeyEngine, store_url: str) -> Iterator[tuple[Migration, ProgressCallback]]:
    with options.store_at(store_url) as store, progress_bar() as show:
        yield Migration(engine, store, progress=show, processes=_processes()), show


def _count(tally: Tally) -> str:
    return f"{tally.entries:,} entries ({size_text(tally.bytes)})"


@_subcommand
def status(engine: KeyEngine, store_url: str, as_json: bool) -> None:
    """Show the store's schema version, the steps applied, and this config's namespace id."""
    with _migration(engine, store_url) as (migration, _):
        result = migration.status()
    if as_json:
        print_json(result)
        return
    facts = [
        ("namespace id", result.namespace),
        ("phase", result.phase),
        ("target", result.target),
        ("legacy.clean_for", _clean_for_text(engine)),
        ("store schema", "not stamped" if result.schema is None else result.schema),
        *((step.status, f"{step.script} for {step.deployment}") for step in result.steps),
        *(("pending", name) for name in result.pending),
    ]
    print_table(["", ""], facts)
    print()
    print_holdings(result.holdings)


def _clean_for_text(engine: KeyEngine) -> str:
    declared = engine.config.legacy.clean_for
    if declared is None:
        return "unset"
    return "matches" if engine.clean_for_matches else f"{declared}, another id: it allows nothing"


def _rekeying(function: Callable[[], None]) -> click.Command:
    """`plan` and `apply` differ only in the method that they call."""

    @options.log_option
    @click.option(
        "--trust-log",
        is_flag=True,
        help="Declare that the log shows every writer of its entries, all under this namespace.",
    )
    @click.option(
        "--lora-digests",
        type=click.File("rb"),
        multiple=True,
        help="A JSON or TOML map from LoRA names to digests. May be repeated.",
    )
    @functools.wraps(function)
    def run(
        engine: KeyEngine,
        store_url: str,
        as_json: bool,
        logs: Logs | None,
        trust_log: bool,
        lora_digests: tuple[IO[bytes], ...],
    ) -> None:
        gc.set_threshold(100_000)  # millions of short-lived tuples, and no cycles among them
        digests = read_digests(lora_digests)
        with _migration(engine, store_url) as (migration, show):
            entries: Iterable[LogEntry] = ()
            if logs is not None:
                logs.progress = show
                logs.edges = True
                logs.stays_cached = False  # it would push the store's inodes out
                entries = logs.once()
            method = getattr(migration, function.__name__)
            report = method(entries, trust_log=trust_log, lora_digests=digests)
        (print_json if as_json else _print_report)(report)
        for problem in report.log_errors:
            warn(problem)
        for caution in cautions.of_the_unchecked(report):
            warn(caution)
        if report.unreadable_lines:
            warn(f"{report.unreadable_lines:,} record(s) cannot be read; apply refuses such a log")
        if report.unreadable_lines or report.lacking_bytes:
            sys.exit(FAILED)

    return _subcommand(run)


@_rekeying
def plan() -> None:
    """Report what apply would promote, what it would not, and why. Writes nothing."""


@_rekeying
def apply() -> None:
    """Give each safe legacy entry its schema 2 name too. Run it again to resume."""


def _print_report(report: Report) -> None:
    skipped = sorted(report.skipped.items(), key=lambda item: -item[1].entries)
    rows = [
        ("promoted" if report.applied else "would be promoted", report.promoted),
        ("already promoted", report.already_promoted),
        *((f"left: {REASONS.get(reason, reason)}", tally) for reason, tally in skipped),
    ]
    print(f"{', '.join(report.scripts)}, with {report.requests:,} logged requests\n")
    print_table(
        ["legacy entries", ">entries", ">bytes"],
        [(words, tally.entries, size_text(tally.bytes)) for words, tally in rows],
    )
    if report.withdrawn:
        print(
            f"\nThe logs contradict {report.withdrawn:,} earlier promotion(s), which may be wrong "
            f"hits. They {'were' if report.applied else 'would be'} withdrawn."
        )
    for note in report.notes:
        print(f"\n{printable(note)}")


@_subcommand
def verify(engine: KeyEngine, store_url: str, as_json: bool) -> None:
    """Compare each promoted entry's checksum with its source's."""
    with _migration(engine, store_url) as (migration, _):
        result = migration.verify()
    if as_json:
        print_json(result)
    else:
        rows = [
            ("equal to their source", result.equal),
            ("damaged", result.damaged),
            ("missing", result.missing),
            ("source evicted, rewritten or pruned since", result.not_comparable),
            ("erased with their tenant", result.erased),
        ]
        print_table(["promoted entries", ">"], rows)
    for name in result.examples:
        warn(f"damaged, so delete it: {name}")
    if result.missing:
        warn("apply would promote the missing entries again")
    if not result.is_complete:
        warn(
            "the migration is not complete, or the store has lost its records; run "
            "`keyengine migrate apply`"
        )
    if not result.passed:
        sys.exit(FAILED)


@_subcommand
def rollback(engine: KeyEngine, store_url: str, as_json: bool) -> None:
    """Remove what apply made, and nothing else."""
    with _migration(engine, store_url) as (migration, _):
        result = migration.rollback()
    if as_json:
        print_json(result)
        return
    print(f"Removed {_count(result.removed)}.")
    if result.kept.entries:
        print(f"Kept {_count(result.kept)} that live nodes have since written themselves.")


@_subcommand
@options.yes_option
@click.option("--dry-run", is_flag=True, help="Only show what would be deleted.")
def prune(engine: KeyEngine, store_url: str, as_json: bool, yes: bool, dry_run: bool) -> None:
    """Delete this deployment's legacy entries, promoted or not, after a preview."""
    with options.store_at(store_url) as store:
        migration = Migration(engine, store)
        tally = migration.prune(dry_run=True)
        warn(f"this deployment has {_count(tally)} under legacy keys; other names are left alone")
        for caution in cautions.of_pruning(engine.namespace_id, holdings(store), tally):
            warn(caution)
        if PhasePolicy.of(engine).is_migrating:
            warn(f"the config is in phase {engine.config.phase!r}, in which nodes still read them")
        if tally.entries and not dry_run:
            options.confirm("Delete them? There is no rollback afterwards.", yes=yes)
            tally = migration.prune()
    if as_json:
        print_json({"deleted": not dry_run, "legacy": tally})
    elif not dry_run:
        print(f"Deleted {_count(tally)}.")
