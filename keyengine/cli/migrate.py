import functools
import gc
import sys
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import click
import msgspec

from keyengine._util.textfile import READ_ERRORS, open_text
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
from keyengine.errors import ConfigError, RequestError, printable
from keyengine.legacy.phases import PhasePolicy
from keyengine.migration import Migration, Report
from keyengine.migration.promote import ProgressCallback
from keyengine.migration.reports import REASONS
from keyengine.request.identity import LoRA
from keyengine.stores.inventory import Tally, holdings


@click.group()
def migrate() -> None:
    """Move a store from LMCache's keys to schema 2: status, plan, apply, verify, then prune."""


def _subcommand(function: Callable[..., None]) -> click.Command:
    decorated = options.store_option(options.json_option(function))
    return migrate.command()(options.engine_options()(decorated))


@contextmanager
def _migration(engine: KeyEngine, store_url: str) -> Iterator[tuple[Migration, ProgressCallback]]:
    with options.store_at(store_url) as store, progress_bar() as show:
        yield Migration(engine, store, progress=show), show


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
        ("legacy.clean_for", "matches" if result.clean_for_matches else "unset, or another id"),
        ("store schema", "not stamped" if result.schema is None else result.schema),
        *((step.status, f"{step.script} for {step.deployment}") for step in result.steps),
        *(("pending", name) for name in result.pending),
    ]
    print_table(["", ""], facts)
    print()
    print_holdings(result.holdings)


def _rekeying(function: Callable[[], None]) -> click.Command:
    """`plan` and `apply` differ only in the method that they call."""

    @click.option("--log", type=options.LOG_FILE, help="The request log; - for standard input.")
    @click.option(
        "--trust-log",
        is_flag=True,
        help="Declare that the log shows every writer of its entries, all under this namespace.",
    )
    @click.option(
        "--lora-digests",
        type=click.File("rb"),
        help="A JSON or TOML map from LoRA names to digests.",
    )
    @options.ignore_option
    @functools.wraps(function)
    def run(
        engine: KeyEngine,
        store_url: str,
        as_json: bool,
        log: IO[bytes] | None,
        trust_log: bool,
        lora_digests: IO[bytes] | None,
        ignore_fields: tuple[str, ...],
    ) -> None:
        gc.set_threshold(100_000)  # millions of short-lived tuples, and no cycles among them
        digests = {} if lora_digests is None else _read_digests(lora_digests)
        with _migration(engine, store_url) as (migration, show):
            entries = () if log is None else options.with_progress(log, ignore_fields, show)
            method = getattr(migration, function.__name__)
            report = method(entries, trust_log=trust_log, lora_digests=digests)
        (print_json if as_json else _print_report)(report)
        for problem in report.log_errors:
            warn(problem)
        if report.unreadable_lines:
            warn(f"{report.unreadable_lines:,} record(s) cannot be read; apply refuses such a log")
            sys.exit(FAILED)

    return _subcommand(run)


@_rekeying
def plan() -> None:
    """Report what apply would promote, what it would not, and why. Writes nothing."""


@_rekeying
def apply() -> None:
    """Give each safe legacy entry its schema 2 name too. Run it again to resume."""


def _read_digests(file: IO[bytes]) -> dict[str, str]:
    try:
        text = open_text(file).read()
        parsed: Any = msgspec.json.decode(text) if text.lstrip()[:1] == "{" else tomllib.loads(text)
        digests = msgspec.convert(parsed, dict[str, str])
        for name, digest in digests.items():
            LoRA(name, digest)
    except (*READ_ERRORS, msgspec.DecodeError, ValueError, RecursionError, RequestError) as error:
        raise ConfigError(
            f'--lora-digests must map names to digests, as in {{"sql": "ab12"}}: {error}'
        ) from None
    return digests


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
            f"\nThis log contradicts {report.withdrawn:,} earlier promotion(s), which may be wrong "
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
        ]
        print_table(["promoted entries", ">"], rows)
    for name in result.examples:
        warn(f"damaged, so delete it: {name}")
    if result.missing:
        warn("apply would promote the missing entries again, those of an erased tenant too")
    if not result.is_complete:
        warn("the migration is not complete; run `keyengine migrate apply`")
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
        current = sum(h.entries for h in holdings(store) if h.namespace == engine.namespace_id)
        warn(f"its namespace has {current:,} entries under schema 2, and only those will hit")
        if PhasePolicy.of(engine).is_migrating:
            warn(f"the config is in phase {engine.config.phase!r}, in which nodes still read them")
        if tally.entries and not dry_run:
            options.confirm("Delete them? There is no rollback afterwards.", yes=yes)
            tally = migration.prune()
    if as_json:
        print_json({"deleted": not dry_run, "legacy": tally})
    elif not dry_run:
        print(f"Deleted {_count(tally)}.")
