"""Knows a compressed file by its first four bytes."""

import io
import sys
from typing import Any

_GZIP = b"\x1f\x8b"
_XZ = b"\xfd7zX"
_BZIP2 = tuple(b"BZh%d" % level for level in range(1, 10))
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd starts with a frame to skip
_NOT_READ = {
    b"PK\x03\x04": "a zip archive; unpack it",
    b"7z\xbc\xaf": "a 7z archive; unpack it",
    b"\x04\x22\x4d\x18": "compressed with lz4; unpack it, as with lz4cat",
    b"PAR1": "a Parquet table; export its rows as JSON Lines",
}


class UnreadFormatError(OSError):
    """The file is sound, but of a kind that is not opened here."""


def decompressed(head: bytes, raw: io.RawIOBase) -> Any:
    """The content of `raw`, which starts with `head`; None if it is not compressed."""
    # Each is imported late, since a Python may be built without it.
    if head.startswith(_GZIP):
        import gzip
        import zlib

        return _Unpacked(gzip.GzipFile(fileobj=io.BufferedReader(raw)), zlib.error)
    if head == _XZ:
        import lzma

        return _Unpacked(lzma.LZMAFile(io.BufferedReader(raw)), lzma.LZMAError)
    if head in _BZIP2:
        import bz2

        return bz2.BZ2File(io.BufferedReader(raw))
    if head in _ZSTD:
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        return _Unpacked(zstd.ZstdFile(io.BufferedReader(raw)), zstd.ZstdError)
    if head in _NOT_READ:
        raise UnreadFormatError(f"the file is {_NOT_READ[head]}")
    return None


class _Unpacked:
    """Reports damage as an `OSError`, as bzip2 does by itself."""

    def __init__(self, file: io.BufferedIOBase, damage: type[Exception]) -> None:
        self._file = file
        self._damage = damage

    def read(self, size: int) -> bytes:
        try:
            return self._file.read1(size)
        except self._damage as error:
            raise OSError(str(error)) from None
