"""The files that the names on a command line stand for: files, folders, and "-"."""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from keyengine._util.textfile import READ_ERRORS, open_text
from keyengine.errors import ConfigError, LogError, printable
from keyengine.logs import fields
from keyengine.logs.framing import frames
from keyengine.logs.reader import open_log

STANDARD_INPUT = "-"
_UNCACHED_AT_ONCE = 32 << 20


class InputFile:
    """A file as it was when it was named. A pipe has no `size` until it is kept."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = "standard input" if path == STANDARD_INPUT else printable(path)
        self.size: int | None = None
        self.identity: object = path
        self._kept: IO[bytes] | None = None
        self._is_spent = False
        if path == STANDARD_INPUT:
            return
        try:
            info = os.stat(path)
            if stat.S_ISREG(info.st_mode):
                os.close(os.open(path, os.O_RDONLY))
                self.size = info.st_size
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ConfigError(f"cannot read {path!r}: {cause}") from None
        self.identity = _identity(info)

    def is_at(self, path: str) -> bool:
        """Whether writing to `path` would overwrite this file."""
        with suppress(OSError, ValueError):
            is_input = self.path == STANDARD_INPUT
            own = _identity(os.fstat(sys.stdin.fileno())) if is_input else self.identity
            return own == _identity(os.stat(path))
        return False

    def keep(self) -> None:
        """Copy a pipe to an unnamed file, so that it can be read more than once."""
        if self.size is not None:
            return
        kept = tempfile.TemporaryFile()  # noqa: SIM115
        with self.open() as stream:
            shutil.copyfileobj(stream, kept)
        self.size = kept.tell()
        self._kept = kept

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        if self._kept is not None:
            self._kept.seek(0)
            yield self._kept
            return
        if self._is_spent:
            raise LogError(f"{self.name} is a pipe, and cannot be read twice; save it to a file")
        self._is_spent = self.size is None
        with open_log(sys.stdin.buffer if self.path == STANDARD_INPUT else self.path) as stream:
            if self.size is not None:
                self._check_unrotated(os.fstat(stream.fileno()), self.size)
            yield stream

    def first_timestamp(self) -> float | None:
        with self.open() as stream, suppress(LogError, *READ_ERRORS):
            for frame in frames(open_text(stream)):
                return fields.read_time(fields.decode(frame.text), "timestamp")
        return None

    def _check_unrotated(self, info: os.stat_result, size: int) -> None:
        if _identity(info) != self.identity or info.st_size < size:
            raise LogError(f"{self.name} was rotated while the command ran; run it again")

    def close(self) -> None:
        if self._kept is not None:
            self._kept.close()


def uncache(stream: IO[bytes], since: int) -> int:
    """Let the kernel forget what was read of a file. Gives the position for the next `since`."""
    length = (stream.tell() - since) // _UNCACHED_AT_ONCE * _UNCACHED_AT_ONCE
    if length > 0 and sys.platform == "linux":
        with suppress(OSError):  # it is only advice
            os.posix_fadvise(stream.fileno(), since, length, os.POSIX_FADV_DONTNEED)
    return since + length


def find_files(names: Iterable[str]) -> list[InputFile]:
    """In the order given, and each once. A folder stands for all below it that is not hidden."""
    found: dict[object, InputFile] = {}
    for name in names:
        is_folder = name != STANDARD_INPUT and os.path.isdir(name)
        for file in _files_in(name) if is_folder else [InputFile(name)]:
            found.setdefault(file.identity, file)
    return list(found.values())


def _files_in(folder: str) -> list[InputFile]:
    def refuse(error: OSError) -> None:
        raise ConfigError(f"cannot read {error.filename!r}: {error.strerror}")

    files = []
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (identity := _identity(os.stat(parent))) in visited:
            folders.clear()  # a link leads back here
            continue
        visited.add(identity)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = [os.path.join(parent, name) for name in sorted(names) if not name.startswith(".")]
        files += [file for file in map(InputFile, paths) if file.size is not None]
    if not files:
        raise ConfigError(f"the folder {folder!r} holds no files")
    return files


def _identity(info: os.stat_result) -> object:
    return info.st_dev, info.st_ino
