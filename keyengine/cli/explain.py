import os
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import IO, Any

import click
import msgspec

from keyengine import explain as library
from keyengine.cli import options
from keyengine.cli.answers import label
from keyengine.cli.output import print_json, print_table, warn
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError, KeyFormatError, LogError, printable
from keyengine.logs import LogEntry


@click.command()
@click.argument("inputs", nargs=-1, metavar="[KEY | FILE [FILE]]")
@click.option(
    "--config", "configs", multiple=True, metavar="FILE", help="Give two to compare them."
)
@options.flag_options
@click.option("--id", "ids", multiple=True, help="Pick a request from FILE by its request_id.")
@click.option("--log", type=options.LOG_FILE, help="Compare with the nearest request in this log.")
@options.ignore_option
@options.json_option
def explain(
    inputs: tuple[str, ...],
    configs: tuple[str, ...],
    flags: dict[str, Any],
    ids: tuple[str, ...],
    log: IO[bytes] | None,
    ignore_fields: tuple[str, ...],
    as_json: bool,
) -> None:
    """Show where two requests' keys part and why, or decode a key. Salts are not printed.

    \b
    explain A.json B.json                 two requests, or one file that holds two
    explain LOG --id r1 --id r2           two requests of a log
    explain LOG --id r2                   one request, against those before it
    explain A.json --log LOG              one request, against a log
    explain [A.json] --config X --config Y
    explain KEY                           a key's text or file name, ours or LMCache's
    """
    if any(map(_is_key, inputs)):
        if len(inputs) > 1:
            raise click.UsageError("give one key at a time; a key does not say why it differs")
        _decode(inputs[0], as_json)
        return
    if max(len(inputs), len(configs), len(ids)) > 2 or not (inputs or len(configs) == 2):
        raise click.UsageError("give a key, one or two requests, or two configs")
    engine, *others = (
        KeyEngine(options.settings_from(config, flags, options.ANY_MODEL))
        for config in configs or [None]
    )

    def read(path: str) -> Iterator[LogEntry]:
        return options.entries_of(
            options.LOG_FILE.convert(path, None, click.get_current_context()), ignore_fields
        )

    picked = _pick([read(path) for path in inputs], ids)
    if len(picked) == 1 and not others:
        if log is not None:
            candidates = options.entries_of(log, ignore_fields)
        elif ids and inputs[0] != "-":
            candidates = takewhile(lambda entry: entry != picked[0], read(inputs[0]))
        else:
            raise click.UsageError("give a second request, a second --config, or --log")
        nearest, result = library.explain_against(engine, picked[0].request, _warning(candidates))
        picked.append(nearest)
    elif log is not None:
        raise click.UsageError("--log goes with one request and one config")
    else:
        requests = [entry.request for entry in picked]
        result = library.explain(engine, *requests, other_engine=others[0] if others else None)

    sides = [picked[0], picked[-1]] if picked else [None, None]
    if as_json:
        names = [entry and {"request_id": entry.request_id, "line": entry.line} for entry in sides]
        print_json({"requests": names, **msgspec.to_builtins(result)})
        return
    for index, entry in enumerate(sides):
        parts = [entry and label(entry), others and printable(configs[index])]
        print(f"{'AB'[index]}: {' under '.join(part for part in parts if part)}")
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


def _pick(files: list[Iterator[LogEntry]], ids: tuple[str, ...]) -> list[LogEntry]:
    if ids:
        found: dict[str, LogEntry] = {}
        for entry in (entry for file in files for entry in file if entry.request_id is not None):
            if str(entry.request_id) in ids:
                found.setdefault(str(entry.request_id), entry)
        if missing := [name for name in ids if name not in found]:
            raise click.UsageError(f"no request has the id {missing[0]!r}")
        picked = [found[name] for name in ids]
    else:
        picked = [entry for file in files for entry in islice(file, 3)]
    for entry in picked:
        if entry.error is not None:
            raise LogError(f"line {entry.line}: {entry.error}")
    if not len(files) <= len(picked) <= 2 and not ids:
        raise click.UsageError("the files must hold one or two requests; pick from more with --id")
    return picked


def _warning(entries: Iterator[LogEntry]) -> Iterator[LogEntry]:
    for entry in entries:
        if entry.error is not None:
            warn(f"line {entry.line}: {entry.error}")
        yield entry
