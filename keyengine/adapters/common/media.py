"""Spans for media items whose tokens have gaps."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from keyengine.errors import RequestError, quote
from keyengine.request.identity import Media


class _Item(NamedTuple):
    whole: Media
    runs: list[Media]


def media_from_runs(items: Iterable[tuple[str, Sequence[tuple[int, int]]]]) -> list[Media]:
    """Media for items that may have gaps. Each is an identifier and its runs of (offset, length).

    An item gets one span from its first run to its last, as in vLLM, since the tokens show the
    gaps. They do not show whose gaps they are, so items that interleave get a span for each run.
    """
    in_order = [_item(identifier, runs) for identifier, runs in items]
    in_order.sort(key=lambda item: item.whole.offset)
    media: list[Media] = []
    reached = 0
    for item, following in zip_longest(in_order, in_order[1:]):
        meets_earlier = item.whole.offset < reached
        meets_later = following is not None and following.whole.offset < item.whole.end
        media += item.runs if meets_earlier or meets_later else [item.whole]
        reached = max(reached, item.whole.end)
    return media


def _item(identifier: str, runs: Sequence[tuple[int, int]]) -> _Item:
    if not runs:
        raise RequestError(
            f"the media item {quote(identifier)} has no position; give its runs of tokens",
            reason="media_positions",
        )
    spans = [Media(identifier, offset, length) for offset, length in runs]
    start = min(span.offset for span in spans)
    end = max(span.end for span in spans)
    return _Item(Media(identifier, start, end - start), spans)
