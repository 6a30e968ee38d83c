"""click keeps only the last value of a repeated flag, which would drop the others in silence."""

import copy
from collections.abc import Sequence

import click

from keyengine.cli.output import warn

# A script may override a setting by giving it again. Any other flag names something to act on.
_SETTINGS = ("model", "kv_dtype")
_NUMBERS = (click.types.IntParamType, click.types.FloatParamType)


def refuse_repeats(command: click.Command, arguments: Sequence[str], parent: click.Context) -> None:
    """Raises if a flag that takes one value is given two that differ, or warns for a setting."""
    rest = list(arguments)
    while isinstance(command, click.Group):
        inner = command.get_command(parent, rest[0]) if rest else None
        if inner is None:
            return
        command = inner
        del rest[0]
    single = [each for each in command.params if _takes_one_value(each)]
    collecting = copy.copy(command)
    collecting.params = [_repeatable(each) if each in single else each for each in command.params]
    context = click.Context(collecting, parent, resilient_parsing=True)
    given, _, _ = collecting.make_parser(context).parse_args(rest)
    for option in single:
        values = given.get(option.name or "")
        if not isinstance(values, list) or len(set(values)) == 1:
            continue
        problem = f"{option.opts[0]} is given {len(values)} times"
        if option.name not in _SETTINGS and not isinstance(option.type, _NUMBERS):
            raise click.UsageError(f"{problem}; give it once")
        warn(f"warning: {problem}, and only the last counts")


def _takes_one_value(parameter: click.Parameter) -> bool:
    return isinstance(parameter, click.Option) and not (
        parameter.multiple or parameter.is_flag or parameter.count
    )


def _repeatable(option: click.Parameter) -> click.Parameter:
    copied = copy.copy(option)
    copied.multiple = True
    return copied
