"""The log of a serving engine. A thread of its own writes it, and it reports what it loses."""

import atexit
import logging
import secrets
import threading
import time
from contextlib import suppress
from typing import Any

from keyengine.errors import LogError
from keyengine.logs.appending import AppendedFile
from keyengine.logs.backlog import Backlog, Queued, Ticket
from keyengine.logs.gaps import Stamp
from keyengine.logs.markers import Marker, leftovers
from keyengine.logs.requests import encode_record
from keyengine.logs.served import Served

_logger = logging.getLogger("keyengine")
QUEUE_BYTES = 64 << 20
CLOSE_SECONDS = 5.0
_BATCH_BYTES = 1 << 20
_RETRY_SECONDS = 1.0


class EngineLog:
    """Only opening it can raise. Neither `begin` nor `write` waits for the disk.

    No request takes a file past `max_bytes`; the few short records of gaps may.
    """

    def __init__(self, path: str, *, max_bytes: int | None = None, keys_only: bool = False) -> None:
        self._backlog = Backlog(QUEUE_BYTES)
        scribe = _Scribe(AppendedFile(path), self._backlog, max_bytes, keys_only)
        self._thread = threading.Thread(target=scribe.run, name="keyengine-log", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    @property
    def dropped(self) -> int:
        """How many requests it has lost since it was opened."""
        return self._backlog.dropped

    def begin(self) -> Ticket:
        """Call before the request can touch a cache."""
        return self._backlog.begin()

    def write(self, ticket: Ticket, served: Served) -> None:
        self._backlog.put(ticket, served)

    def close(self) -> None:
        """Waits a few seconds for the queue to be written."""
        atexit.unregister(self.close)
        self._backlog.close()
        self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            _logger.warning("the request log's disk does not answer; its last records may be lost")


class _Scribe:
    """The writing thread."""

    def __init__(
        self, file: AppendedFile, backlog: Backlog, max_bytes: int | None, keys_only: bool
    ) -> None:
        self._file = file
        self._backlog = backlog
        self._max_bytes = max_bytes
        self._keys_only = keys_only
        self._id = secrets.token_hex(8)
        self._number = 0  # of the last record in the file
        self._marker = Marker(file.path, self._id, time.time())
        self._capped_size: int | None = None  # the file's, when a request last did not fit
        self._reported_at_cap = 0

    def run(self) -> None:
        backlog = self._backlog
        has_reported_leftovers = False
        while True:
            with suppress(LogError):  # what is not reported now is tried again
                if not has_reported_leftovers:
                    self._report_leftovers()
                    has_reported_leftovers = True
                self._report_losses(is_last=False)
            self._mark()
            was_closed = backlog.is_closed
            if batch := backlog.take(_BATCH_BYTES, _RETRY_SECONDS):
                self._mark()  # before a write that may hang
                self._write_requests(batch)
            elif was_closed:
                break
        self._finish()

    def _mark(self) -> None:
        backlog = self._backlog
        self._marker.update(self._number, backlog.complete_until(), is_idle=backlog.is_idle)

    def _write_requests(self, batch: list[Queued]) -> None:
        backlog = self._backlog
        try:
            lines = self._lines_that_fit(batch)
            if lines:
                self._file.append(b"".join(lines.values()))
        except LogError as error:
            backlog.lose([each.ticket.number for each in batch], "write_error", error)
            return
        backlog.written(lines)
        self._number += len(lines)
        if len(lines) == len(batch):
            self._leave_cap()

    def _lines_that_fit(self, batch: list[Queued]) -> dict[int, bytes]:
        """By ticket number."""
        size = 0 if self._max_bytes is None else self._file.size()
        before = self._backlog.complete_until()
        after = self._backlog.complete_until(besides={each.ticket.number for each in batch})
        lines: dict[int, bytes] = {}
        for queued in batch:
            number = queued.ticket.number
            # Until the last record of a batch, the others in it are still to come.
            is_last = queued is batch[-1] and len(lines) == len(batch) - 1
            envelope = {
                "timestamp": queued.ended,
                "started": queued.ticket.started,
                "writer": Stamp(
                    self._id, self._number + len(lines) + 1, after if is_last else before
                ),
            }
            try:
                line = queued.served.line(envelope, keys_only=self._keys_only)
            except Exception as error:  # the thread must outlive any one request
                self._backlog.lose([number], "unloggable", type(error).__name__)
                continue
            if self._max_bytes is not None and size + len(line) > self._max_bytes:
                self._capped_size = size
                self._backlog.lose([number], "size_cap")
                continue
            size += len(line)
            lines[number] = line
        return lines

    def _report_losses(self, *, is_last: bool) -> None:
        for cause, loss in self._backlog.losses().items():
            if not is_last and self._must_wait_at_cap(loss.requests):
                continue
            gap = {"started": loss.started, "dropped": loss.requests, "gap": cause}
            self._write_note(gap, loss.ended)
            self._backlog.reported(cause, loss)
            if self._capped_size is not None:
                self._reported_at_cap += loss.requests

    def _must_wait_at_cap(self, unreported: int) -> bool:
        """A full file gets a gap record only when the count has doubled, so it barely grows."""
        if self._capped_size is not None and self._file.size() < self._capped_size:
            self._leave_cap()  # it was rotated
        return unreported < self._reported_at_cap

    def _leave_cap(self) -> None:
        self._capped_size = None
        self._reported_at_cap = 0

    def _report_leftovers(self) -> None:
        for left in leftovers(self._file.path):
            gap = {"started": left.complete_until, "dropped": 1, "gap": "crash"}
            if left.last_number or not left.was_idle:
                ends = (left.writer, left.last_number)
                self._write_note({} if left.was_idle else gap, time.time(), ends=ends)

    def _finish(self) -> None:
        self._backlog.lose_unwritten()
        is_complete = False
        with suppress(LogError):
            self._report_losses(is_last=True)
            if self._number:
                self._write_note({}, time.time(), closed=True)
            is_complete = True
        self._mark()
        self._marker.release(is_complete=is_complete)
        self._file.close()

    def _write_note(self, fields: dict[str, Any], timestamp: float, **of_stamp: Any) -> None:
        stamp = Stamp(self._id, self._number + 1, self._backlog.complete_until(), **of_stamp)
        self._file.append(encode_record({"timestamp": timestamp, **fields, "writer": stamp}))
        self._number += 1
