"""Finds the subcommand, and turns every failure into a message and an exit status."""

import io
import os
import pkgutil
import signal
import sys
import warnings
from typing import Any, NoReturn

import click

from keyengine import __version__, kernel
from keyengine._util.redact import without_credentials
from keyengine.cli.output import FAILED, WRONG_CALL, warn
from keyengine.cli.repeats import refuse_repeats
from keyengine.errors import ConfigError, KeyEngineError

# Each is imported only when it runs, so that `keys` does not wait for Redis or ZMQ to load.
_COMMANDS = {
    "keys": "keyengine.cli.keys:keys",
    "replay": "keyengine.cli.replay:replay",
    "explain": "keyengine.cli.explain:explain",
    "audit": "keyengine.cli.audit:audit",
    "convert": "keyengine.cli.convert:convert",
    "lookup": "keyengine.cli.lookup:lookup",
    "store": "keyengine.cli.store:store",
    "tenant": "keyengine.cli.tenant:tenant",
    "migrate": "keyengine.cli.migrate:migrate",
    "serve": "keyengine.cli.serve:serve",
    "keygen": "keyengine.cli.keygen:keygen",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return pkgutil.resolve_name(_COMMANDS[cmd_name]) if cmd_name in _COMMANDS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command is not None and not ctx.resilient_parsing:
            refuse_repeats(command, rest, ctx)
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            _leave_output(128 + signal.SIGPIPE)
        except click.ClickException as error:
            # It may echo an argument, and click prints it itself.
            vars(error)["message"] = without_credentials(error.message)
            raise
        except KeyEngineError as error:
            if os.environ.get("KEYENGINE_TRACEBACK"):
                raise
            _warn(f"error: {error}")
            ctx.exit(WRONG_CALL if isinstance(error, ConfigError) else FAILED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message=f"keyengine %(version)s ({kernel.describe()})")
def cli() -> None:
    """Names for the chunks of an LLM's KV cache.

    Exit status: 0 on success, 1 if a request was refused or the work failed, 2 for a wrong call
    or config.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("default", category=DeprecationWarning, module="keyengine")
    warnings.showwarning = lambda message, *_, **__: _warn(f"warning: {message}")
    try:
        cli(prog_name="keyengine")
    except Exception as error:
        if os.environ.get("KEYENGINE_TRACEBACK"):
            raise
        if isinstance(error, OSError):
            _warn(f"error: {error}")
        else:
            _warn(f"internal error: {error!r}; KEYENGINE_TRACEBACK=1 shows where")
        _leave_output(FAILED)


def _warn(message: str) -> None:
    warn(without_credentials(message))


def _leave_output(status: int) -> NoReturn:
    # Python flushes at exit, and would complain a second time about an output that is gone.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)
