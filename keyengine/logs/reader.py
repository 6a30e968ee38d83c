import logging
import os
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import IO, TypeAlias

from keyengine._util.compressed import UnreadFormatError
from keyengine._util.textfile import READ_ERRORS, open_text
from keyengine.errors import LogError
from keyengine.logs.entry import LogEntry
from keyengine.logs.framing import frames
from keyengine.logs.records import RecordParser, count_entries

LogSource: TypeAlias = "str | os.PathLike[str] | IO[bytes]"

_logger = logging.getLogger("keyengine")
# Any stop of a busy engine leaves one, and released programs take a request from every entry.
_GAPS_OF_A_STOP = ("unfinished", "crash")


def read_log(
    source: LogSource,
    *,
    ignore_fields: Collection[str] = (),
    block_size: int | None = None,
    stops: bool = False,
) -> Iterator[LogEntry]:
    """Stream the records of a request log or a public trace, from a path or a binary stream.

    A bad record becomes an entry with an `error`, and the rest goes on. `ignore_fields` names
    unknown fields that are no identity, such as "temperature" or "mm.modality". `block_size` is
    the tokens that an id stands for, in a trace that does not say. With `stops`, requests that
    were under way when an engine stopped become a gap's entry, and not just a warning.
    """
    with open_log(source) as stream:
        for entry in read_entries(stream, RecordParser(ignore_fields, block_size)):
            if stops or entry.gap not in _GAPS_OF_A_STOP:
                yield entry
            else:
                _logger.warning(
                    "%s: %s; an audit or a migration needs read_log(..., stops=True) to weigh that",
                    entry.where,
                    entry.error,
                )


def read_entries(stream: IO[bytes], parser: RecordParser) -> Iterator[LogEntry]:
    line = 0
    try:
        for line, text, problem in frames(open_text(stream)):
            if problem is None:
                yield from parser.entries(line, text)
            else:
                yield LogEntry(line, error=LogError(problem), source=parser.source)
    except READ_ERRORS as error:
        yield LogEntry(line + 1, error=read_failure(error), source=parser.source)


def read_failure(error: Exception) -> LogError:
    if isinstance(error, UnreadFormatError):
        return LogError(str(error), reason="other_format")
    return LogError(f"the log is truncated or damaged from here on ({error})")


def count_records(stream: IO[bytes]) -> int:
    """How many entries `stream` holds, with little parsing. `read_log` reports any damage."""
    count = 0
    with suppress(*READ_ERRORS):
        for frame in frames(open_text(stream)):
            count += count_entries(frame.text)
    return count


def open_log(source: LogSource) -> AbstractContextManager[IO[bytes]]:
    if not isinstance(source, str | os.PathLike):
        return nullcontext(source)
    try:
        return open(source, "rb")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise LogError(f"cannot read the log {os.fspath(source)!r}: {cause}") from None
