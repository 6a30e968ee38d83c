"""What a model and a prompt are, apart from any way of telling the library.

Two of these records are equal only if they mean the same. A token is a symbol, one byte, which a
round's palette turns into an id. A value is a place in `VALUES`, so that none is ever encoded.
"""

from typing import NamedTuple

# No two are the same, though Python, JSON or a careless encoding would take some for each other.
TAG_VALUES = [0, 1, -1, 256, 2**32, 2**63 - 1, 0.0, -0.0, 1.0, True, False, "", "1", "True", "a"]
VALUES = [
    *TAG_VALUES,
    *(None, b"", b"1", b"a", [], {}, [[]], [None], ["a", "b"], ["b", "a"], ["ab"], [["a"], "b"]),
    *({"a": "b"}, {"a": None}, {"a": 1, "b": 2}, {"a": 2, "b": 1}, {"a": {"b": 2}}, ["name", "a"]),
]
SEPARATORS = [b"\0", b"\0\0", b"\0\1", b"\0\1\0"]
TRIGGER = 2  # the symbol that the scanning plugin looks for

Table = frozenset[tuple[str, int]]  # names, each with its value


class Weights(NamedTuple):
    """All that parts the KV of equal prompts."""

    name: str
    revision: str | None
    dtype: str
    chunk_size: int
    separator: bytes | None
    lookahead: int
    hash: str
    table: Table


class Shard(NamedTuple):
    layout: Table = frozenset()
    world_size: int = 1
    rank: int = 0


class Model(NamedTuple):
    weights: Weights
    shard: Shard = Shard()
    keys_tail: bool = False
    media_engine: str | None = None  # whose media ids these are
    scans: bool = False  # whether a plugin steers all tokens from the first `TRIGGER` on


class Item(NamedTuple):
    label: str
    offset: int
    length: int


class LoRA(NamedTuple):
    label: str
    is_digest: bool
    start: int


class Mark(NamedTuple):
    """What a plugin says of some tokens."""

    plugin: str
    value: int
    start: int
    end: int | None


class Prompt(NamedTuple):
    tokens: bytes
    media: tuple[Item, ...] = ()
    lora: LoRA | None = None
    salt: str | None = None
    tags: Table = frozenset()
    rows: bytes = b""  # for each position, 0 or the number of an embedding row
    row_dtype: str = "float32"
    marks: tuple[Mark, ...] = ()

    def extended(self, tokens, media):
        return self._replace(tokens=self.tokens + tokens, media=self.media + media)

    def cut(self, count):
        media = tuple(item for item in self.media if item.offset < count)
        return self._replace(tokens=self.tokens[:count], media=media, rows=self.rows[:count])
