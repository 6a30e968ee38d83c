"""Sequences that would not fit in memory, and are read more than once."""

import os
import pickle
import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import repeat
from typing import Any, Generic, TypeAlias, TypeVar

from keyengine.errors import KeyEngineError

_Item = TypeVar("_Item")
_Record = TypeVar("_Record", bound=tuple[Any, ...])
Columns: TypeAlias = list[tuple[Any, ...]]
_LENGTH = struct.Struct("<Q")


def as_columns(records: Iterable[tuple[Any, ...]]) -> Columns:
    """A tuple for each field, which pickles many times as fast as named tuples do."""
    return list(zip(*records, strict=True))


def from_columns(kind: type[_Record], columns: Columns) -> list[_Record]:
    return from_rows(kind, zip(*columns, strict=True))


def from_rows(kind: type[_Record], rows: Iterable[tuple[Any, ...]]) -> list[_Record]:
    return list(map(tuple.__new__, repeat(kind), rows))


class Spool(Generic[_Item]):
    """Items in a file under TMPDIR that has no name there, so even kill -9 leaves nothing behind.

    A forked process may append, while no other process uses it.
    """

    def __init__(self) -> None:
        with _failing():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 (see close)

    def append(self, item: _Item) -> None:
        content = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        with _failing():
            self._file.write(_LENGTH.pack(len(content)) + content)
            self._file.flush()

    def __iter__(self) -> Iterator[_Item]:
        descriptor = self._file.fileno()
        at = 0
        while head := os.pread(descriptor, _LENGTH.size, at):
            [length] = _LENGTH.unpack(head)
            yield pickle.loads(os.pread(descriptor, length, at + _LENGTH.size))
            at += _LENGTH.size + length

    def close(self) -> None:
        with _failing():
            self._file.close()


@contextmanager
def _failing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KeyEngineError(
            f"cannot use a temporary file ({error.strerror}); point TMPDIR at a larger disk",
            reason="scratch",
        ) from error
