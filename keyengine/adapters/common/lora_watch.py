"""Which weights an engine's LoRA slot holds. No engine says, so their source is watched.

A slot is whatever an engine files a loaded LoRA under. It is named only while that is certain.
"""

import enum
import logging
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from keyengine.adapters.common.lora_files import LoRAFiles
from keyengine.errors import IdentityError, RequestError, quote
from keyengine.request.content import adapter_digest

_logger = logging.getLogger("keyengine")


class SlotState(enum.Enum):
    UNSEEN = enum.auto()
    KNOWN = enum.auto()
    # For good: the engine may hold either version, or KV of both, even once the files are back.
    UNSURE = enum.auto()


@dataclass
class _Slot:
    state: SlotState = SlotState.UNSEEN
    digest: str | None = None
    stamps: dict[str, object] = field(default_factory=dict)  # by source, as each was digested

    def learn(self, digest: str | None) -> None:
        if digest is not None and self.state is SlotState.UNSEEN:
            self.state = SlotState.KNOWN
            self.digest = digest
        elif digest is None or digest != self.digest:
            self.distrust()

    def distrust(self) -> None:
        self.state = SlotState.UNSURE
        self.digest = None


class LoRAWatch:
    """Make it before the engine can load a LoRA.

    Without `trust_new`, files that were written after that are refused: the engine may have read
    an earlier version of them.
    """

    def __init__(self, *, trust_new: bool = True) -> None:
        self._trusted_until = None if trust_new else time.time_ns()
        self._slots: dict[Hashable, _Slot] = {}

    def state(self, slot: Hashable) -> SlotState:
        return self._slots[slot].state if slot in self._slots else SlotState.UNSEEN

    def digest(self, slot: Hashable) -> str | None:
        """None unless the slot is known."""
        return self._slots[slot].digest if slot in self._slots else None

    def distrust(self, slot: Hashable) -> None:
        """The slot was filled from a source that cannot be digested."""
        self._slot(slot).distrust()

    def follow_files(
        self, slot: Hashable, path: str, find: Callable[[], str | Path], name: str
    ) -> str:
        """For an engine that reads `path` when it likes, and again after an eviction.

        Call it at each use. `find` gives the folder that `path` stands for.
        """
        watched = self._slot(slot)
        if watched.state is not SlotState.UNSURE:
            self._compare(watched, path, LoRAFiles.now(find()))
        if watched.digest is None:
            raise IdentityError(
                f"the LoRA {quote(name)} changed while in use, so its slot may hold the old "
                "weights or the new; load it under a new name and id, or restart",
                reason="adapter_changed",
            )
        return watched.digest

    @contextmanager
    def loading(
        self, slot: Hashable, folder: str, digest: Callable[[str], str] = adapter_digest
    ) -> Iterator[None]:
        """For an engine that reads `folder` once, inside this block."""
        before = _digest_if_readable(folder, digest)
        yield
        is_unchanged = before is not None and before == _digest_if_readable(folder, digest)
        self._slot(slot).learn(before if is_unchanged else None)

    def follow_memory(self, slot: Hashable, stamp: object, digest: Callable[[], str]) -> str:
        """For weights that can be read where they are used, so that a change leaves no doubt.

        `stamp` is a quick value that changes when they do.
        """
        watched = self._slot(slot)
        if watched.digest is not None and watched.stamps == {"memory": stamp}:
            return watched.digest
        current = digest()
        self._slots[slot] = _Slot(SlotState.KNOWN, current, {"memory": stamp})
        return current

    def _slot(self, slot: Hashable) -> _Slot:
        if slot not in self._slots:
            self._slots[slot] = _Slot()
        return self._slots[slot]

    def _compare(self, watched: _Slot, path: str, files: LoRAFiles) -> None:
        if path in watched.stamps:
            if watched.stamps[path] != files:
                watched.distrust()
        elif self._trusted_until is None or files.last_change() <= self._trusted_until:
            watched.learn(files.digest())
            watched.stamps[path] = files
        elif watched.state is SlotState.KNOWN:
            watched.distrust()
        else:
            raise IdentityError(
                f"the LoRA at {path!r} was written after the engine started, so the engine may "
                "have loaded an earlier version; restart, or set keyengine.trust_new_adapters if "
                "LoRAs never change once loaded",
                reason="adapter_new",
            )


def _digest_if_readable(folder: str, digest: Callable[[str], str]) -> str | None:
    try:
        return digest(folder)
    except RequestError as error:
        _logger.warning("requests for a LoRA will bypass the cache: %s", error)
        return None
