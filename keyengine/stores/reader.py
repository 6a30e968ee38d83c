"""What a lookup needs of a store.

An entry's name is what `KeyEngine.stored_names` gives. The store knows how LMCache lays such a name
out, and every method raises `StoreError` when the store fails.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self


class Entry(NamedTuple):
    """An entry as it was when found."""

    name: str
    form: str  # how the store lays it out: a file suffix, or "pair" for LMCache's two Redis values
    size: int
    modified: float | None = None  # Unix time, where the store knows it
    version: str | None = None  # changes when the entry is rewritten; a copy has its source's
    inode: int | None = None  # equal for two names of the same bytes


class StoreReader(ABC):
    """Safe to share between threads."""

    url: str  # without credentials
    first_batch: int = 32  # how many names `lookup` asks for before it knows that any is there

    @abstractmethod
    def contains(self, names: Sequence[str]) -> list[bool]:
        """Whether each name has a whole entry."""

    @abstractmethod
    def find(self, names: Sequence[str], forms: Sequence[str] | None = None) -> list[Entry | None]:
        """Each name's whole entry, with its `version`: in the given form, or else in any."""

    @abstractmethod
    def read(self, entry: Entry) -> bytes | None:
        """The payload, after LMCache's header if it has one. None if the entry is gone."""

    def get(self, name: str) -> bytes | None:
        [entry] = self.find([name])
        return None if entry is None else self.read(entry)

    def close(self) -> None:  # noqa: B027 (a directory holds nothing open)
        """Release connections."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
