"""A hidden file beside a log for each writer that has it open, so that a kill leaves a trace.

The writer locks its marker, and the kernel frees the lock when the process dies. The next writer
of that log finds the marker unlocked, and reports what may have been lost. vLLM kills its engine
even for an ordinary stop, so the marker also says whether any request was unwritten.
"""

import fcntl
import glob
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

_WRITER_ID = "[0-9a-f]" * 16


class Leftover(NamedTuple):
    writer: str
    last_number: int
    complete_until: float | None
    was_idle: bool


class Marker:
    """Where none can be made, the log still shows that its writer never closed it."""

    def __init__(self, log_path: str, writer: str, now: float) -> None:
        self._path = f"{_stem(log_path)}{writer}.open"
        self._descriptor: int | None = None
        if not os.path.isfile(log_path):
            return
        with suppress(OSError):
            # It gets its name only once it is locked, or it could be taken for a dead writer's.
            draft = f"{self._path}.new"
            self._descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.update(0, now, is_idle=True)
            os.rename(draft, self._path)

    def update(self, last_number: int, complete_until: float, *, is_idle: bool) -> None:
        if self._descriptor is not None:
            content = b"%20d %24.6f %d\n" % (last_number, complete_until, is_idle)
            with suppress(OSError):
                os.pwrite(self._descriptor, content, 0)

    def release(self, *, is_complete: bool) -> None:
        if self._descriptor is None:
            return
        if is_complete:
            with suppress(OSError):
                os.unlink(self._path)
        os.close(self._descriptor)


def leftovers(log_path: str) -> Iterator[Leftover]:
    """A marker is removed when the next is asked for, so report each before that."""
    stem = _stem(log_path)
    for path in glob.glob(f"{glob.escape(stem)}{_WRITER_ID}.open"):
        with suppress(OSError), open(path, "r+b") as marker:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(marker.fileno()).st_nlink:  # or else it was removed just now
                yield _leftover(path.removeprefix(stem).removesuffix(".open"), marker.read(64))
                os.unlink(path)


def _leftover(writer: str, content: bytes) -> Leftover:
    try:
        number, until, idle = content.split()
        return Leftover(writer, int(number), float(until), idle == b"1")
    except ValueError:
        return Leftover(writer, 0, None, False)  # a power cut can leave it empty


def _stem(log_path: str) -> str:
    folder, name = os.path.split(os.path.realpath(log_path))
    return os.path.join(folder, f".{name}.")
