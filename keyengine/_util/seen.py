"""A simulated, unbounded cache whose memory is bounded: it spills to a temporary database."""

import sqlite3
from collections.abc import Mapping, Sequence
from typing import Self

from keyengine._util.scratch import scratch_database, scratch_errors, select_in


class SeenKeys:
    """Maps keys to small values. A key is put once."""

    def __init__(self, most_in_memory: int = 500_000) -> None:
        self._most_in_memory = most_in_memory
        self._recent: dict[bytes, bytes] = {}
        self._spilled: sqlite3.Connection | None = None

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """The values of those of `keys` that are present."""
        recent = self._recent
        found = {key: recent[key] for key in keys if key in recent}
        if self._spilled is not None and len(found) < len(keys):
            others = [key for key in keys if key not in found]
            found.update(select_in(self._spilled, "SELECT * FROM seen WHERE key", others))
        return found

    def put(self, items: Mapping[bytes, bytes]) -> None:
        self._recent.update(items)
        if len(self._recent) < self._most_in_memory:
            return
        with scratch_errors():
            if self._spilled is None:
                self._spilled = scratch_database(cache_megabytes=96)
                self._spilled.execute("CREATE TABLE seen (key PRIMARY KEY, value) WITHOUT ROWID")
            rows = ((key, self._recent[key]) for key in sorted(self._recent))
            self._spilled.executemany("INSERT OR IGNORE INTO seen VALUES (?, ?)", rows)
        self._recent = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._spilled is not None:
            self._spilled.close()
