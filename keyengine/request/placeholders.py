"""Catches a caller that left its media out, or gave offsets that do not fit its tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from math import inf

from keyengine._util.ordered import insert_all
from keyengine.errors import IdentityError
from keyengine.request.identity import Media
from keyengine.request.tokens import TOKEN_BYTES, Packed, find

_BLOCK = 1024  # tokens


class PlaceholderGuard:
    """Follows one request, in time that grows with the new tokens and media only.

    `needles` has each placeholder id with its packed form.
    """

    def __init__(self, needles: Mapping[int, bytes]) -> None:
        self._needles = needles
        # The spans that lie in no other, so both lists rise. A span inside another is never
        # needed: a cut that forgets the outer one forgets it too.
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._by_end: list[tuple[int, int]] = []  # (end, start) of every span
        self._has_placeholder = bytearray()  # for each block, so that spans share one search

    def check(self, packed: Packed, media: Sequence[Media] = (), since: int = 0) -> None:
        """Refuse what is wrong with the tokens from `since` on, or with the new `media`."""
        count = len(packed) // TOKEN_BYTES
        for start, end in self._gaps(media, since, count):
            for token, needle in self._needles.items():
                position = find(packed, needle, start, end)
                if position is not None:
                    raise IdentityError(
                        f"tokens[{position}] is the placeholder {token}, outside every media "
                        "span; pass the media in mm, with offsets counted from the prompt's start",
                        reason="placeholder",
                    )
        del self._has_placeholder[since // _BLOCK :]
        if not (media or self._by_end):
            return
        for end, start in self._completed(media, since, count):
            if not self._holds_placeholder(packed, start, end):
                raise IdentityError(
                    f"the media span [{start}, {end}) holds no placeholder; pass the "
                    "whole prompt with absolute offsets, and list every placeholder id in "
                    "placeholder_token_ids",
                    reason="placeholder",
                )

    def add(self, media: Sequence[Media]) -> None:
        """Remember media that passed `check`, for the tokens that follow."""
        insert_all(self._by_end, [(item.end, item.offset) for item in media])
        for start, end in sorted([(item.offset, item.end) for item in media]):
            earlier = bisect_right(self._starts, start)
            if earlier and self._ends[earlier - 1] >= end:
                continue
            inside = slice(bisect_left(self._starts, start), bisect_right(self._ends, end))
            self._starts[inside] = [start]
            self._ends[inside] = [end]

    def cut(self, position: int, forgotten: Sequence[Media]) -> None:
        """`forgotten` are the media that start at `position` or later."""
        kept = bisect_left(self._starts, position)
        del self._starts[kept:], self._ends[kept:]
        for span in sorted([(item.end, item.offset) for item in forgotten], reverse=True):
            del self._by_end[bisect_right(self._by_end, span) - 1]

    def _gaps(self, media: Sequence[Media], at: int, count: int) -> Iterator[tuple[int, int]]:
        spans = [(item.offset, item.end) for item in media]
        if self._starts:
            near = slice(
                max(bisect_right(self._starts, at) - 1, 0), bisect_left(self._starts, count)
            )
            spans += zip(self._starts[near], self._ends[near], strict=True)
        for start, end in sorted(spans):
            if at < start < count:
                yield at, start
            if start < count:
                at = max(at, end)
        if at < count:
            yield at, count

    def _completed(self, media: Sequence[Media], since: int, count: int) -> list[tuple[int, int]]:
        """(end, start) of the spans whose tokens are all there for the first time."""
        spans = [(item.end, item.offset) for item in media if item.end <= count]
        by_end = self._by_end
        at = bisect_right(by_end, (since, inf))
        while at < len(by_end):
            end, _ = by_end[at]
            if end > count:
                break
            # Of the spans with one end, the shortest lies inside all the others.
            at = bisect_right(by_end, (end, inf))
            spans.append(by_end[at - 1])
        return sorted(spans)

    def _holds_placeholder(self, packed: Packed, start: int, end: int) -> bool:
        first = start // _BLOCK + 2
        last = end // _BLOCK
        if first >= last:
            return self._search(packed, start, end)
        if self._search(packed, start, first * _BLOCK) or self._search(packed, last * _BLOCK, end):
            return True
        for block in range(len(self._has_placeholder), last):
            self._has_placeholder.append(self._search(packed, block * _BLOCK, (block + 1) * _BLOCK))
        return self._has_placeholder.find(1, first, last) >= 0

    def _search(self, packed: Packed, start: int, end: int) -> bool:
        return any(
            find(packed, needle, start, end) is not None for needle in self._needles.values()
        )
