"""A store in one flat directory, laid out as LMCache's fs, MP fs and local disk backends do."""

import errno
import fcntl
import os
import re
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from keyengine.errors import StoreError
from keyengine.schema.lmcache_names import is_mp_name
from keyengine.schema.targets import StoredName, read_name
from keyengine.stores.base import CopyOutcome, Entry, Store, check_name
from keyengine.stores.files import duplicate, version_of

_OWN_FOLDER = ".keyengine"
_STAGING = f"{_OWN_FOLDER}/staging"
_FS, LOCAL_DISK = ".data", ".pt"
_MP_RANK = re.compile(r"\A([^@]+)@0x(?=[0-9a-f]{8}@)")
_ABSENT = (errno.ENOENT, errno.ENAMETOOLONG)


def file_name(name: str, form: str) -> str:
    if form == LOCAL_DISK:
        return name.replace("/", "-") + form
    if form == _FS:
        marked = name.replace("@", "@0x", 1) if is_mp_name(name) else name
        return marked.replace("/", "-SEP-") + form
    return name.replace("/", "-SEP-")


def _forms(name: str) -> tuple[str, ...]:
    if "@" not in name:
        return ("",)
    # Local disk spells the tags "a/b" and "a-b" alike, so either could be the other's entry.
    tags = name.partition("@")[2].split("@", 4)[4:] if "%" in name else []
    return (_FS,) if tags and {"/", "-"} & set(tags[0]) else (_FS, LOCAL_DISK)


def _entry(name: str, form: str, info: os.stat_result) -> Entry:
    return Entry(name, form, info.st_size, info.st_mtime, version_of(info), info.st_ino)


def recognise_file(file: str) -> tuple[str, str, StoredName | None]:
    """The name and form of the entry in `file`, and what its name says if it is recognised."""
    if "@" not in file:
        return file, "", read_name(file)
    stem, dot, suffix = file.rpartition(".")
    form, marks = dot + suffix, 0
    if form == _FS:
        if "@0x" in stem:
            stem, marks = _MP_RANK.subn(r"\1@", stem)
        stem = stem.replace("-SEP-", "/")
    known = read_name(stem) if form in (_FS, LOCAL_DISK) and "/" not in file else None
    if known is None or (known.spelling == "lmcache-mp") != bool(marks):
        return file, "", None
    return stem, form, known


class DirectoryStore(Store):
    def __init__(self, path: str | os.PathLike[str], *, create: bool = False) -> None:
        self.url = os.fspath(path)
        self._root = os.path.join(os.path.abspath(path), "")
        self._own = Path(self._root, _OWN_FOLDER)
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
            for form in _forms(name):
                if os.access(self._root + file_name(name, form), os.F_OK):
                    return True
        return False

    def find(self, names: Sequence[str], forms: Sequence[str] | None = None) -> list[Entry | None]:
        choices = map(_forms, names) if forms is None else zip(forms)
        with self._failing("read"):
            return list(map(self._find, names, choices))

    def _find(self, name: str, forms: Iterable[str]) -> Entry | None:
        for form in forms:
            try:
                return _entry(name, form, os.stat(self._root + file_name(name, form)))
            except OSError as error:
                if error.errno not in _ABSENT:
                    raise
        return None

    def read(self, entry: Entry) -> bytes | None:
        with self._failing("read"), suppress(FileNotFoundError):
            return Path(self._path(entry)).read_bytes()
        return None

    def put(self, name: str, payload: bytes) -> None:
        check_name(name)
        self._write_atomically(self._root + file_name(name, _forms(name)[0]), payload)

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
        with self._failing("list"), os.scandir(self._root) as listing:
            for item in listing:
                try:
                    info = item.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                if stat.S_ISREG(info.st_mode):
                    name, form, known = recognise_file(item.name)
                    yield _entry(name, form, info), known
                elif item.name != _OWN_FOLDER:
                    yield Entry(item.name, "", 0), None

    def delete(self, entries: Iterable[Entry]) -> None:
        with self._failing("delete from"):
            for entry in entries:
                with suppress(FileNotFoundError):
                    os.unlink(self._path(entry))

    def copy_form(self, source: Entry, name: str) -> str:
        return (source.form or _FS) if "@" in name else ""

    def copy(self, moves: Sequence[tuple[Entry, str]]) -> list[CopyOutcome]:
        with self._failing("write to"):
            folder = os.open(self._root, os.O_RDONLY)
            try:
                return [
                    duplicate(
                        folder,
                        file_name(source.name, source.form),
                        file_name(name, self.copy_form(source, name)),
                        version=source.version,
                        staging=_STAGING,
                        # The fs backends rename a new file over the old, which leaves a link as it
                        # was. Local disk writes into the old file.
                        may_link=source.form != LOCAL_DISK,
                    )
                    for source, name in moves
                ]
            finally:
                os.close(folder)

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
                Path(self._root, _STAGING).unlink(missing_ok=True)  # a killed runner's
            yield lambda: None
        finally:
            os.close(descriptor)
