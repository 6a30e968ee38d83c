"""Writes, lists and migrates the entries of one flat directory."""

import fcntl
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import TypeAlias

from keyengine._util.batches import batched
from keyengine.stores.base import LISTING_BATCH, CopyOutcome, Room, Store, check_name
from keyengine.stores.directory_names import FS, LOCAL_DISK, file_name, forms_of, recognise_file
from keyengine.stores.directory_reader import DirectoryReader
from keyengine.stores.files import Duplicator, FileFacts, facts_of, usual_facts
from keyengine.stores.reader import Entry
from keyengine.targets import StoredName

_OWN_FOLDER = ".keyengine"
_STAGING = "staging"
_SORTED_AT_ONCE = 250_000  # about 50 MB of names

_Found: TypeAlias = tuple[Entry, StoredName | None]


def _may_link(source: Entry) -> bool:
    # The fs backends rename a new file over the old, which leaves a link as it was. Local disk
    # writes into the old file.
    return source.form != LOCAL_DISK


def _regular(file: str, facts: FileFacts) -> _Found:
    name, form, known = recognise_file(file)
    entry = tuple.__new__(Entry, (name, form) + facts)  # noqa: RUF005 (a third of the usual time)
    return entry, known if entry.size else None


def _any_kind(folder: int, file: str) -> _Found | None:
    try:
        info = os.lstat(file, dir_fd=folder)
    except FileNotFoundError:
        return None
    if stat.S_ISREG(info.st_mode):
        return _regular(file, facts_of(info))
    return None if file == _OWN_FOLDER else (Entry(file, "", 0), None)


class DirectoryStore(DirectoryReader, Store):
    @property
    def _own(self) -> Path:
        return Path(self._root, _OWN_FOLDER)

    def put(self, name: str, payload: bytes) -> None:
        check_name(name)
        self._write_atomically(self._root + file_name(name, forms_of(name)[0]), payload)

    def _write_atomically(self, path: str | Path, content: bytes) -> None:
        temporary = self._own / f"tmp-{secrets.token_hex(8)}"
        with self._failing("write to"):
            self._own.mkdir(exist_ok=True)
            try:
                with temporary.open("xb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())  # or a power cut could leave the name on other bytes
                os.replace(temporary, path)
            except BaseException:
                with suppress(OSError):
                    temporary.unlink()
                raise

    def scan(self) -> Iterator[tuple[Entry, StoredName | None]]:
        return chain.from_iterable(map(self.describe, self.listing()))

    def listing(self) -> Iterator[list[str]]:
        with self._opened("list") as folder, os.scandir(folder) as items:
            for window in batched(items, _SORTED_AT_ONCE):
                # A folder lists in hash order. Its inodes are read and written faster in their own.
                window.sort(key=os.DirEntry.inode)
                yield from batched(map(attrgetter("name"), window), LISTING_BATCH)
                window.clear()

    def describe(self, batch: list[str]) -> list[_Found]:
        with self._opened("list") as folder:
            found = [
                _regular(file, facts) if facts else _any_kind(folder, file)
                for file, facts in zip(batch, usual_facts(folder, batch), strict=True)
            ]
        return list(filter(None, found))

    def reopener(self) -> Callable[[], Store] | None:
        return partial(DirectoryStore, self._root) if type(self) is DirectoryStore else None

    def delete(self, entries: Iterable[Entry]) -> None:
        with self._failing("delete from"):
            for entry in entries:
                with suppress(FileNotFoundError):
                    os.unlink(self._path(entry))

    def copy_form(self, source: Entry, name: str) -> str:
        return (source.form or FS) if "@" in name else ""

    def copy(self, moves: Sequence[tuple[Entry, str]]) -> list[CopyOutcome]:
        staging = f"{_OWN_FOLDER}/{_STAGING}-{secrets.token_hex(8)}"
        wanted = [
            (
                file_name(source.name, source.form),
                file_name(name, self.copy_form(source, name)),
                source.version,
                _may_link(source),
            )
            for source, name in moves
        ]
        with self._opened("write to") as folder, closing(Duplicator(folder, staging)) as duplicator:
            return duplicator.duplicate(wanted)

    def room(self) -> Room:
        with self._failing("read"):
            usage = shutil.disk_usage(self._root)
        # Some network and FUSE file systems give zeros.
        return Room(free_bytes=usage.free) if usage.total else Room(is_known=False)

    def copy_cost(self, source: Entry) -> int:
        return 0 if _may_link(source) else source.size

    def record_names(self) -> list[str]:
        with self._failing("read"):
            return sorted(path.stem for path in self._own.glob("*.record"))

    def read_record(self, name: str) -> bytes | None:
        with self._failing("read"), suppress(FileNotFoundError):
            return (self._own / f"{name}.record").read_bytes()
        return None

    def write_record(self, name: str, content: bytes | None) -> None:
        path = self._own / f"{name}.record"
        if content is not None:
            self._write_atomically(path, content)
            return
        with self._failing("write to"):
            path.unlink(missing_ok=True)

    @contextmanager
    def lock(self) -> Iterator[Callable[[], None]]:
        with self._failing("write to"):
            self._own.mkdir(exist_ok=True)
            descriptor = os.open(self._own / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            with self._failing("lock"):
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise self._locked_error() from None
                for left_by_a_killed_runner in self._own.glob(f"{_STAGING}*"):
                    left_by_a_killed_runner.unlink(missing_ok=True)
            yield lambda: None
        finally:
            os.close(descriptor)
