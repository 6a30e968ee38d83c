import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import click
import msgspec

from keyengine import explain as library
from keyengine.cli import options
from keyengine.cli.answers import label
from keyengine.cli.output import print_json, print_table, progress_bar, warn
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError, KeyFormatError, LogError, printable
from keyengine.explain.ids import find_by_ids, is_copy
from keyengine.explain.nearest import NOTHING_TO_COMPARE, find_nearest
from keyengine.explain.records import RecordExplainer
from keyengine.logs import LogEntry
from keyengine.logs.sources import Logs

_MOST_WARNINGS = 20


@click.command()
@click.argument("inputs", nargs=-1, metavar="[KEY | FILE...]")
@click.option(
    "--config", "configs", multiple=True, metavar="FILE", help="Give two to compare them."
)
@options.flag_options
@click.option(
    "--id", "ids", multiple=True, help="Pick a request by its id in the log, or in the response."
)
@click.option(
    "--log",
    "log_names",
    multiple=True,
    metavar="PATH",
    help="A request log, or a folder of them, to find the nearest request in. May be repeated.",
)
@options.ignore_option
@options.block_size_option
@options.json_option
def explain(
    inputs: tuple[str, ...],
    configs: tuple[str, ...],
    flags: dict[str, Any],
    ids: tuple[str, ...],
    log_names: tuple[str, ...],
    ignore_fields: tuple[str, ...],
    block_size: int | None,
    as_json: bool,
) -> None:
    """Show where two requests' keys part and why, or decode a key. Salts are not printed.

    \b
    explain A.json B.json                 two requests, or one file that holds two
    explain LOG... --id r1 --id r2        two requests of a log
    explain LOG... --id r2                one request, against those before it
    explain A.json --log LOG              one request, against a log
    explain [A.json] --config X --config Y
    explain KEY                           a key's text or file name, ours or LMCache's
    """
    if any(map(_is_key, inputs)):
        if len(inputs) > 1:
            raise click.UsageError("give one key at a time; a key does not say why it differs")
        _decode(inputs[0], as_json)
        return
    if ids and not inputs:
        inputs = log_names
        log_names = ()
    if max(len(configs), len(ids)) > 2 or not (inputs or (len(configs) == 2 and not ids)):
        raise click.UsageError("give a key, one or two requests, or two configs")
    engine, *others = (
        KeyEngine(options.settings_from(config, flags, options.ANY_MODEL))
        for config in configs or [None]
    )

    def opened(names: Iterable[str]) -> Logs:
        return options.open_logs(names, ignore_fields, block_size)

    own_log = opened(inputs) if ids else None
    if own_log is None:
        picked = _the_requests([opened([name]) for name in inputs])
    else:
        picked = find_by_ids(_entries(own_log), ids)
    for entry in picked:
        if entry.is_unreadable:
            raise LogError(f"{entry.where}: {entry.error}")

    explainer = RecordExplainer(engine, is_stated=bool(configs))
    sides: list[LogEntry | None] = [picked[0], picked[-1]] if picked else [None, None]
    if len(picked) == 1 and not others:
        [own] = picked
        if log_names:
            candidates = _others(own, _entries(opened(log_names)))
        elif own_log is not None:
            candidates = _earlier(own, _entries(own_log))
        else:
            raise click.UsageError("give a second request, a second --config, or --log")
        nearest = sides[1] = find_nearest(explainer, own, _warning(candidates))
        if nearest is None and not (own.outcome or explainer.bypass("A", own)):
            raise LogError(NOTHING_TO_COMPARE)
        result = explainer.explain(own, nearest)
    elif log_names:
        raise click.UsageError("--log goes with one request and one config")
    elif others:
        requests = [entry.request for entry in picked]
        result = library.explain(engine, *requests, other_engine=others[0])
    else:
        result = explainer.explain(picked[0], picked[1])
    _print(result, sides, configs if others else (), as_json)


def _print(
    result: library.Explanation,
    sides: list[LogEntry | None],
    configs: tuple[str, ...],
    as_json: bool,
) -> None:
    if as_json:
        names = [
            entry and {"request_id": entry.request_id, "line": entry.line, "source": entry.source}
            for entry in sides
        ]
        print_json({"requests": names, **msgspec.to_builtins(result)})
        return
    for index, entry in enumerate(sides):
        parts = [entry and label(entry), configs and printable(configs[index])]
        described = " under ".join(part for part in parts if part)
        print(f"{'AB'[index]}: {described or 'no request to compare with'}")
    print("", *map(printable, str(result).split("\n")), sep="\n")


def _is_key(argument: str) -> bool:
    name = os.path.basename(argument.strip())
    if os.path.exists(argument):
        return name.startswith("ke2.") or name.endswith((".data", ".pt"))
    return "@" in argument or (name.startswith("ke") and name[2:3].isdigit())


def _decode(text: str, as_json: bool) -> None:
    try:
        parts = library.describe_key(text)
    except KeyFormatError as error:
        raise ConfigError(str(error)) from None
    if as_json:
        print_json(parts)
    else:
        print_table(["", ""], parts.items())


def _entries(logs: Logs) -> Iterator[LogEntry]:
    with progress_bar() as logs.progress:
        yield from logs


def _the_requests(files: list[Logs]) -> list[LogEntry]:
    picked: list[LogEntry] = []
    for file in files:
        picked += islice((entry for entry in file.once() if not entry.gap), 3)
    if not len(files) <= len(picked) <= 2 and not any(entry.is_unreadable for entry in picked):
        raise click.UsageError("the files must hold one or two requests; pick from more with --id")
    return picked


def _others(own: LogEntry, log: Iterable[LogEntry]) -> Iterator[LogEntry]:
    """A request that was copied out of a log is not its own nearest."""
    return (entry for entry in log if own.timestamp is None or not is_copy(entry, own))


def _earlier(own: LogEntry, log: Iterable[LogEntry]) -> Iterator[LogEntry]:
    """A request is logged at its end, so one that arrived first can stand later."""
    is_past = False
    for entry in log:
        if entry.where == own.where and is_copy(entry, own):
            is_past = True
            if own.started is None:
                return
        elif not is_past or (own.started and entry.started and entry.started < own.started):
            yield entry


def _warning(entries: Iterator[LogEntry]) -> Iterator[LogEntry]:
    """Any record that shows no keys could have been the nearest."""
    count = 0
    for entry in entries:
        if entry.error is not None and entry.keyed is None:
            count += 1
            if count <= _MOST_WARNINGS:
                warn(f"{entry.where}: {entry.error}")
        yield entry
    if count > _MOST_WARNINGS:
        warn(f"{count - _MOST_WARNINGS:,} more record(s) could not be compared")
