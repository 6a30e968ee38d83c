"""Appends to the file that a path names now, whatever has been rotated away meanwhile."""

import io
import os
import stat
import threading
from contextlib import suppress

from keyengine.errors import LogError


class AppendedFile:
    """Only its owner may read it. Threads and processes on one host can share it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._shown = repr(os.fspath(path))
        self.path = os.path.abspath(path)
        self._lock = threading.Lock()
        try:
            self._file = self._open()
        except OSError as error:
            raise LogError(f"cannot open the log {self._shown}: {error.strerror}") from None

    def size(self) -> int:
        with self._lock:
            try:
                return self._follow_path().st_size
            except OSError as error:
                raise self._cannot_write(error.strerror) from None

    def append(self, lines: bytes) -> None:
        """Writes them in one piece, or raises `LogError`."""
        with self._lock:
            try:
                was_named = self._follow_path().st_nlink > 0
                self._write(lines)
                if was_named and not os.fstat(self._file.fileno()).st_nlink:
                    # It was rotated and deleted in between, and its copy may lack these lines.
                    self._follow_path()
                    self._write(lines)
            except OSError as error:
                raise self._cannot_write(error.strerror) from None

    def close(self) -> None:
        self._file.close()

    def _open(self) -> io.FileIO:
        file = io.FileIO(os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600), "r+")
        size = os.fstat(file.fileno()).st_size
        # A record that a crash cut short must not spoil the next one too.
        self._is_mid_line = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        return file

    def _follow_path(self) -> os.stat_result:
        held = os.fstat(self._file.fileno())
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(held.st_mode) or os.path.samestat(held, os.stat(self.path)):
                return held
        rotated = self._file
        self._file = self._open()
        rotated.close()
        return os.fstat(self._file.fileno())

    def _write(self, lines: bytes) -> None:
        data = b"\n" + lines if self._is_mid_line else lines
        written = self._file.write(data)
        if written == len(data):
            self._is_mid_line = False
            return
        if not self._take_back(written):
            self._is_mid_line = True
        raise self._cannot_write("the disk is full")

    def _take_back(self, count: int) -> bool:
        """Half a record would make the whole log one that a migration refuses."""
        with suppress(OSError):
            end = self._file.tell()
            if os.fstat(self._file.fileno()).st_size == end:
                self._file.truncate(end - count)
                return True
        return False

    def _cannot_write(self, cause: str | None) -> LogError:
        return LogError(f"cannot write the log {self._shown}: {cause}")
