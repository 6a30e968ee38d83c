"""A store in one flat directory, laid out as LMCache's fs, MP fs and local disk backends do."""

import errno
import fcntl
import os
import re
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from keyengine.errors import StoreError
from keyengine.schema.lmcache_names import is_mp_name
from keyengine.schema.targets import StoredName, read_name
from keyengine.stores.base import CopyOutcome, Entry, Store, check_name

_OWN_FOLDER = ".keyengine"
_FS, LOCAL_DISK = ".data", ".pt"
_MP_RANK = re.compile(r"\A([^@]+)@0x(?=[0-9a-f]{8}@)")
_ABSENT = (errno.ENOENT, errno.ENAMETOOLONG)
_CANNOT_LINK = (errno.EPERM, errno.EXDEV, errno.EMLINK, errno.ENOTSUP, errno.ENOSYS)
_FICLONE = 0x40049409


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
    # Local disk would spell a tag "a/b" as it does "a-b".
    return (_FS,) if "/" in name.partition("@")[2] else (_FS, LOCAL_DISK)


def _entry(name: str, form: str, info: os.stat_result) -> Entry:
    version = f"{info.st_size}:{info.st_mtime_ns}"
    return Entry(name, form, info.st_size, info.st_mtime, version, info.st_ino)


def _recognise(file: str) -> tuple[str, str, StoredName | None]:
    name, form = file, ""
    if "@" in file:
        name, form = os.path.splitext(file)
        if form == _FS:
            name = _MP_RANK.sub(r"\1@", name).replace("-SEP-", "/")
        if form not in (_FS, LOCAL_DISK) or file_name(name, form) != file:
            return file, "", None
    known = read_name(name)
    return (file, "", None) if known is None else (name, form, known)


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
                    name, form, known = _recognise(item.name)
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
        staging = str(self._own / "staging")
        with self._failing("write to"):
            return [self._copy(source, name, staging) for source, name in moves]

    def _copy(self, source: Entry, name: str, staging: str) -> CopyOutcome:
        target = self._root + file_name(name, self.copy_form(source, name))
        try:
            # The bytes are held under a private name first, so that a writer who replaces the
            # source at the last moment is noticed before anything is served.
            try:
                held = _hold(self._path(source), staging, source.form)
            except FileNotFoundError:
                os.stat(self._own)
                return "gone"
            if _entry(name, "", held).version != source.version:
                return "gone"
            return "copied" if _publish(staging, target) else "exists"
        finally:
            with suppress(FileNotFoundError):
                os.unlink(staging)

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
                (self._own / "staging").unlink(missing_ok=True)  # a killed runner's
            yield lambda: None
        finally:
            os.close(descriptor)


def _hold(source: str, staging: str, form: str) -> os.stat_result:
    """Put the source's bytes at `staging`, and return the source's state once they are there."""
    # The fs backends write a new file and rename it over the old, which leaves a link as it was.
    # Local disk writes into the old file, so it gets a copy.
    if form != LOCAL_DISK:
        try:
            os.link(source, staging)
            return os.stat(staging)
        except OSError as error:
            if error.errno not in _CANNOT_LINK:
                raise
    with open(source, "rb") as original, open(staging, "xb") as duplicate:
        try:
            fcntl.ioctl(duplicate, _FICLONE, original.fileno())
        except OSError:
            shutil.copyfileobj(original, duplicate)
        duplicate.flush()
        os.fsync(duplicate.fileno())
        info = os.fstat(original.fileno())
    os.chmod(staging, stat.S_IMODE(info.st_mode))
    os.utime(staging, ns=(info.st_atime_ns, info.st_mtime_ns))
    return info


def _publish(staging: str, target: str) -> bool:
    try:
        os.link(staging, target)  # unlike a rename, it never replaces what a live node wrote
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in _CANNOT_LINK:
            raise
        if os.path.exists(target):
            return False
        os.rename(staging, target)
    return True
