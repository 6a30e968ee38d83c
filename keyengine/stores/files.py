"""Gives a file's bytes a second name, cheaply, while other processes replace and delete files."""

import errno
import fcntl
import os
import shutil
import stat
from contextlib import suppress
from functools import partial

from keyengine.stores.base import CopyOutcome

_CANNOT_LINK = (errno.EPERM, errno.EXDEV, errno.EMLINK, errno.ENOTSUP, errno.ENOSYS)
_FICLONE = 0x40049409


def version_of(info: os.stat_result) -> str:
    return f"{info.st_size}:{info.st_mtime_ns}"


class Duplicator:
    """Works in one open `folder`, to which all names are relative."""

    def __init__(self, folder: int, staging: str) -> None:
        self._folder = folder
        self._staging = staging
        self._descriptors: int | None = None
        with suppress(OSError):  # a system without /proc copies
            self._descriptors = os.open("/proc/self/fd", os.O_RDONLY)

    def duplicate(
        self, source: str, target: str, version: str | None, *, may_link: bool
    ) -> CopyOutcome:
        """Make `target` hold `version` of `source`, or nothing."""
        try:
            original = os.open(source, os.O_RDONLY, dir_fd=self._folder)
        except FileNotFoundError:
            return "gone"
        try:
            info = os.fstat(original)
            if version_of(info) != version or not info.st_size:
                return "gone"
            outcome = self._name_again(original, info, target, may_link)
            if outcome == "exists" and self._remove_if_empty(target):
                return self._name_again(original, info, target, may_link)
            return outcome
        finally:
            os.close(original)

    def _name_again(
        self, original: int, info: os.stat_result, target: str, may_link: bool
    ) -> CopyOutcome:
        try:
            if may_link and self._descriptors is not None:
                try:
                    # The open file is linked, not its name, which a writer may be replacing now.
                    os.link(
                        str(original), target, src_dir_fd=self._descriptors, dst_dir_fd=self._folder
                    )
                    return "copied"
                except OSError as error:
                    # ENOENT is a file that has just lost its last name.
                    if error.errno not in (*_CANNOT_LINK, errno.ENOENT):
                        raise
            return _copy(self._folder, original, info, self._staging, target)
        except FileExistsError:
            return "exists"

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


def _copy(
    folder: int, original: int, info: os.stat_result, staging: str, target: str
) -> CopyOutcome:
    in_folder = partial(os.open, mode=stat.S_IMODE(info.st_mode), dir_fd=folder)
    try:
        with open(staging, "wb", opener=in_folder) as copy:
            try:
                fcntl.ioctl(copy, _FICLONE, original)
            except OSError:
                with open(original, "rb", closefd=False) as reader:
                    shutil.copyfileobj(reader, copy)
            copy.flush()
            os.utime(copy.fileno(), ns=(info.st_atime_ns, info.st_mtime_ns))
            os.fsync(copy)
        if version_of(os.fstat(original)) != version_of(info):
            return "gone"
        try:
            # Unlike a rename, a link never replaces what a live node wrote.
            os.link(staging, target, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError as error:
            if error.errno not in _CANNOT_LINK:
                raise
            if os.access(target, os.F_OK, dir_fd=folder):
                return "exists"
            os.rename(staging, target, src_dir_fd=folder, dst_dir_fd=folder)
        return "copied"
    finally:
        with suppress(FileNotFoundError):
            os.unlink(staging, dir_fd=folder)
