"""An explanation, and how it is drawn."""

from typing import Literal

from msgspec import Struct

_STRIP_CELLS = 64


class Cause(Struct, frozen=True):
    """One reason why keys part. `field` is a request's field or a config's setting."""

    kind: Literal["namespace", "shard", "token", "producer", "length", "phase", "refused", "bypass"]
    field: str
    detail: str
    position: int | None = None
    producer: str | None = None

    def __str__(self) -> str:
        source = f"producer {self.producer}" if self.producer else self.kind
        return f"{source}, {self.field}: {self.detail}"


class Side(Struct, frozen=True):
    token_count: int
    spans: list[tuple[int, int]]
    is_shared: list[bool]  # for each span, whether the other side has its key
    media: list[tuple[int, int]]


class Explanation(Struct, frozen=True):
    """`str()` gives the verdict, a strip of each side's chunks, the causes and the notes."""

    shared_chunks: int
    first_differing_chunk: int | None  # None if there are no two keys that differ
    causes: list[Cause]
    a: Side
    b: Side
    notes: list[str] = []  # what a log's records say happened

    def __str__(self) -> str:
        lines = [self._verdict()]
        longest = max(self.a.token_count, self.b.token_count)
        if self.a.spans or self.b.spans:
            # A whole number of chunks to a cell, where the chunks are of one size.
            unit = min(end - start for side in (self.a, self.b) for start, end in side.spans[:1])
            cell = unit * -(-longest // (unit * _STRIP_CELLS))
            lines += ["", *_strip("A", self.a, cell), *_strip("B", self.b, cell), ""]
            lines.append(f"  = shared   x not shared   . no key   m media   ({cell} tokens a cell)")
        if self.causes:
            lines += ["", *(f"- {cause}" for cause in self.causes)]
        if self.notes:
            lines += ["", *self.notes]
        return "\n".join(lines)

    def _verdict(self) -> str:
        uncached = [
            cause.field
            for cause in self.causes
            if cause.kind in ("bypass", "phase") and cause.field.startswith("request ")
        ]
        if not uncached:
            return self._verdict_on_keys()
        who = " and ".join(dict.fromkeys(uncached))
        verdict = f"The cause is a bypass, of {who}."
        if self.first_differing_chunk is not None:
            return f"{verdict} {self._verdict_on_keys()}"
        if self.shared_chunks:
            return f"{verdict} Without it, {self.shared_chunks} chunk(s) would be shared."
        return verdict

    def _verdict_on_keys(self) -> str:
        chunk = self.first_differing_chunk
        shared = self.shared_chunks
        if chunk is not None:
            start, end = self.a.spans[chunk]
            return f"The keys part at chunk {chunk}, tokens [{start}, {end}); {shared} shared."
        if shared and any(cause.kind == "phase" for cause in self.causes):
            return f"The phases keep the two apart; in one phase {shared} chunk(s) would be shared."
        if self.a.spans and self.b.spans:
            return f"No keys differ; {shared} shared."
        if self.notes and not self.causes:
            return "There are no keys to compare."
        return "No key is shared." if self.causes else "The settings give the same keys."


def _strip(name: str, side: Side, cell: int) -> list[str]:
    width = -(-side.token_count // cell)

    def draw(background: str, marks: list[tuple[tuple[int, int], str]]) -> str:
        cells = [background] * width
        for (start, end), mark in marks:
            for index in range(start // cell, min(-(-end // cell), width)):
                cells[index] = mark
        return "".join(cells)

    marks = [
        (span, "=" if shared else "x")
        for span, shared in zip(side.spans, side.is_shared, strict=True)
    ]
    marks.sort(key=lambda mark: mark[1] == "x")  # in a cell with both, the difference shows
    lines = [f"  {name} [{draw('.', marks)}] {side.token_count:,} tokens"]
    if side.media:
        lines.append(f"     {draw(' ', [(span, 'm') for span in side.media])}".rstrip())
    return lines
