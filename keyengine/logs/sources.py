"""Several files read as one log."""

import heapq
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from typing import NamedTuple, Self

from keyengine.logs.entry import LogEntry
from keyengine.logs.files import InputFile, find_files, uncache
from keyengine.logs.gaps import Continuity
from keyengine.logs.reader import count_records, read_entries
from keyengine.logs.records import RecordParser

_ENTRIES_BETWEEN_REPORTS = 64


class Logs:
    """Each iteration reads every file, and ends with the gaps that the writers' numbers show."""

    def __init__(
        self,
        names: Iterable[str],
        *,
        ignore_fields: Collection[str] = (),
        block_size: int | None = None,
    ) -> None:
        self.files = find_files(names)
        self.ignore_fields = ignore_fields
        self.block_size = block_size
        # Whether to give the gaps "earlier" and "unclosed" too, which most live logs have.
        self.edges = False
        # Whether what has been read may stay in the kernel's cache, and push other files out of it.
        self.stays_cached = True
        # Called with the stage, how much is done, and how much there is if that is known.
        self.progress: Callable[[str, int, int | None], None] = lambda stage, done, total: None

    def __iter__(self) -> Iterator[LogEntry]:
        """Merged by time, whatever the order of the names. Each file keeps its own order."""
        self._keep()
        if len(self.files) == 1:
            return self.once()
        reading = _Pass(self)
        starts = sorted(
            _Start(file.first_timestamp() or 0.0, file.path, file) for file in self.files
        )
        return chain(_merged(reading, starts), reading.gaps())

    def once(self) -> Iterator[LogEntry]:
        """File after file, for a single pass: a pipe is answered as it arrives, and is not kept."""
        reading = _Pass(self)
        return chain(chain.from_iterable(map(reading.entries, self.files)), reading.gaps())

    def count(self) -> int:
        """How many records the files hold. It takes a pass, though a quick one."""
        self._keep()
        total = 0
        for file in self.files:
            with file.open() as stream:
                total += count_records(stream)
        return total

    def holds(self, path: str) -> bool:
        """Whether `path` is one of the files, under any name."""
        return any(file.is_at(path) for file in self.files)

    def _keep(self) -> None:
        for file in self.files:
            file.keep()

    def close(self) -> None:
        for file in self.files:
            file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Pass:
    def __init__(self, logs: Logs) -> None:
        self._logs = logs
        self._continuity = Continuity()
        sizes = [file.size for file in logs.files]
        self._total = None if None in sizes else sum(filter(None, sizes))
        self._done = 0  # in bytes if there is a total, or else in entries

    def entries(self, file: InputFile) -> Iterator[LogEntry]:
        logs = self._logs
        source = file.name if len(logs.files) > 1 else None
        parser = RecordParser(logs.ignore_fields, logs.block_size, source, self._continuity)
        reported = uncached = 0
        with file.open() as stream:
            for count, entry in enumerate(read_entries(stream, parser)):
                if count % _ENTRIES_BETWEEN_REPORTS == 0:
                    position = stream.tell() if self._total else count
                    self._done += position - reported
                    reported = position
                    logs.progress("reading the log", self._done, self._total)
                    if not logs.stays_cached and file.size:
                        uncached = uncache(stream, since=uncached)
                yield entry

    def gaps(self) -> Iterator[LogEntry]:
        yield from self._continuity.gaps(edges=self._logs.edges)


class _Start(NamedTuple):
    time: float
    path: str
    file: InputFile


class _Head(NamedTuple):
    """The next entry of a file. One without a time counts as being of the time before it."""

    time: float
    rank: int
    entry: LogEntry
    rest: Iterator[LogEntry]


def _merged(reading: _Pass, starts: list[_Start]) -> Iterator[LogEntry]:
    """A file is opened when its time comes, so a year of rotated files is not open at once."""
    waiting = deque(starts)
    heads: list[_Head] = []

    def advance(time: float, rank: int, entries: Iterator[LogEntry]) -> None:
        if (entry := next(entries, None)) is not None:
            heapq.heappush(heads, _Head(entry.timestamp or time, rank, entry, entries))

    while waiting or heads:
        if waiting and (not heads or waiting[0].time < heads[0].time):
            start = waiting.popleft()
            advance(start.time, len(starts) - len(waiting), reading.entries(start.file))
            continue
        head = heapq.heappop(heads)
        yield head.entry
        advance(head.time, head.rank, head.rest)
