import os
import sys
from itertools import islice
from typing import Any

import click

from keyengine import audit as library
from keyengine.audit.report import CAUSES, example_rows, named_results
from keyengine.cli import options
from keyengine.cli.output import FAILED, percent, print_json, print_table, progress_bar, warn
from keyengine.config import Config
from keyengine.engine import KeyEngine
from keyengine.key import SCHEMA
from keyengine.legacy.phases import PhasePolicy
from keyengine.logs import read_log
from keyengine.logs.footprint import recomputable
from keyengine.logs.sources import Logs

_RECORDS_TO_PROBE = 10


@click.command()
@options.log_input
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
@click.option("--html", metavar="FILE", help="Also write a page with charts.")
@options.json_option
def audit(
    logs: Logs,
    config: str | None,
    flags: dict[str, Any],
    deployed: int | None,
    switch_after: int | None,
    html: str | None,
    as_json: bool,
) -> None:
    """Count the hits and the wrong hits that LOG gets under schemas 0, 1 and 2.

    Exits with 1 if the deployed schema has a wrong hit, or the log could not be checked in full.
    """
    if html is not None:
        _check_page_file(html, logs, config)
    assumed = _assumed_settings(logs) if config is None else None
    stated = Config.load(options.settings_from(config, flags, assumed))
    engine = KeyEngine(Config.load(stated, legacy=recomputable(stated.legacy.path)))
    is_assumed = deployed is None
    if deployed is None:
        deployed = stated.legacy.schema if PhasePolicy.of(engine).reads_legacy else SCHEMA
    if switch_after is None:
        switch_after = logs.count() // 2
    logs.edges = True
    with progress_bar() as logs.progress:
        result = library.audit(
            engine, logs, deployed=deployed, switch_after=switch_after, any_namespace=config is None
        )
    if html is not None:
        with click.open_file(html, "w", "utf-8") as page:
            page.write(library.to_html(result))
    (print_json if as_json else _print)(result)
    for problem in result.errors:
        warn(problem)
    for warning in result.warnings:
        warn(f"warning: {warning}")
    on_stock = result.as_stock or result.schemas[stated.legacy.schema]
    if is_assumed and deployed == SCHEMA and on_stock.wrong_hits:
        warn(
            "the config's phase reads schema 2 only; nodes that still run stock LMCache do serve "
            f"wrong hits (check them with --deployed {stated.legacy.schema})"
        )
    if result.refused:
        warn(f"{sum(result.refused.values()):,} request(s) could not be checked")
    if as_json and not (result.is_clean or result.wrong_hits):
        warn(result.verdict())
    if not result.is_clean:
        sys.exit(FAILED)


def _check_page_file(path: str, logs: Logs, config: str | None) -> None:
    if path == "-":
        return
    problem = None
    if os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or "."):
        problem = "is not a file in a folder that exists"
    elif not os.path.isfile(path):
        return
    elif logs.holds(path):
        problem = "is a log that the audit reads"
    elif config is not None and os.path.exists(config) and os.path.samefile(path, config):
        problem = "is the config"
    elif any(not entry.is_unreadable for entry in islice(read_log(path), _RECORDS_TO_PROBE)):
        problem = "holds a request log"  # as in `--html *.jsonl`
    if problem is not None:
        raise click.UsageError(f"--html {path!r} {problem}; name another file for the page")


def _assumed_settings(logs: Logs) -> dict[str, Any]:
    """Stock LMCache's, and what the log's first request says of its node."""
    settings: dict[str, Any] = options.ANY_MODEL | {"phase": "legacy"}
    for entry in logs:
        if entry.keyed is not None and entry.keyed.footprint is not None:
            node = entry.keyed.footprint.settings
            legacy = {"path": node.legacy_path, "schema": node.legacy_schema}
            return settings | {
                "chunk_size": node.chunk_size,
                "lookahead": node.lookahead,
                "legacy": legacy,
            }
        if entry.known is not None:
            return settings | ({"legacy": {"path": "mp"}} if entry.target == "lmcache-mp" else {})
    return settings


def _print(result: library.Audit) -> None:
    print(f"{result.requests:,} requests, {result.chunks:,} chunks, an unbounded cache\n")
    rows = [
        (
            f"{each.schema} ({name})",
            each.hits,
            percent(each.hits, result.chunks),
            each.wrong_hits,
            ", ".join(f"{CAUSES[cause]} {count:,}" for cause, count in each.causes.items()),
        )
        for name, each in named_results(result)
    ]
    print_table(["schema", ">hits", ">rate", ">wrong", "by cause"], rows)
    if pairs := example_rows(result):
        print()
        print_table(["schema", "cause", ">chunk", "this request", "was served the KV of"], pairs)
    day = result.day_one
    print()
    print_table(
        [f"day one, after {day.switch_after:,} requests", ">hits", ">rate"],
        [(name, hits, percent(hits, day.chunks)) for name, hits in day.ways()],
    )
    print(f"\n{result.verdict()}")
