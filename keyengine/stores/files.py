"""Gives a file's bytes a second name, cheaply, while other processes replace and delete files."""

import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import TypeAlias

from msgspec import Struct

from keyengine._util.batches import batched
from keyengine.kernel import PACKS_IN_C, native
from keyengine.stores.base import CopyOutcome

_CANNOT_LINK = (errno.EPERM, errno.EXDEV, errno.EMLINK, errno.ENOTSUP, errno.ENOSYS)
_FICLONE = 0x40049409
_OPEN_AT_ONCE = 128  # half of the least limit on open files that a system has by default
_NOT_OPEN = -1  # in place of a descriptor

FileFacts: TypeAlias = tuple[int, float, str, int]  # the last four fields of an `Entry`
DuplicateFields: TypeAlias = tuple[str, str, str | None, bool]


def version_of(info: os.stat_result) -> str:
    return f"{info.st_size}:{info.st_mtime_ns}"


def facts_of(info: os.stat_result) -> FileFacts:
    return info.st_size, info.st_mtime, version_of(info), info.st_ino


def usual_facts(folder: int, files: list[str]) -> list[FileFacts | None]:
    """Those of regular files. None says nothing of a file."""
    return native.file_facts(folder, tuple(files)) if PACKS_IN_C else [None] * len(files)


def _try_to_open(path: str, folder: int) -> int:
    try:
        return os.open(path, os.O_RDONLY, dir_fd=folder)
    except OSError:
        return _NOT_OPEN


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
        self._descriptors = _try_to_open("/proc/self/fd", folder)  # a system without it copies
        self._turn = _try_to_open(os.path.dirname(staging), folder)

    def duplicate(self, wanted: Iterable[DuplicateFields]) -> list[CopyOutcome]:
        return list(chain.from_iterable(map(self._duplicate_few, batched(wanted, _OPEN_AT_ONCE))))

    def _duplicate_few(self, wanted: list[DuplicateFields]) -> list[CopyOutcome]:
        linked = [False] * len(wanted)
        if PACKS_IN_C and self._descriptors != _NOT_OPEN:
            linked = native.link_versions(self._folder, self._descriptors, self._turn, (*wanted,))
        return [
            "copied" if is_linked else self._duplicate_one(Duplicate(*fields))
            for fields, is_linked in zip(wanted, linked, strict=True)
        ]

    def _duplicate_one(self, wanted: Duplicate) -> CopyOutcome:
        try:
            original = os.open(wanted.source, os.O_RDONLY, dir_fd=self._folder)
        except FileNotFoundError:
            return "gone"
        try:
            info = os.fstat(original)
            if not info.st_size or version_of(info) != wanted.version:
                return "gone"
            return self._link(wanted, original) or self._copy(wanted, original)
        finally:
            os.close(original)

    def _link(self, wanted: Duplicate, original: int) -> CopyOutcome | None:
        """None if the bytes must be copied."""
        if not wanted.may_link or self._descriptors == _NOT_OPEN:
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
        for descriptor in (self._descriptors, self._turn):
            if descriptor != _NOT_OPEN:
                os.close(descriptor)
