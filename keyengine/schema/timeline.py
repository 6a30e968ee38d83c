"""The extra keys of a request that changes, kept so that those of a span are quick to find."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import zip_longest
from operator import attrgetter

from keyengine._util.ordered import insert_all
from keyengine.request.extra_key import EncodedKey

start_of = attrgetter("start")


class Timeline:
    __slots__ = ("_first", "_sorted")

    def __init__(self, extras: Sequence[EncodedKey]) -> None:
        self._first = extras
        self._sorted: dict[str, list[EncodedKey]] | None = None

    @property
    def _by_producer(self) -> dict[str, list[EncodedKey]]:
        if self._sorted is None:  # many requests are hashed once, and need no order
            self._sorted = {}
            for extra in sorted(self._first, key=start_of):
                self._sorted.setdefault(extra.producer, []).append(extra)
        return self._sorted

    def up_to(self, end: int) -> Sequence[EncodedKey]:
        """Those that start before `end`, and maybe others."""
        return self._first if self._sorted is None else self.between(0, end)

    def between(self, start: int, end: int) -> list[EncodedKey]:
        """Those that start in [start, end), in no order."""
        found = []
        for extras in self._by_producer.values():
            first = bisect_left(extras, start, key=start_of)
            found += extras[first : bisect_left(extras, end, first, key=start_of)]
        return found

    def add(self, extras: Sequence[EncodedKey]) -> None:
        """More keys, all of one producer."""
        if extras:
            insert_all(self._by_producer.setdefault(extras[0].producer, []), extras, start_of)

    def cut(self, producer: str, position: int) -> None:
        """Forget the producer's keys that start at `position` or later."""
        if extras := self._by_producer.get(producer):
            del extras[bisect_left(extras, position, key=start_of) :]

    def replace(self, producer: str, extras: Sequence[EncodedKey]) -> int | None:
        """Give a producer other keys. Returns the first position at which they differ."""
        old = self._by_producer.get(producer, ())
        new = self._by_producer[producer] = sorted(extras, key=start_of)
        for before, after in zip_longest(old, new):
            if before != after:
                return min(extra.start for extra in (before, after) if extra is not None)
        return None
