"""A simulated, unbounded cache whose memory is bounded: it spills to a temporary database."""

import sqlite3
from collections.abc import Mapping, Sequence
from typing import Self

from keyengine.batches import batched
from keyengine.errors import KeyEngineError

_MOST_IN_MEMORY = 500_000
_MOST_PARAMETERS = 900


def scratch_database(cache_megabytes: int) -> sqlite3.Connection:
    """A database under TMPDIR that has no name there, so even kill -9 leaves nothing behind."""
    database = sqlite3.connect("")
    database.executescript(
        f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA temp_store = FILE;"
        f"PRAGMA cache_size = -{cache_megabytes * 1024};"
    )
    return database


def scratch_failure(error: sqlite3.Error) -> KeyEngineError:
    return KeyEngineError(
        f"cannot use the temporary database ({error}); point TMPDIR at a disk with more room",
        reason="scratch",
    )


class SeenKeys:
    """Maps keys to small values. A key is put once."""

    def __init__(self, most_in_memory: int = _MOST_IN_MEMORY) -> None:
        self._most_in_memory = most_in_memory
        self._recent: dict[bytes, bytes] = {}
        self._spilled: sqlite3.Connection | None = None

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """The values of those of `keys` that are present."""
        recent = self._recent
        found = {key: recent[key] for key in keys if key in recent}
        if self._spilled is not None:
            for batch in batched([key for key in keys if key not in found], _MOST_PARAMETERS):
                query = f"SELECT key, value FROM seen WHERE key IN ({','.join('?' * len(batch))})"
                found.update(self._spilled.execute(query, batch))
        return found

    def put(self, items: Mapping[bytes, bytes]) -> None:
        self._recent.update(items)
        if len(self._recent) < self._most_in_memory:
            return
        try:
            if self._spilled is None:
                self._spilled = scratch_database(cache_megabytes=96)
                self._spilled.execute("CREATE TABLE seen (key PRIMARY KEY, value) WITHOUT ROWID")
            rows = ((key, self._recent[key]) for key in sorted(self._recent))
            self._spilled.executemany("INSERT OR IGNORE INTO seen VALUES (?, ?)", rows)
        except sqlite3.Error as error:
            raise scratch_failure(error) from error
        self._recent = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._spilled is not None:
            self._spilled.close()
