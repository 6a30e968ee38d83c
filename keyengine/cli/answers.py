"""The loop of the commands that answer each request of a log in turn."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from keyengine.cli.output import FAILED, print_json, warn
from keyengine.errors import LogError, RequestError, printable
from keyengine.logs import LogEntry
from keyengine.request import Request


def label(entry: LogEntry) -> str:
    return entry.where if entry.request_id is None else printable(entry.request_id)


def answer_each(
    entries: Iterable[LogEntry],
    answer: Callable[[Request], dict[str, Any]],
    print_rows: Callable[[LogEntry, dict[str, Any]], None] | None,
) -> None:
    """Print each answer as it is made, as JSON unless there is a `print_rows`.

    A refused request is reported and the rest go on; the exit status then says so.
    """
    any_refused = False
    for entry in entries:
        if entry.gap is not None:  # no request, so there is nothing to answer
            warn(f"{entry.where}: {entry.error}")
            continue
        try:
            fields = answer(entry.request)
        except (RequestError, LogError) as error:
            any_refused = True
            fields = {"error": f"{entry.where}: {error}"}
        if print_rows is None:
            print_json({"request_id": entry.request_id, **fields})
        elif "error" in fields:
            warn(fields["error"])
        else:
            print_rows(entry, fields)
            sys.stdout.flush()
    if any_refused:
        sys.exit(FAILED)
