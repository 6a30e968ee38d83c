"""Gives a file's bytes a second name, cheaply, while other processes replace and delete files."""

import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain

from msgspec import Struct

from keyengine._util.batches import batched
from keyengine.stores.base import CopyOutcome

_CANNOT_LINK = (errno.EPERM, errno.EXDEV, errno.EMLINK, errno.ENOTSUP, errno.ENOSYS)
_FICLONE = 0x40049409
_OPEN_AT_ONCE = 128  # half of the least limit on open files that a system has by default
_GONE = -1  # in place of a descriptor


def version_of(info: os.stat_result) -> str:
    return f"{info.st_size}:{info.st_mtime_ns}"


class Duplicate(Struct, gc=False):
    """`target` is to hold `version` of `source`, or nothing."""

    source: str
    target: str
    version: str | None
    may_link: bool


class Duplicator:
    """Works in one open `folder`, to which all names are relative."""

    def __init__(self, folder: int, staging: str) -> None:
        self._folder = folder
        self._staging = staging
        self._descriptors: int | None = None
        with suppress(OSError):  # a system without /proc copies
            self._descriptors = os.open("/proc/self/fd", os.O_RDONLY)

    def duplicate(self, wanted: Iterable[Duplicate]) -> list[CopyOutcome]:
        return list(chain.from_iterable(map(self._duplicate_few, batched(wanted, _OPEN_AT_ONCE))))

    def _duplicate_few(self, wanted: list[Duplicate]) -> list[CopyOutcome]:
        opened: list[int] = []
        try:
            originals = [self._open(each, opened) for each in wanted]
            with self._turn_to_link():
                linked = list(map(self._link, wanted, originals))
            return [
                outcome or self._copy(each, original)
                for outcome, each, original in zip(linked, wanted, originals, strict=True)
            ]
        finally:
            for descriptor in opened:
                os.close(descriptor)

    def _open(self, wanted: Duplicate, opened: list[int]) -> int:
        """The descriptor of the wanted version."""
        try:
            original = os.open(wanted.source, os.O_RDONLY, dir_fd=self._folder)
        except FileNotFoundError:
            return _GONE
        opened.append(original)
        info = os.fstat(original)
        return original if info.st_size and version_of(info) == wanted.version else _GONE

    @contextmanager
    def _turn_to_link(self) -> Iterator[None]:
        """The kernel makes one link at a time in a folder, and the processes that wait spin.

        Taking turns lets them sleep. It guards nothing, so it may fail.
        """
        with ExitStack() as held:
            with suppress(OSError):
                turn = os.open(os.path.dirname(self._staging), os.O_RDONLY, dir_fd=self._folder)
                held.callback(os.close, turn)
                fcntl.flock(turn, fcntl.LOCK_EX)
            yield

    def _link(self, wanted: Duplicate, original: int) -> CopyOutcome | None:
        """None if the bytes must be copied."""
        if original == _GONE:
            return "gone"
        if not wanted.may_link or self._descriptors is None:
            return None
        try:
            # The open file is linked, not its name, which a writer may be replacing now.
            os.link(
                str(original), wanted.target, src_dir_fd=self._descriptors, dst_dir_fd=self._folder
            )
        except FileExistsError:
            is_free = self._remove_if_empty(wanted.target)
            return self._link(wanted, original) if is_free else "exists"
        except OSError as error:
            # ENOENT is a file that has just lost its last name.
            if error.errno not in (*_CANNOT_LINK, errno.ENOENT):
                raise
            return None
        return "copied"

    def _copy(self, wanted: Duplicate, original: int) -> CopyOutcome:
        with self._staged(original):
            if version_of(os.fstat(original)) != wanted.version:
                return "gone"
            outcome = self._publish(wanted.target)
            if outcome == "exists" and self._remove_if_empty(wanted.target):
                return self._publish(wanted.target)
            return outcome

    @contextmanager
    def _staged(self, original: int) -> Iterator[None]:
        info = os.fstat(original)
        in_folder = partial(os.open, mode=stat.S_IMODE(info.st_mode), dir_fd=self._folder)
        try:
            with open(self._staging, "wb", opener=in_folder) as copy:
                try:
                    fcntl.ioctl(copy, _FICLONE, original)
                except OSError:
                    with open(original, "rb", closefd=False) as reader:
                        shutil.copyfileobj(reader, copy)
                copy.flush()
                os.utime(copy.fileno(), ns=(info.st_atime_ns, info.st_mtime_ns))
                os.fsync(copy)
            yield
        finally:
            with suppress(FileNotFoundError):
                os.unlink(self._staging, dir_fd=self._folder)

    def _publish(self, target: str) -> CopyOutcome:
        folder = self._folder
        try:
            # Unlike a rename, a link never replaces what a live node wrote.
            os.link(self._staging, target, src_dir_fd=folder, dst_dir_fd=folder)
        except FileExistsError:
            return "exists"
        except OSError as error:
            if error.errno not in _CANNOT_LINK:
                raise
            if os.access(target, os.F_OK, dir_fd=folder):
                return "exists"
            os.rename(self._staging, target, src_dir_fd=folder, dst_dir_fd=folder)
        return "copied"

    def _remove_if_empty(self, file: str) -> bool:
        """Whether the name is free now. An empty file is no entry, and must not block one."""
        with suppress(FileNotFoundError):
            info = os.lstat(file, dir_fd=self._folder)
            if info.st_size or not stat.S_ISREG(info.st_mode):
                return False
            os.unlink(file, dir_fd=self._folder)
        return True

    def close(self) -> None:
        if self._descriptors is not None:
            os.close(self._descriptors)
