"""Opens text files as people have them: compressed, in UTF-8, -16 or -32, with any newline."""

import codecs
import io
from typing import IO, Any

from keyengine._util.compressed import decompressed

# What reading a damaged or truncated file can raise.
READ_ERRORS = (OSError, EOFError, UnicodeError)

_READ_BYTES = 1 << 16
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, stream: Any) -> None:
        self.head = b""
        while len(self.head) < 4 and (more := stream.read(4 - len(self.head))):
            self.head += more
        self._pending = self.head
        # read1 returns what has arrived, so a live log is answered line by line.
        self._read = getattr(stream, "read1", stream.read)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._pending or self._read(len(buffer))
        taken = data[: len(buffer)]
        self._pending = data[len(buffer) :]
        buffer[: len(taken)] = taken
        return len(taken)


def open_text(stream: IO[bytes]) -> IO[str]:
    """Decode `stream`, which stays open.

    Bytes that are not UTF-8 become lone surrogates, which spoil only their own line.
    """
    raw = _Rewound(stream)
    if (content := decompressed(raw.head, raw)) is not None:
        raw = _Rewound(content)
    encoding = _encoding(raw.head)
    errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
    text = io.TextIOWrapper(io.BufferedReader(raw, _READ_BYTES), encoding, errors)
    text._CHUNK_SIZE = _READ_BYTES  # type: ignore[attr-defined]  # or it reads 8 KiB at a time
    return text


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Our files start with ASCII, so the zero bytes give an unmarked wide encoding away.
    by_zeros = {"1010": "utf-16-le", "0101": "utf-16-be", "1000": "utf-32-le", "0001": "utf-32-be"}
    return by_zeros.get("".join("1" if byte else "0" for byte in head), "utf-8-sig")
