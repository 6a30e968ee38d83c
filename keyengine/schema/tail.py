"""The last chunk or segment of a growing request, whose digest changes with every token."""

import hashlib
from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import xxhash

from keyengine._util.ordered import insert_all
from keyengine.config import Config
from keyengine.request.tokens import TOKEN_BYTES, Packed
from keyengine.schema.timeline import Timeline, start_of
from keyengine.schema.v2 import record

CHECKPOINT_TOKENS = 1024


class _Checkpoint(NamedTuple):
    position: int
    start: int  # of the window


class _Taken(NamedTuple):
    start: int
    record: bytes


class Resumable:
    """Hashes windows that grow and shrink at their end, from the nearest saved state."""

    def __init__(self, config: Config) -> None:
        self._new: Callable[..., Any] = (
            hashlib.sha256 if config.hash == "sha256" else xxhash.xxh3_128
        )
        self._states: dict[int, list[Any]] = {}  # by the window's start
        self._checkpoints: list[_Checkpoint] = []

    def rewind(self, position: int) -> None:
        while self._checkpoints and self._checkpoints[-1].position > position:
            self._states[self._checkpoints.pop().start].pop()

    def digest(self, parent: bytes, packed: Packed, start: int, end: int, records: bytes) -> bytes:
        steps = (end - start) // CHECKPOINT_TOKENS
        leaf = self._state_after(steps, packed, start).copy() if steps else self._new()
        leaf.update(packed[(start + steps * CHECKPOINT_TOKENS) * TOKEN_BYTES : end * TOKEN_BYTES])
        link = self._new(parent + leaf.digest())
        link.update(records)
        return bytes(link.digest())

    def _state_after(self, steps: int, packed: Packed, start: int) -> Any:
        states = self._states.setdefault(start, [])
        while len(states) < steps:
            at = start + len(states) * CHECKPOINT_TOKENS
            state = states[-1].copy() if states else self._new()
            state.update(packed[at * TOKEN_BYTES : (at + CHECKPOINT_TOKENS) * TOKEN_BYTES])
            states.append(state)
            insort(self._checkpoints, _Checkpoint(at + CHECKPOINT_TOKENS, start))
        return states[steps - 1]


class TailRecords:
    """The records that bind at the tail that begins at token `start`.

    They are the `carried` ones, and those of the extra keys that start at `since` or later.
    """

    def __init__(self, start: int, since: int, carried: Sequence[bytes] = ()) -> None:
        self.start = start
        self.since = since
        self._reached = since
        self._taken: list[_Taken] = []
        self._sorted = sorted(carried)
        self._joined: bytes | None = None

    def rewind(self, position: int) -> None:
        """`position` is not before `since`."""
        self._reached = min(self._reached, position)
        while self._taken and self._taken[-1].start >= position:
            del self._sorted[bisect_left(self._sorted, self._taken.pop().record)]
            self._joined = None

    def up_to(self, end: int, timeline: Timeline) -> bytes:
        taken = [
            _Taken(extra.start, record(extra, self.start))
            for extra in sorted(timeline.between(self._reached, end), key=start_of)
            if extra.end is None or extra.end > self.start
        ]
        self._reached = end
        if taken or self._joined is None:
            self._taken += taken
            insert_all(self._sorted, [each.record for each in taken])
            self._joined = b"".join(self._sorted)
        return self._joined
