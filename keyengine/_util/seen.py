"""A simulated, unbounded cache whose memory is bounded: it spills to a temporary database."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Self

import msgspec

from keyengine._util.scratch import scratch_database, scratch_errors

_MOST_VALUE_BYTES = 96 << 20
_FILTER_BYTES = 32 << 20
_BLOCK_ITEMS = 16
_LATEST_BLOCKS = (
    "SELECT items FROM places JOIN blocks USING (number) WHERE code = ? ORDER BY places.number DESC"
)
_decode_block = msgspec.msgpack.Decoder(dict[bytes, bytes]).decode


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

    def find_each(self, keys: Iterable[bytes]) -> list[bytes | None]:
        find = self._recent.get if self._spilled is None else self.find
        return list(map(find, keys))

    def add_new(self, keys: Sequence[bytes], values: Sequence[bytes]) -> list[bytes]:
        """Add the keys that are absent, with values of one length. Gives what each key has now."""
        if self._spilled is not None:
            return list(map(self._add_if_new, keys, values))
        recent = self._recent
        before = len(recent)
        held = list(map(recent.setdefault, keys, values))
        if added := len(recent) - before:
            self._count(added * len(values[0]))
        return held

    def _add_if_new(self, key: bytes, value: bytes) -> bytes:
        held = self.find(key)
        if held is None:
            self.add(key, value)
        return value if held is None else held

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """The values of those of `keys` that are present."""
        return {key: value for key in keys if (value := self.find(key)) is not None}

    def put(self, items: Mapping[bytes, bytes]) -> None:
        for key, value in items.items():
            self._hold(self._recent, key, value)

    def _hold(self, table: dict[bytes, bytes], key: bytes, value: bytes) -> None:
        table[key] = value
        self._count(len(value))

    def _count(self, value_bytes: int) -> None:
        self._value_bytes += value_bytes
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
    """Blocks of items, which are only appended, and an index from a key's hash to its blocks.

    Most keys that are asked for are new, so a bit for each hash saves most queries.
    """

    def __init__(self) -> None:
        self._filter = bytearray(_FILTER_BYTES)
        self._blocks = 0
        self._database = scratch_database(cache_megabytes=96)
        self._database.executescript(
            "CREATE TABLE blocks (number INTEGER PRIMARY KEY, items);"
            "CREATE TABLE places (code, number, PRIMARY KEY (code, number)) WITHOUT ROWID"
        )

    def find(self, key: bytes) -> bytes | None:
        code = hash(key)
        if not self._filter[(code >> 3) % _FILTER_BYTES] & 1 << (code & 7):
            return None
        with scratch_errors():
            for (block,) in self._database.execute(_LATEST_BLOCKS, (code,)):
                if (value := _decode_block(block).get(key)) is not None:
                    return value
        return None

    def add(self, items: dict[bytes, bytes]) -> None:
        bits = self._filter
        codes = list(map(hash, items))
        for code in codes:
            bits[(code >> 3) % _FILTER_BYTES] |= 1 << (code & 7)
        first = self._blocks
        pairs = iter(items.items())
        self._blocks += -(-len(items) // _BLOCK_ITEMS)
        blocks = (
            (number, msgspec.msgpack.encode(dict(islice(pairs, _BLOCK_ITEMS))))
            for number in range(first, self._blocks)
        )
        self._database.executemany("INSERT INTO blocks VALUES (?, ?)", blocks)
        in_order = sorted(range(len(codes)), key=codes.__getitem__)
        places = ((codes[at], first + at // _BLOCK_ITEMS) for at in in_order)
        self._database.executemany("INSERT OR IGNORE INTO places VALUES (?, ?)", places)

    def close(self) -> None:
        self._database.close()
