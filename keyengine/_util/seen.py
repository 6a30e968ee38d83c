"""A simulated, unbounded cache whose memory is bounded: it spills to a temporary database."""

import sqlite3
from collections.abc import Mapping, Sequence
from typing import Self

from keyengine._util.scratch import scratch_database, scratch_errors

_MOST_VALUE_BYTES = 96 << 20
_FILTER_BYTES = 32 << 20


class SeenKeys:
    """Maps keys to small values. A key's last value holds."""

    def __init__(self, most_in_memory: int = 500_000) -> None:
        self._most_in_memory = most_in_memory
        self._recent: dict[bytes, bytes] = {}
        self._read_back: dict[bytes, bytes] = {}
        self._value_bytes = 0
        self._spilled: _Spilled | None = None

    def find(self, key: bytes) -> bytes | None:
        value = self._recent.get(key)
        if value is not None or self._spilled is None:
            return value
        value = self._read_back.get(key)
        if value is None and (value := self._spilled.find(key)) is not None:
            self._hold(self._read_back, key, value)
        return value

    def add(self, key: bytes, value: bytes) -> None:
        self._hold(self._recent, key, value)

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """The values of those of `keys` that are present."""
        return {key: value for key in keys if (value := self.find(key)) is not None}

    def put(self, items: Mapping[bytes, bytes]) -> None:
        for key, value in items.items():
            self._hold(self._recent, key, value)

    def _hold(self, table: dict[bytes, bytes], key: bytes, value: bytes) -> None:
        table[key] = value
        self._value_bytes += len(value)
        held = len(self._recent) + len(self._read_back)
        if held < self._most_in_memory and self._value_bytes < _MOST_VALUE_BYTES:
            return
        with scratch_errors():
            self._spilled = self._spilled or _Spilled()
            self._spilled.add(self._recent)
        self._recent = {}
        self._read_back = {}
        self._value_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._spilled is not None:
            self._spilled.close()


class _Spilled:
    """Most keys that are asked for are new, so a bit for each stored key saves most queries."""

    def __init__(self) -> None:
        self._filter = bytearray(_FILTER_BYTES)
        self._database: sqlite3.Connection = scratch_database(cache_megabytes=96)
        # Rows are only appended, and just the small index is kept in the keys' order.
        self._database.execute("CREATE TABLE seen (key UNIQUE, value)")

    def find(self, key: bytes) -> bytes | None:
        code = hash(key)
        if not self._filter[(code >> 3) % _FILTER_BYTES] & 1 << (code & 7):
            return None
        with scratch_errors():
            row = self._database.execute("SELECT value FROM seen WHERE key = ?", (key,)).fetchone()
        return None if row is None else bytes(row[0])

    def add(self, items: dict[bytes, bytes]) -> None:
        bits = self._filter
        for code in map(hash, items):
            bits[(code >> 3) % _FILTER_BYTES] |= 1 << (code & 7)
        keys = sorted(items)
        rows = zip(keys, map(items.__getitem__, keys), strict=True)
        self._database.executemany("INSERT OR REPLACE INTO seen VALUES (?, ?)", rows)

    def close(self) -> None:
        self._database.close()
