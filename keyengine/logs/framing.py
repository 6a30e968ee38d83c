"""Cuts a log's text into records, holding one at a time: lines, or the items of a JSON array."""

import re
from collections.abc import Iterator
from typing import IO, NamedTuple

# Room for the most tokens that a request may have, at six digits each.
MAX_RECORD_CHARACTERS = 128 << 20
_BLOCK = 1 << 20
_TOO_LONG = f"the record is past the limit of {MAX_RECORD_CHARACTERS >> 20} MiB"
# A mark can stand mid-file where two files were joined.
_BLANK = " \t\r\n\ufeff"
_ARRAY_START = re.compile(r"\[\s*(?:[{\]]|\Z)")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
# A whole string, a string that the buffer cuts off, or a brace.
_MARK = re.compile(r'"(?:[^"\\]++|\\.)*+"|["{}]', re.DOTALL)


class Frame(NamedTuple):
    line: int
    text: str
    problem: str | None = None


def frames(stream: IO[str]) -> Iterator[Frame]:
    number = 0
    is_first = True
    ahead = ""
    while piece := ahead or stream.readline(_BLOCK):
        number = number + 1
        ahead = ""
        start = piece.lstrip(_BLANK)
        if not start and piece.endswith("\n"):
            continue
        if is_first and start.rstrip() == "{":
            ahead = stream.readline(_BLOCK)  # a field if this is pretty-printed, or else a record
        if is_first and (_ARRAY_START.match(start) or (ahead and not ahead.startswith("{"))):
            yield from _Objects(stream, start + ahead, number).frames()
            return
        is_first = False
        frame = _finish_line(stream, piece, number)
        if frame.text or frame.problem:
            yield frame


def _finish_line(stream: IO[str], piece: str, number: int) -> Frame:
    pieces = [piece]
    size = len(piece)
    while not piece.endswith("\n") and (piece := stream.readline(_BLOCK)):
        size += len(piece)
        if size <= MAX_RECORD_CHARACTERS:
            pieces.append(piece)
    if size > MAX_RECORD_CHARACTERS:
        return Frame(number, "", _TOO_LONG)
    return Frame(number, "".join(pieces).strip(_BLANK))


class _Objects:
    """JSON objects over many lines: in one array, or pretty-printed one after another."""

    def __init__(self, stream: IO[str], start: str, line: int) -> None:
        self._stream = stream
        self._text = start
        self._line = line
        self._in_array = start.startswith("[")
        self._at = int(self._in_array)

    def frames(self) -> Iterator[Frame]:
        while character := self._next_character():
            if character == "]" and self._in_array:
                self._in_array = False
                self._at = self._at + 1
                continue
            length = self._object_length() if character == "{" else None
            if length is None:
                # Without line ends to go by, nothing after this point can be trusted.
                problem = "expected a complete JSON object"
                if len(self._text) - self._at > MAX_RECORD_CHARACTERS:
                    problem = _TOO_LONG
                yield Frame(self._line, "", f"{problem}; the rest of the file is unread")
                return
            yield Frame(self._line, self._text[self._at : self._at + length])
            self._skip_to(self._at + length)
        if self._in_array:
            yield Frame(self._line, "", "the JSON array never closes; the file is truncated")

    def _skip_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        # Doubling keeps a long record linear in time.
        more = self._stream.read(max(_BLOCK, held)) if held <= MAX_RECORD_CHARACTERS else ""
        self._text = self._text[self._at :] + more
        self._at = 0
        return bool(more)

    def _next_character(self) -> str:
        while True:
            gap = _BETWEEN_ITEMS.match(self._text, self._at)
            self._skip_to(gap.end() if gap else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _object_length(self) -> int | None:
        depth = scanned = 0
        while True:
            mark = _MARK.search(self._text, self._at + scanned)
            if mark is None or mark[0] == '"':
                scanned = (mark.start() if mark else len(self._text)) - self._at
                if not self._read_more():
                    return None
                continue
            scanned = mark.end() - self._at
            depth += (mark[0] == "{") - (mark[0] == "}")
            if not depth:
                return scanned
