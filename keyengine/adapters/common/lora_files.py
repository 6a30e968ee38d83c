"""A LoRA's files at one moment, and their digest."""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

from keyengine.errors import IdentityError, RequestError
from keyengine.request.content import adapter_digest, lora_files


class _FileState(NamedTuple):
    name: str
    inode: int
    size: int
    modified: int
    changed: int


class LoRAFiles(NamedTuple):
    """Any write gives another value."""

    folder: Path
    files: tuple[_FileState, ...]

    @classmethod
    def now(cls, folder: Path) -> Self:
        try:
            return cls(folder, tuple(map(_state_of, lora_files(folder))))
        except OSError as error:
            raise _unreadable(folder, error) from None

    def digest(self) -> str:
        return _digest(self)

    def last_change(self) -> int:
        """Unlike mtime, ctime cannot be set back. A swapped folder or link counts as a change."""
        folder = self.folder
        links = [*(folder / file.name for file in self.files), folder, *folder.parents]
        try:
            times = [folder.stat().st_ctime_ns]
            times += [path.lstat().st_ctime_ns for path in links if path.is_symlink()]
        except OSError as error:
            raise _unreadable(folder, error) from None
        return max(*times, *(file.changed for file in self.files))


def _state_of(path: Path) -> _FileState:
    status = path.stat()
    return _FileState(
        path.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    )


@lru_cache(maxsize=1024)
def _digest(files: LoRAFiles) -> str:
    digest = adapter_digest(files.folder)
    if LoRAFiles.now(files.folder) != files:
        raise IdentityError(
            f"the LoRA at {str(files.folder)!r} is being written; wait until it is whole",
            reason="adapter_changed",
        )
    return digest


def _unreadable(folder: Path, error: OSError) -> RequestError:
    return RequestError(
        f"cannot read the LoRA at {str(folder)!r}: {error}", reason="adapter_unreadable"
    )
