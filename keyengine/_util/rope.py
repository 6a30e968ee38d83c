"""A sequence that grows and is cut back, and whose earlier states stay readable without a copy."""

from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

_Item = TypeVar("_Item")
_LONG = 1 << 20  # bytes that are kept as they come, so that no later item moves them


class _Piece(NamedTuple):
    """Positions [start, end) of a rope are the first items of `buffer`."""

    buffer: Any
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


class Rope(Sequence[_Item]):
    """Never changes. A slice of it is a new `kind`, and it pickles as one."""

    __slots__ = ("_kind", "_length", "_pieces")

    def __init__(self, kind: type[Any], pieces: Sequence[_Piece]) -> None:
        self._kind = kind
        self._pieces = pieces
        self._length = pieces[-1].end

    def followed_by(self, items: Sequence[_Item]) -> "Rope[_Item]":
        last = _Piece(items, self._length, self._length + len(items))
        return Rope(self._kind, [*self._pieces, last])

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        wanted = range(self._length)[index]
        if isinstance(wanted, int):
            return self._between(wanted, wanted + 1)[0]
        if wanted.step != 1:
            return self._kind(self[position] for position in wanted)
        return self._between(wanted.start, wanted.stop)

    def __iter__(self) -> Iterator[_Item]:
        for piece in self._pieces:
            yield from piece.buffer[: piece.size]

    def __reduce__(self) -> tuple[Any, ...]:
        return self._kind, (self[:],)

    def _between(self, first: int, stop: int) -> Any:
        items = self._kind()
        for buffer, start, end in self._pieces:
            if start < stop and first < end:
                items += buffer[max(first - start, 0) : min(stop, end) - start]
        return items


class Tape(Generic[_Item]):
    """Makes ropes of `kind`, a list or a bytearray. It never overwrites what a rope can read."""

    __slots__ = ("_kept", "_kept_length", "_kind", "_open")

    def __init__(self, kind: type[Any]) -> None:
        self._kind = kind
        self._kept: Sequence[_Piece] = ()
        self._kept_length = 0
        self._open = kind()

    def __len__(self) -> int:
        return self._kept_length + len(self._open)

    def append(self, items: Sequence[_Item]) -> None:
        if len(items) >= _LONG and not self and type(items) is bytes:
            self._kept = [_Piece(items, 0, len(items))]
            self._kept_length = len(items)
        else:
            self._open += items

    def cut(self, length: int) -> None:
        """Keep at most `length` items."""
        if length >= len(self):
            return
        pieces = [piece for piece in self._pieces() if piece.start < length]
        if pieces:
            pieces[-1] = pieces[-1]._replace(end=length)
        # Each piece stays over twice the size of the next, so there are few, and copies are rare.
        while len(pieces) > 1 and pieces[-2].size <= 2 * pieces[-1].size:
            start = pieces[-2].start
            joined = Rope[_Item](self._kind, pieces[-2:])[start:]
            pieces[-2:] = [_Piece(joined, start, length)]
        self._kept = pieces
        self._kept_length = length
        self._open = self._kind()

    def rope(self) -> Rope[_Item]:
        return Rope(self._kind, self._pieces())

    def readable(self) -> Any:
        """A rope, or more cheaply a buffer that may grow, for a reader that notes its length."""
        return self.rope() if self._kept else self._open

    def _pieces(self) -> list[_Piece]:
        return [*self._kept, _Piece(self._open, self._kept_length, len(self))]
