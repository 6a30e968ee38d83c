"""Writing to a terminal or a pipe. Text from logs and stores is shown, never interpreted."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import msgspec

from keyengine.errors import printable

FAILED = 1
WRONG_CALL = 2


def warn(message: str) -> None:
    print(f"keyengine: {printable(message)}", file=sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value, default=msgspec.to_builtins), flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with ">" has its column aligned right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(headings))
    for heading in headings:
        is_number = heading.startswith(">")
        table.add_column(
            Text(heading.lstrip(">")), justify="right" if is_number else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(_cell(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 200)
    with console.capture() as rendered:
        console.print(table)
    for line in rendered.get().splitlines():
        print(line.rstrip())


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:,}" if type(value) is int else printable(value)


def percent(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else "-"


def size_text(size: int) -> str:
    from rich.filesize import decimal

    return decimal(size)


@contextmanager
def progress_bar(*, enabled: bool = True) -> Iterator[Callable[[str, int, int | None], None]]:
    """Gives `show(stage, done, total)`, which draws on standard error if that is a terminal."""
    if not (enabled and sys.stderr.isatty()):
        yield lambda stage, done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress, TaskID

    tasks: dict[str, TaskID] = {}
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:

        def show(stage: str, done: int, total: int | None) -> None:
            if stage not in tasks:
                tasks[stage] = bar.add_task(stage, total=total)
            counted = stage if total else f"{stage} ({done:,})"
            bar.update(tasks[stage], completed=done, description=counted)

        yield show
