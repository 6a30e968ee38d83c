"""Which weights a vLLM adapter slot holds. vLLM does not say, so the files are watched."""

import os
import time
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from keyengine.content import adapter_digest, adapter_files
from keyengine.errors import IdentityError, RequestError, quote
from keyengine.identity import LoRA


class _Files(NamedTuple):
    """An adapter's files at one moment. Any write gives another value."""

    folder: Path
    stamps: tuple[tuple[str, int, int, int, int], ...]


def current_lora(lora_request: Any) -> LoRA:
    folder = _find_folder(lora_request)
    digest = None if folder is None else _digest(_stamp(folder))
    return LoRA(lora_request.lora_name, digest)


class AdapterWatch:
    """Names a slot's weights only while its files are certain to be the ones that were loaded.

    Make it before the engine can load an adapter. A worker reads a slot's files at a time of its
    own choosing, and again after an eviction, so one change leaves the slot unsure for good.
    """

    def __init__(self, *, trust_new: bool) -> None:
        self._started = time.time_ns()
        self._trust_new = trust_new
        self._digests: dict[int, str] = {}
        self._files: dict[tuple[int, str], _Files] = {}
        self._unsure: set[int] = set()

    def identify(self, lora_request: Any) -> LoRA:
        slot, name = lora_request.lora_int_id, lora_request.lora_name
        if slot not in self._unsure:
            folder = _find_folder(lora_request)
            if folder is None:
                raise RequestError(
                    f"adapter {quote(name)} has no folder on the scheduler's host; mount it there "
                    "at the path that the workers use",
                    reason="adapter_unreadable",
                )
            if self._is_unchanged(slot, lora_request.lora_path, _stamp(folder)):
                return LoRA(name, self._digests[slot])
            self._unsure.add(slot)
        raise IdentityError(
            f"adapter {quote(name)} changed while in use, so its slot may hold the old weights or "
            "the new; load it under a new name, or restart",
            reason="adapter_changed",
        )

    def _is_unchanged(self, slot: int, path: str, files: _Files) -> bool:
        if (slot, path) in self._files:
            return self._files[slot, path] == files
        if not self._trust_new and _last_change(files) > self._started:
            if slot in self._digests:
                return False
            raise IdentityError(
                f"the adapter at {path!r} was written after the engine started, so vLLM may have "
                "loaded an earlier version; restart, or set keyengine.trust_new_adapters if "
                "adapters never change once loaded",
                reason="adapter_new",
            )
        digest = _digest(files)
        self._files[slot, path] = files
        return self._digests.setdefault(slot, digest) == digest


def _find_folder(lora_request: Any) -> Path | None:
    for field in ("_lora_tensors", "tensorizer_config_dict"):
        if getattr(lora_request, field, None):
            raise IdentityError(
                f"adapter {quote(lora_request.lora_name)} is not loaded from its folder, so its "
                "weights cannot be digested; load it from a PEFT folder",
                reason="adapter_not_in_files",
            )
    path = os.path.expanduser(lora_request.lora_path)
    if os.path.isdir(path):
        return Path(path).absolute()
    if os.path.isabs(path):
        return None
    # vLLM takes any other path for a repository's name, and downloads it to this cache.
    from huggingface_hub import try_to_load_from_cache  # type: ignore[import-not-found,unused-ignore]

    try:
        cached = try_to_load_from_cache(path, "adapter_config.json")
    except (OSError, ValueError):
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def _stamp(folder: Path) -> _Files:
    try:
        found = [(path.name, path.stat()) for path in adapter_files(folder)]
    except OSError as error:
        raise _unreadable(folder, error) from None
    stamps = [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in found]
    return _Files(folder, tuple(stamps))


def _last_change(files: _Files) -> int:
    """Unlike mtime, ctime cannot be set back. A swapped folder or link counts as a change."""
    folder = files.folder
    links = [*(folder / name for name, *_ in files.stamps), folder, *folder.parents]
    try:
        times = [folder.stat().st_ctime_ns]
        times += [path.lstat().st_ctime_ns for path in links if path.is_symlink()]
    except OSError as error:
        raise _unreadable(folder, error) from None
    return max(*times, *(changed for *_, changed in files.stamps))


@lru_cache(maxsize=1024)
def _digest(files: _Files) -> str:
    digest = adapter_digest(files.folder)
    if _stamp(files.folder) != files:
        raise IdentityError(
            f"the adapter at {str(files.folder)!r} is being written; wait until it is whole",
            reason="adapter_changed",
        )
    return digest


def _unreadable(folder: Path, error: OSError) -> RequestError:
    return RequestError(
        f"cannot read the adapter at {str(folder)!r}: {error}", reason="adapter_unreadable"
    )
