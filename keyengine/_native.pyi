from collections.abc import Sequence
from typing import TypeAlias, TypeVar

_Key = TypeVar("_Key", bound=tuple[str, bytes, int, int | None])
_Facts: TypeAlias = tuple[int, float, str, int]
_Duplicate: TypeAlias = tuple[str, str, str | None, bool]

def kernels() -> tuple[str, ...]:
    """The SHA-256 kernels that this CPU runs, fastest first."""

def pack_ints(sequence: Sequence[object], /) -> bytes | None:
    """A list or tuple as uint32 little-endian; None unless all are exact ints that fit."""

def pack_buffer(source: object, is_signed: bool, big_endian: bool, /) -> bytes | None:
    """A one-dimensional integer buffer as uint32 little-endian; None unless all fit."""

def pack_json(text: object, /) -> bytes | None:
    """The bytes of a JSON array as uint32 little-endian; None unless all are integers that fit."""

def chain(
    kernel: int,
    parent: bytes,
    data: bytes | bytearray,
    start: int,
    stride: int,
    size: int,
    count: int,
    extras: tuple[tuple[int, bytes], ...],
    /,
) -> bytes:
    """The chained digests of `count` windows of `size` bytes, `stride` bytes apart."""

def chunks(
    kernel: int,
    root: bytes,
    packed: bytes | bytearray,
    chunk_size: int,
    lookahead: int,
    extras: Sequence[tuple[str, bytes, int, int | None]],
    /,
) -> bytes:
    """The chained digests of all full chunks, under a list or a tuple of encoded extra keys."""

def digest_rows(
    kernel: int, head: bytes, data: memoryview, skipped: bytes, /
) -> tuple[bytes | None, ...]:
    """SHA-256(head + row), or None, for each byte of `skipped`. The head is under 64 bytes."""

def row_keys(kind: type[_Key], producer: str, rows: tuple[bytes | None, ...], /) -> list[_Key]:
    """An encoded extra key for each row that is a digest, at its position."""

def spell(digests: bytes, size: int, before: str, after: str, as_number: bool, /) -> list[str]:
    """Each digest in hex between two ASCII texts. A number has no leading zeros."""

def split(digests: bytes, size: int, /) -> list[bytes]:
    """Each digest by itself."""

def last_words(digests: bytes, size: int, /) -> list[int]:
    """The last 8 bytes of each digest, unsigned and big-endian."""

def repeat_each(digests: bytes, size: int, length: int, /) -> bytes:
    """Each digest repeated until it fills `length` bytes."""

def find_tokens(packed: bytes | bytearray, needle: bytes, start: int, end: int, /) -> int | None:
    """The first position in [start, end) at which the packed tokens `needle` stand whole."""

def tuple_step(parent: int, packed: bytes, /) -> int:
    """64-bit CPython's `hash((parent, tokens, ()))`, for a signed 64-bit `parent`."""

def tuple_chain(parent: int, packed: bytes, chunk_size: int, count: int, /) -> list[int]:
    """`tuple_step` from each of the first `count` chunks to the next. The last may be short."""

def file_facts(folder: int, names: tuple[str, ...], /) -> list[_Facts | None]:
    """The size, time, version and inode of each regular file. None leaves a name to Python."""

def link_versions(
    folder: int, descriptors: int, turn: int, wanted: tuple[_Duplicate, ...], /
) -> list[bool]:
    """Whether each of up to 128 was linked, with `turn` locked. False leaves one to Python."""
