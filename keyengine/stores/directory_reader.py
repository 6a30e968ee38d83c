"""Finds and reads the entries of one flat directory."""

import errno
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from keyengine.errors import StoreError
from keyengine.stores.directory_names import file_name, forms_of
from keyengine.stores.files import version_of
from keyengine.stores.reader import Entry, StoreReader

_ABSENT = (errno.ENOENT, errno.ENAMETOOLONG)


def entry_of(name: str, form: str, info: os.stat_result) -> Entry:
    return Entry(name, form, info.st_size, info.st_mtime, version_of(info), info.st_ino)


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
            raise StoreError(f"cannot {action} the store {self.url!r}: {cause}") from error

    def _path(self, entry: Entry) -> str:
        return self._root + file_name(entry.name, entry.form)

    def contains(self, names: Sequence[str]) -> list[bool]:
        found = [self._exists(name) for name in names]
        if not all(found):
            with self._failing("read"):
                os.stat(self._root + ".")  # a store that is gone is an outage, not a miss
        return found

    def _exists(self, name: str) -> bool:
        if "\0" not in name:
            for form in forms_of(name):
                if os.access(self._root + file_name(name, form), os.F_OK):
                    return True
        return False

    def find(self, names: Sequence[str], forms: Sequence[str] | None = None) -> list[Entry | None]:
        choices = map(forms_of, names) if forms is None else zip(forms)
        with self._failing("read"):
            return list(map(self._find, names, choices))

    def _find(self, name: str, forms: Iterable[str]) -> Entry | None:
        for form in forms:
            try:
                return entry_of(name, form, os.stat(self._root + file_name(name, form)))
            except OSError as error:
                if error.errno not in _ABSENT:
                    raise
        return None

    def read(self, entry: Entry) -> bytes | None:
        with self._failing("read"), suppress(FileNotFoundError):
            return Path(self._path(entry)).read_bytes()
        return None
