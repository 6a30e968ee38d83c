"""Finds and reads the entries of one flat directory."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from keyengine.errors import StoreError
from keyengine.stores.directory_names import file_name, forms_of
from keyengine.stores.files import facts_of
from keyengine.stores.reader import Entry, StoreReader

_ABSENT = (errno.ENOENT, errno.ENAMETOOLONG)
_FULL = (errno.ENOSPC, errno.EDQUOT)


class DirectoryReader(StoreReader):
    def __init__(self, path: str | os.PathLike[str], *, create: bool = False) -> None:
        self.url = os.fspath(path)
        self._root = os.path.join(os.path.abspath(path), "")
        with self._failing("open"):
            if create:
                os.makedirs(self._root, exist_ok=True)
            os.scandir(self._root).close()

    @contextmanager
    def _failing(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            # The error's own text would add a file name, and LMCache's names can hold a salt.
            cause = getattr(error, "strerror", None) or "the name is no valid file name"
            raise StoreError(
                f"cannot {action} the store {self.url!r}: {cause}",
                reason="store_full" if getattr(error, "errno", None) in _FULL else None,
            ) from error

    @contextmanager
    def _opened(self, action: str) -> Iterator[int]:
        """The folder's descriptor. A store that is gone is an outage here, and not a miss."""
        with self._failing(action):
            folder = os.open(self._root, os.O_RDONLY)
            try:
                yield folder
            finally:
                os.close(folder)

    def _path(self, entry: Entry) -> str:
        return self._root + file_name(entry.name, entry.form)

    def contains(self, names: Sequence[str]) -> list[bool]:
        with self._opened("read") as folder:
            return ["\0" not in name and _exists(folder, name) for name in names]

    def find(self, names: Sequence[str], forms: Sequence[str] | None = None) -> list[Entry | None]:
        choices = map(forms_of, names) if forms is None else zip(forms)
        with self._opened("read") as folder:
            return list(map(partial(_find, folder), names, choices))

    def read(self, entry: Entry) -> bytes | None:
        with self._failing("read"), suppress(FileNotFoundError):
            return Path(self._path(entry)).read_bytes()
        return None


def holds_kv(info: os.stat_result) -> bool:
    """A crash or a full disk leaves empty files behind."""
    return info.st_size > 0 and stat.S_ISREG(info.st_mode)


def _exists(folder: int, name: str) -> bool:
    return any(_stat_of_entry(folder, file_name(name, form)) for form in forms_of(name))


def _find(folder: int, name: str, forms: Iterable[str]) -> Entry | None:
    for form in forms:
        if info := _stat_of_entry(folder, file_name(name, form)):
            return Entry(name, form, *facts_of(info))
    return None


def _stat_of_entry(folder: int, file: str) -> os.stat_result | None:
    try:
        info = os.stat(file, dir_fd=folder)
    except OSError as error:
        if error.errno not in _ABSENT:
            raise
        return None
    return info if holds_kv(info) else None
