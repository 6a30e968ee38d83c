"""A script that was written against a release finds each command, flag and entry point."""

import pytest
from click import Argument, Command, Option

from release import commands
from release.pins import each_pin


@each_pin("commands")
def test_a_released_command_is_as_it_was(name, released):
    current = commands.record()
    assert name in current
    assert commands.breaks(released, current[name]) == []


@each_pin("entry-points")
def test_a_released_entry_point_loads(name, released):
    assert commands.entry_points()[name].load().__name__ == released


def breaks(before, after):
    released, current = (
        commands.describe(Command("it", params=parameters))["keyengine"]
        for parameters in (before, after)
    )
    return commands.breaks(released, current)


LOG = Option(["--log"])


@pytest.mark.parametrize(
    ("before", "after", "problem"),
    [
        ([LOG], [Option(["--logs"])], "--log is gone"),
        ([Option(["-l", "--log"])], [LOG], "-l is gone"),
        ([LOG], [Option(["--log"], required=True)], "--log has become required"),
        ([], [Option(["--log"], required=True)], "--log has become required"),
        ([Option(["--log"], multiple=True)], [LOG], "--log cannot be repeated"),
        ([Option(["--log"], is_flag=True)], [LOG], "--log takes a value"),
        ([LOG], [Option(["--log"], default="-")], "the default of --log was None, and is '-'"),
        ([Argument(["log"])], [], "argument 1 is gone"),
        ([], [Argument(["log"])], "argument 1 has become required"),
    ],
)
def test_the_check_finds_a_break(before, after, problem):
    assert problem in breaks(before, after)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([LOG], [Option(["-l", "--log"], multiple=True), Option(["--new"])]),
        ([Option(["--log"], required=True)], [Option(["--log"], default="-")]),
        ([Argument(["log"])], [Argument(["files"], nargs=-1)]),
    ],
)
def test_the_check_lets_a_command_grow(before, after):
    assert breaks(before, after) == []
