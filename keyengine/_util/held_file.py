"""A file that is replaced whole, and that shows other writers whether its own still lives."""

import fcntl
import os
import secrets
import time
import weakref
from collections.abc import Callable
from contextlib import suppress


class HeldFile:
    """It keeps what it last wrote open and locked, until `release` or the end of the process."""

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self._descriptor: int | None = None
        self._close: Callable[[], object] = lambda: None

    def replace(self, content: bytes) -> None:
        """A reader gets the old content or the new. Raises `OSError`, and then changes nothing."""
        draft = f"{self.path}.{secrets.token_hex(4)}.tmp"
        descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            # A network file system sends the content, and reports a failure, at a close.
            with open(os.dup(descriptor), "wb") as stream:
                stream.write(content)
            # Inodes are used again and the kernel's clock is coarse, so a reader that compares
            # those could take one version for another.
            with suppress(OSError):
                os.utime(descriptor, ns=(time.time_ns(),) * 2)
            with suppress(OSError):  # not every file system has locks
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            os.replace(draft, self.path)
        except BaseException:
            os.close(descriptor)
            with suppress(OSError):
                os.unlink(draft)
            raise
        self.release()
        self._descriptor = descriptor
        self._close = weakref.finalize(self, os.close, descriptor)

    def withdraw(self) -> None:
        """Remove what it wrote. In a folder that cannot be changed, empty it."""
        if self._descriptor is not None and self._is_own():
            try:
                os.unlink(self.path)
            except OSError:
                os.ftruncate(self._descriptor, 0)
        self.release()

    def is_held_by_another(self) -> bool:
        if self._is_own():
            return False
        try:
            with open(self.path, "rb+") as stream:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def release(self) -> None:
        self._close()
        self._descriptor = None

    def _is_own(self) -> bool:
        if self._descriptor is None:
            return False
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self.path))
        except OSError:
            return False
