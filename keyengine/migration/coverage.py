"""The times for which a log can show an entry's writer."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from math import inf, isfinite, nextafter

from msgspec import Struct

from keyengine.logs import LogEntry
from keyengine.migration.evidence import Page, Period

# Nodes' clocks differ from the store's, S3 cuts times to seconds, and LMCache writes late.
CLOCK_SECONDS = 5
# A record that does not say when its request arrived may be this far from the request's writes.
REQUEST_SECONDS = 120
# These are cured by giving more files, so no later run holds them against an entry.
_OF_THE_FILES = ("earlier", "missing")


class Standing(Struct, frozen=True):
    """What a time of writing means for an entry."""

    is_after: bool  # the log's last request
    gap: str | None  # the log says that it lacks requests of that time
    outside: str | None  # no file of the log spans it


def earliest_write(started: float | None, ended: float | None) -> float:
    """The first time at which a request can have written, by its record."""
    if started is not None:
        return started - CLOCK_SECONDS
    return -inf if ended is None else ended - REQUEST_SECONDS


class _Periods:
    def __init__(self, periods: Iterable[Period]) -> None:
        self._starts: list[float] = []
        self._ends: list[float] = []
        for start, end in sorted(periods):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._starts.append(start)
                self._ends.append(end)

    def __contains__(self, time: float) -> bool:
        at = bisect_right(self._starts, time)
        return at > 0 and time <= self._ends[at - 1]

    def __bool__(self) -> bool:
        return bool(self._starts)

    def cut_from(self, whole: Period) -> Iterator[Period]:
        rest = whole.start
        for start, end in zip(self._starts, self._ends, strict=True):
            if rest < min(start, whole.end):
                yield Period(rest, min(start, whole.end))
            rest = max(rest, end)
        if rest < whole.end:
            yield Period(rest, whole.end)

    def changes(self) -> list[float]:
        """The first time inside each period, and the first after it."""
        return self._starts + [nextafter(end, inf) for end in self._ends]


def _period_of(entry: LogEntry) -> Period:
    start = -inf if entry.started is None else entry.started - CLOCK_SECONDS
    end = inf if entry.timestamp is None else entry.timestamp + CLOCK_SECONDS
    return Period(start, end)


class Coverage:
    """Note the whole log, and recall the earlier ones, before the first question."""

    def __init__(self) -> None:
        self.is_trusted = False  # whether this log, or an earlier one, was declared whole
        self._end = -inf
        self._by_file: dict[str | None, Period] = {}
        self._recalled = Page(1)
        self._dropped: list[Period] = []
        self._unconverted: list[Period] = []
        self._missing: list[Period] = []
        self._unclosed: list[Period] = []

    def note_request(self, source: str | None, started: float | None, ended: float) -> None:
        margin = REQUEST_SECONDS if started is None else CLOCK_SECONDS
        so_far = self._by_file.get(source, Period(inf, -inf))
        start = min(so_far.start, earliest_write(started, ended))
        self._by_file[source] = Period(start, max(so_far.end, ended + margin))
        self._end = max(self._end, ended)

    def note_gap(self, entry: LogEntry) -> None:
        period = _period_of(entry)
        if entry.gap == "unclosed":
            # It may have died long ago, so only the requests that it had under way are allowed for.
            start = period.start + CLOCK_SECONDS
            self._unclosed.append(Period(start, start + REQUEST_SECONDS))
        elif entry.gap in _OF_THE_FILES:
            self._missing.append(period)
        else:
            self._dropped.append(period)

    def note_unknown_writer(self, entry: LogEntry) -> None:
        period = _period_of(entry)
        if entry.started is None and entry.timestamp is not None:
            period = Period(entry.timestamp - REQUEST_SECONDS, entry.timestamp + REQUEST_SECONDS)
        self._unconverted.append(period)

    def recall(self, page: Page) -> None:
        self._recalled.covered += page.covered
        self._recalled.gaps += page.gaps
        self._recalled.trusted |= page.trusted
        self.is_trusted |= page.trusted

    def news(self, *, trust_log: bool) -> Page:
        """What the store does not remember yet."""
        known = self._recalled
        holes = _Periods(self._unconverted + self._missing + self._unclosed)
        wholes = self._by_file.values() if trust_log else ()
        covered = {part for whole in wholes for part in holes.cut_from(whole)}
        return Page(
            1,
            covered=sorted(covered - set(known.covered)),
            gaps=sorted(set(self._dropped) - set(known.gaps)),
            trusted=trust_log and not known.trusted,
        )

    @cached_property
    def _covered(self) -> _Periods:
        return _Periods([*self._by_file.values(), *self._recalled.covered])

    @cached_property
    def _start(self) -> float:
        periods = [*self._by_file.values(), *self._recalled.covered]
        return min([period.start for period in periods], default=-inf)

    @cached_property
    def _unknown(self) -> _Periods:
        return _Periods(self._dropped + self._unconverted + self._recalled.gaps)

    @cached_property
    def _absent(self) -> _Periods:
        return _Periods(self._missing + self._unclosed)

    @property
    def has_limits(self) -> bool:
        return bool(self._covered or self._unknown or self._absent)

    def standings(self, times: Iterable[float | None]) -> list[Standing]:
        """None stands for any time. It is asked for each entry, so the answers are in a table."""
        table = self._table
        changes = self._changes
        return [
            self._of_any_time if time is None else table[bisect_right(changes, time)]
            for time in times
        ]

    @cached_property
    def _of_any_time(self) -> Standing:
        gap = "unknown_writer" if self._unknown else "log_gap" if self._missing else None
        return Standing(is_after=False, gap=gap, outside=None)

    @cached_property
    def _changes(self) -> list[float]:
        times = [*self._covered.changes(), *self._unknown.changes(), *self._absent.changes()]
        times.append(nextafter(self._end, inf))
        return sorted(set(filter(isfinite, times)))

    @cached_property
    def _table(self) -> list[Standing]:
        return [
            Standing(time > self._end > -inf, self._gap(time), self._outside(time))
            for time in [-inf, *self._changes]
        ]

    def _gap(self, written: float) -> str | None:
        if written in self._unknown:
            return "unknown_writer"
        return "log_gap" if written in self._absent else None

    def _outside(self, written: float) -> str | None:
        if not self._covered or written in self._covered:
            return None
        return "older_than_log" if written < self._start else "log_gap"
