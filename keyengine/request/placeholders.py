"""Catches a caller that left its media out, or gave offsets that do not fit its tokens."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keyengine.errors import IdentityError
from keyengine.request.identity import Media
from keyengine.request.tokens import TOKEN_BYTES, find, pack


class _Span(NamedTuple):
    start: int
    end: int


class PlaceholderGuard:
    """Checks tokens against one list of media, in time that grows with the new tokens only."""

    def __init__(self, placeholder_ids: Sequence[int], mm: Sequence[Media]) -> None:
        self._needles = {token: pack([token]) for token in placeholder_ids}
        self._by_end = sorted(mm, key=lambda item: item.end)
        self._covered: list[_Span] = []
        for item in sorted(mm, key=lambda item: item.offset):
            span = _Span(item.offset, item.end)
            if self._covered and span.start <= self._covered[-1].end:
                earlier = self._covered.pop()
                span = _Span(earlier.start, max(earlier.end, span.end))
            self._covered.append(span)

    def check(self, packed: bytes | bytearray, since: int = 0) -> None:
        """Refuse what is wrong from token `since` on."""
        count = len(packed) // TOKEN_BYTES
        for start, end in self._gaps(since, count):
            for token, needle in self._needles.items():
                position = find(packed, needle, start, end)
                if position is not None:
                    raise IdentityError(
                        f"tokens[{position}] is the placeholder {token}, outside every media "
                        "span; pass the media in mm, with offsets counted from the prompt's start",
                        reason="placeholder",
                    )
        first, last = (
            bisect_right(self._by_end, bound, key=lambda item: item.end) for bound in (since, count)
        )
        for item in self._by_end[first:last]:
            needles = self._needles.values()
            if all(find(packed, needle, item.offset, item.end) is None for needle in needles):
                raise IdentityError(
                    f"the media span [{item.offset}, {item.end}) holds no placeholder; pass the "
                    "whole prompt with absolute offsets, and list every placeholder id in "
                    "placeholder_token_ids",
                    reason="placeholder",
                )

    def _gaps(self, at: int, count: int) -> Iterator[tuple[int, int]]:
        index = bisect_right(self._covered, at, key=lambda span: span.end)
        while at < count:
            start, end = self._covered[index] if index < len(self._covered) else (count, count)
            if at < start:
                yield at, min(start, count)
            at = end
            index = index + 1
