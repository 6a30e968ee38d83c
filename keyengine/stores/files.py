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


def duplicate(
    folder: int, source: str, target: str, *, version: str | None, staging: str, may_link: bool
) -> CopyOutcome:
    """Make `target` hold `version` of `source`, or nothing. Names are relative to `folder`."""
    try:
        original = os.open(source, os.O_RDONLY, dir_fd=folder)
    except FileNotFoundError:
        return "gone"
    try:
        info = os.fstat(original)
        if version_of(info) != version:
            return "gone"
        if may_link:
            try:
                # The open file is linked, not its name, which a writer may be replacing just now.
                os.link(f"/proc/self/fd/{original}", target, dst_dir_fd=folder)
                return "copied"
            except OSError as error:
                # ENOENT is a system without /proc, or a file that has just lost its last name.
                if error.errno not in (*_CANNOT_LINK, errno.ENOENT):
                    raise
        return _copy(folder, original, info, staging, target)
    except FileExistsError:
        return "exists"
    finally:
        os.close(original)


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
