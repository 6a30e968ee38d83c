"""The options that commands share, and the objects that they stand for."""

import functools
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import click
from click.core import ParameterSource

from keyengine.adapters.common.published import names_no_weights
from keyengine.cli.output import progress_bar, warn
from keyengine.config import read_settings
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError, StoreError
from keyengine.logs import LogEntry
from keyengine.logs.files import STANDARD_INPUT
from keyengine.logs.sources import Logs
from keyengine.stores import Store, open_store

Command = Callable[..., Any]

# For commands that only compare keys with one another, where neither setting changes the answer.
ANY_MODEL = {"model": "any", "kv_dtype": "bfloat16"}
config_option = click.option("--config", metavar="FILE", help="A TOML config.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
ignore_option = click.option(
    "--ignore-field",
    "ignore_fields",
    multiple=True,
    metavar="NAME",
    help="Skip this unknown log field, which you know is no identity. Once for each field.",
)
store_option = click.option(
    "--store",
    "store_url",
    required=True,
    metavar="URL",
    help="A directory, redis://HOST:PORT or s3://BUCKET.",
)
yes_option = click.option("--yes", is_flag=True, help="Delete without asking.")


def flag_options(command: Command) -> Command:
    """Gives the command `flags`: the settings that were stated on the command line."""

    @click.option("--model", help="The model's name; overrides the config.")
    @click.option("--kv-dtype", help="The resolved KV dtype, such as bfloat16.")
    @click.option("--chunk-size", type=int, help="Tokens in a chunk.  [default: 256]")
    @functools.wraps(command)
    def with_flags(**arguments: Any) -> Any:
        given = {name: arguments.pop(name) for name in ("model", "kv_dtype", "chunk_size")}
        flags = {name: value for name, value in given.items() if value is not None}
        return command(flags=flags, **arguments)

    return with_flags


def settings_from(
    config: str | None, flags: dict[str, Any], defaults: dict[str, Any] | None = None
) -> dict[str, Any]:
    settings = (defaults or {}) if config is None else read_settings(config)
    if config is None and not (settings | flags).keys() >= {"model", "kv_dtype"}:
        raise click.UsageError("give --config, or both --model and --kv-dtype")
    if names_no_weights(settings.get("namespace")):
        warn(f"{config} was written while the engine's weights had no name, so no key will hit")
    return settings | flags


def engine_options(defaults: dict[str, Any] | None = None) -> Callable[[Command], Command]:
    """Gives the command an `engine`, from --config and the flags that override it."""

    def decorate(command: Command) -> Command:
        @config_option
        @flag_options
        @functools.wraps(command)
        def with_engine(config: str | None, flags: dict[str, Any], **arguments: Any) -> Any:
            return command(engine=KeyEngine(settings_from(config, flags, defaults)), **arguments)

        return with_engine

    return decorate


def store_at(url: str, *, timeout: float = 30.0) -> Store:
    """A store that cannot even be opened counts as a wrong call."""
    try:
        return open_store(url, timeout=timeout)
    except StoreError as error:
        raise ConfigError(str(error)) from error


_logs_option = click.option(
    "--log",
    "log_names",
    multiple=True,
    metavar="PATH",
    help="A request log, a folder of them, or - for standard input. May be repeated.",
)
block_size_option = click.option(
    "--block-size",
    type=click.IntRange(1, 2**31),
    metavar="TOKENS",
    help="What an id stands for in a trace.  [default: the power of two that fits]",
)


def log_option(command: Command) -> Command:
    """Gives the command `logs`, from every --log. It is None if there is none."""

    @_logs_option
    @ignore_option
    @functools.wraps(command)
    def with_logs(log_names: tuple[str, ...], ignore_fields: tuple[str, ...], **rest: Any) -> Any:
        return command(logs=open_logs(log_names, ignore_fields) if log_names else None, **rest)

    return with_logs


def log_input(command: Command) -> Command:
    """Gives the command `logs`, from each LOG and every --log, or else from standard input."""

    # Two arguments, since click 8.1 lets none that is repeated have a default.
    @click.argument("log", default=STANDARD_INPUT)
    @click.argument("more", nargs=-1, metavar="[LOG]...")
    @_logs_option
    @ignore_option
    @block_size_option
    @functools.wraps(command)
    def with_logs(
        log: str,
        more: tuple[str, ...],
        log_names: tuple[str, ...],
        ignore_fields: tuple[str, ...],
        block_size: int | None,
        **rest: Any,
    ) -> Any:
        origin = click.get_current_context().get_parameter_source("log")
        names = [log, *more, *log_names]
        if log_names and origin is ParameterSource.DEFAULT:
            names = list(log_names)
        return command(logs=open_logs(names, ignore_fields, block_size), **rest)

    return with_logs


def open_logs(
    names: Iterable[str], ignore_fields: Collection[str] = (), block_size: int | None = None
) -> Logs:
    """They are closed when the command ends."""
    logs = Logs(names, ignore_fields=ignore_fields, block_size=block_size)
    if any(file.path == STANDARD_INPUT for file in logs.files) and sys.stdin.isatty():
        raise click.UsageError("name a request log, or pipe one in")
    if os.path.isfile("/dev/stdout") and logs.holds("/dev/stdout"):
        raise click.UsageError("the output goes to a file that is an input too; send it elsewhere")
    return click.get_current_context().with_resource(logs)


def read_once(logs: Logs, *, prints_rows: bool = False) -> Iterator[LogEntry]:
    """One pass, with a progress bar unless rows are scrolling by on the same terminal."""
    with progress_bar(enabled=not (prints_rows and sys.stdout.isatty())) as logs.progress:
        yield from logs.once()


def confirm(question: str, *, yes: bool) -> None:
    if yes:
        return
    try:
        agreed = click.confirm(question, err=True)
    except click.Abort:
        agreed = False
    if not agreed:
        raise click.ClickException("nothing was deleted; answer y, or pass --yes")
