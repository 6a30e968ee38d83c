"""A LoRA's files at one moment, and their digest."""

import os
from functools import lru_cache
from pathlib import Path
from typing import Self

from msgspec import Struct

from keyengine.errors import IdentityError, RequestError
from keyengine.request.content import adapter_digest, lora_file_names


class _FileState(Struct, frozen=True):
    name: str
    inode: int
    size: int
    modified: int
    changed: int


class LoRAFiles(Struct, frozen=True):
    """Any write gives another value. An engine takes one at each use, so paths stay text."""

    folder: str
    files: tuple[_FileState, ...]

    @classmethod
    def now(cls, folder: str | Path) -> Self:
        folder = os.fspath(folder)
        try:
            # The folder is listed each time: not every file system changes its time for a new file.
            return cls(folder, tuple([_state_of(folder, name) for name in lora_file_names(folder)]))
        except OSError as error:
            raise _unreadable(folder, error) from None

    def digest(self) -> str:
        return _digest(self)

    def last_change(self) -> int:
        """Unlike mtime, ctime cannot be set back. A swapped folder or link counts as a change."""
        folder = Path(self.folder)
        links = [*(folder / file.name for file in self.files), folder, *folder.parents]
        try:
            times = [folder.stat().st_ctime_ns]
            times += [path.lstat().st_ctime_ns for path in links if path.is_symlink()]
        except OSError as error:
            raise _unreadable(self.folder, error) from None
        return max(*times, *(file.changed for file in self.files))


def _state_of(folder: str, name: str) -> _FileState:
    status = os.stat(f"{folder}/{name}")
    return _FileState(name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=1024)
def _digest(files: LoRAFiles) -> str:
    digest = adapter_digest(files.folder)
    if LoRAFiles.now(files.folder) != files:
        raise IdentityError(
            f"the LoRA at {files.folder!r} is being written; wait until it is whole",
            reason="adapter_changed",
        )
    return digest


def _unreadable(folder: str, error: OSError) -> RequestError:
    return RequestError(f"cannot read the LoRA at {folder!r}: {error}", reason="adapter_unreadable")
