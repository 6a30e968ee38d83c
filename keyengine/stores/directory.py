"""Writes, lists and migrates the entries of one flat directory."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path

from keyengine._util.batches import batched
from keyengine.stores.base import LISTING_BATCH, CopyOutcome, Room, Store, check_name
from keyengine.stores.directory_listing import OWN_FOLDER, describe_files, in_inode_order
from keyengine.stores.directory_names import FS, LOCAL_DISK, file_name, forms_of
from keyengine.stores.directory_reader import DirectoryReader
from keyengine.stores.files import Duplicator
from keyengine.stores.reader import Entry
from keyengine.targets import StoredName

_STAGING = "staging"


def _may_link(source: Entry) -> bool:
    # The fs backends rename a new file over the old, which leaves a link as it was. Local disk
    # writes into the old file.
    return source.form != LOCAL_DISK


class DirectoryStore(DirectoryReader, Store):
    @property
    def _own(self) -> Path:
        return Path(self._root, OWN_FOLDER)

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
            yield from batched(chain.from_iterable(in_inode_order(items)), LISTING_BATCH)

    def describe(self, batch: list[str]) -> list[tuple[Entry, StoredName | None]]:
        with self._opened("list") as folder:
            return describe_files(folder, batch)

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
        staging = f"{OWN_FOLDER}/{_STAGING}-{secrets.token_hex(8)}"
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
