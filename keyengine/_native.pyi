from collections.abc import Sequence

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

def tuple_step(parent: int, packed: bytes, /) -> int:
    """64-bit CPython's `hash((parent, tokens, ()))`, for a signed 64-bit `parent`."""
