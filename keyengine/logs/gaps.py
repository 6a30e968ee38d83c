"""Gaps: the requests that a log should hold and does not.

A node's writer numbers its records, and writes a last one when it closes. So a reader can also
find what the writer could not report: a lost file, a race with truncation, a crash.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from keyengine.errors import LogError, printable
from keyengine.logs.entry import LogEntry

CAUSES = {
    "queue_full": "the disk did not keep up",
    "size_cap": "the log was at its size cap",
    "write_error": "the log could not be written",
    "unloggable": "they could not be put into a record",
    "unfinished": "the engine never reported their end",
    "crash": "the engine was killed, or crashed, with requests under way",
    "missing": "a file is missing, or was truncated or filtered",
    "earlier": "they are in older files",
    "unclosed": "the engine still runs, or was killed and not started again",
}


class Stamp(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A record's place among those of its writer."""

    id: str
    number: Annotated[int, Meta(ge=1)]
    complete_until: float  # each request that arrived before then is in this record or an earlier
    closed: bool = False
    # An earlier writer that was found dead, and the number of its last record.
    ends: tuple[str, int] | None = None


def gap_entry(
    line: int, cause: str, dropped: int, started: float | None, timestamp: float | None
) -> LogEntry:
    words = CAUSES.get(cause) or printable(cause[:80])
    count = (
        "some requests may be" if cause in ("crash", "unclosed") else f"{dropped:,} record(s) are"
    )
    error = LogError(f"{count} missing from the log here: {words}", reason="gap")
    return LogEntry(
        line, error=error, timestamp=timestamp, started=started, dropped=dropped, gap=cause
    )


@dataclass
class _Run:
    """Records with consecutive numbers."""

    first: int
    first_time: float | None
    last: Stamp
    last_line: int
    source: str | None


class _End(NamedTuple):
    number: int
    time: float | None


class Continuity:
    """Follows the numbers of every writer, through files that come in any order."""

    def __init__(self) -> None:
        self._runs: dict[str, list[_Run]] = defaultdict(list)
        self._ends: dict[str, _End] = {}

    def note(self, stamp: Stamp, timestamp: float | None, line: int, source: str | None) -> None:
        if stamp.closed:
            self._ends[stamp.id] = _End(stamp.number, timestamp)
        if stamp.ends is not None:
            writer, last_number = stamp.ends
            self._ends[writer] = _End(last_number, timestamp)
        runs = self._runs[stamp.id]
        if not runs or runs[-1].last.number + 1 != stamp.number:
            runs.append(_Run(stamp.number, timestamp, stamp, line, source))
        run = runs[-1]
        run.last = stamp
        run.last_line = line
        run.source = source

    def gaps(self, *, edges: bool) -> Iterator[LogEntry]:
        """`edges` adds what lies before each writer's first record here, and after its last."""
        for writer, runs in self._runs.items():
            reached, *later = sorted(runs, key=lambda run: run.first)
            if edges and reached.first > 1:
                entry = gap_entry(1, "earlier", reached.first - 1, None, reached.first_time)
                yield replace(entry, source=reached.source)
            for run in later:
                if (missing := run.first - reached.last.number - 1) > 0:
                    yield _after(reached, "missing", missing, run.first_time)
                reached = max(reached, run, key=lambda each: each.last.number)
            end = self._ends.get(writer)
            if end is None and edges:
                yield _after(reached, "unclosed", 1, None)
            elif end is not None and end.number > reached.last.number:
                yield _after(reached, "missing", end.number - reached.last.number, end.time)


def _after(run: _Run, cause: str, dropped: int, until: float | None) -> LogEntry:
    entry = gap_entry(run.last_line, cause, dropped, run.last.complete_until, until)
    return replace(entry, source=run.source)
