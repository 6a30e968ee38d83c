import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import click

from keyengine import audit as library
from keyengine.audit.replay import recomputable
from keyengine.audit.report import CAUSES, SCHEMAS
from keyengine.cli import options
from keyengine.cli.output import FAILED, percent, print_json, print_table, warn
from keyengine.config import Config
from keyengine.engine import KeyEngine
from keyengine.legacy.phases import PhasePolicy
from keyengine.logs.reader import count_records


@click.command()
@options.log_argument
@options.config_option
@options.flag_options
@click.option(
    "--deployed",
    type=click.IntRange(0, 2),
    help="The schema in service.  [default: what the config's phase reads; 1 with no config]",
)
@click.option(
    "--switch-after",
    type=click.IntRange(min=0),
    metavar="N",
    help="Day one starts after this many requests.  [default: half of the log]",
)
@click.option("--html", type=click.File("w", "utf-8"), help="Also write a page with charts.")
@options.ignore_option
@options.json_option
def audit(
    log: IO[bytes],
    config: str | None,
    flags: dict[str, Any],
    deployed: int | None,
    switch_after: int | None,
    html: IO[str] | None,
    ignore_fields: tuple[str, ...],
    as_json: bool,
) -> None:
    """Count the hits and the wrong hits that LOG gets under schemas 0, 1 and 2.

    Exits with 1 if the deployed schema has a wrong hit, or a request could not be checked.
    """
    stock_lmcache = options.ANY_MODEL | {"phase": "legacy"}
    stated = Config.load(options.settings_from(config, flags, stock_lmcache))
    engine = KeyEngine(Config.load(stated, legacy=recomputable(stated.legacy.path)))
    is_assumed = deployed is None
    if deployed is None:
        deployed = stated.legacy.schema if PhasePolicy.of(engine).reads_legacy else 2
    with _halved(log, switch_after) as (stream, split):
        entries = options.entries_of(stream, ignore_fields)
        result = library.audit(engine, entries, deployed=deployed, switch_after=split)
    if html is not None:
        html.write(library.to_html(result))
    (print_json if as_json else _print)(result)
    for problem in result.errors:
        warn(problem)
    if is_assumed and deployed == 2 and result.schemas[stated.legacy.schema].wrong_hits:
        warn(
            "the config's phase reads schema 2 only; nodes that still run stock LMCache do serve "
            f"wrong hits (check them with --deployed {stated.legacy.schema})"
        )
    if result.refused:
        warn(f"{sum(result.refused.values()):,} request(s) could not be checked")
    if result.wrong_hits or result.refused:
        sys.exit(FAILED)


@contextmanager
def _halved(log: IO[bytes], switch_after: int | None) -> Iterator[tuple[IO[bytes], int]]:
    """Finding the middle takes a pass of its own, for which a pipe is kept in a temporary file."""
    if switch_after is not None or log.isatty():
        yield log, switch_after or 0
        return
    with tempfile.TemporaryFile() as spool:
        if not log.seekable():
            shutil.copyfileobj(log, spool)
            spool.seek(0)
            log = spool
        start = log.tell()
        half = count_records(log) // 2
        log.seek(start)
        yield log, half


def _print(result: library.Audit) -> None:
    print(f"{result.requests:,} requests, {result.chunks:,} chunks, an unbounded cache\n")
    rows = [
        (
            f"{each.schema} ({SCHEMAS[each.schema]})",
            each.hits,
            percent(each.hits, result.chunks),
            each.wrong_hits,
            ", ".join(f"{CAUSES[cause]} {count:,}" for cause, count in each.causes.items()),
        )
        for each in result.schemas
    ]
    print_table(["schema", ">hits", ">rate", ">wrong", "by cause"], rows)
    pairs = [
        (each.schema, CAUSES[pair.cause], pair.chunk, pair.reader, pair.writer)
        for each in result.schemas
        for pair in each.examples
    ]
    if pairs:
        print()
        print_table(["schema", "cause", ">chunk", "this request", "was served the KV of"], pairs)
    day = result.day_one
    print()
    print_table(
        [f"day one, after {day.switch_after:,} requests", ">hits", ">rate"],
        [(name, hits, percent(hits, day.chunks)) for name, hits in day.ways()],
    )
    print(f"\n{result.verdict()}")
