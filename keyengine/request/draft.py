"""A request while it grows and is cut back, and what a producer sees of it."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from keyengine._util.ordered import insert_all
from keyengine.request.copies import for_one_reader
from keyengine.request.identity import Media, PromptEmbeds
from keyengine.request.limits import MAX_POSITION
from keyengine.request.request import Request
from keyengine.request.tokens import TOKEN_BYTES, unpack

# The slots of a request that a draft can change.
TOKENS = "_packed"
MEDIA = "_mm"
EMBEDS = "_prompt_embeds"
NO_CUT = MAX_POSITION + 1


class _Placed(NamedTuple):
    offset: int
    arrival: int
    item: Media


class MediaIndex:
    """Media in the order of their arrival, which legacy keys depend on, and by position."""

    def __init__(self, media: Sequence[Media]) -> None:
        self._arrivals = count()
        self._by_arrival: dict[int, Media] = {}
        self._by_offset: list[_Placed] = []
        self.add(media)

    def __len__(self) -> int:
        return len(self._by_offset)

    def __iter__(self) -> Iterator[Media]:
        return iter(self._by_arrival.values())

    def add(self, media: Sequence[Media]) -> None:
        placed = [_Placed(item.offset, next(self._arrivals), item) for item in media]
        self._by_arrival.update((each.arrival, each.item) for each in placed)
        insert_all(self._by_offset, placed)

    def reaches(self, position: int) -> bool:
        """Whether an item starts at `position` or later."""
        return bool(self._by_offset) and self._by_offset[-1].offset >= position

    def cut(self, position: int) -> list[Media]:
        """Take out the items that start at `position` or later."""
        kept = bisect_left(self._by_offset, (position,))
        forgotten = [self._by_arrival.pop(each.arrival) for each in self._by_offset[kept:]]
        del self._by_offset[kept:]
        return forgotten

    def from_around(self, position: int) -> Iterator[Media]:
        """By position, from the last item that starts before `position`."""
        first = max(bisect_left(self._by_offset, (position,)) - 1, 0)
        return (self._by_offset[at].item for at in range(first, len(self._by_offset)))


class Draft:
    """`origin` with other tokens and media, and maybe fewer embeddings. It checks nothing."""

    __slots__ = ("_first_embedding", "_media", "origin", "packed", "row_count")

    def __init__(self, origin: Request) -> None:
        self.origin = origin
        self.packed = bytearray(origin.packed_tokens)
        self._media: MediaIndex | None = None
        embeds = origin.prompt_embeds
        rows = () if embeds is None else embeds.rows
        self.row_count = len(rows)
        self._first_embedding = rows.index(next(filter(None, rows))) if rows else 0

    @property
    def media(self) -> MediaIndex:
        if self._media is None:  # most requests only ever gain tokens
            self._media = MediaIndex(self.origin.mm)
        return self._media

    @property
    def has_embeds(self) -> bool:
        return self._first_embedding < self.row_count

    def append(self, packed: bytes) -> None:
        try:
            self.packed += packed
        except BufferError:  # a producer kept a view of the tokens
            self.packed = self.packed + packed

    def cut_tokens(self, position: int) -> None:
        try:
            del self.packed[position * TOKEN_BYTES :]
        except BufferError:
            self.packed = self.packed[: position * TOKEN_BYTES]

    def cut(self, position: int) -> list[Media]:
        """Forget all from `position` on, and return the media that went."""
        self.cut_tokens(position)
        self.row_count = min(self.row_count, position)
        return self.media.cut(position)


class Preview(Request):
    """A draft as it would be with more media or a cut, for one producer to read at once.

    The slots that a draft can change are filled when they are first read, and noted in `read`. A
    change to any other cannot change what that producer says.
    """

    __slots__ = ("_added", "_cut", "_draft", "read")

    def __init__(self, draft: Draft, added: Sequence[Media] = (), cut: int = NO_CUT) -> None:
        origin = draft.origin
        self._lora = origin.lora
        self._cache_salt = origin.cache_salt
        self._tags = origin.tags
        self._request_configs = for_one_reader(origin.request_configs)
        self._extra = for_one_reader(origin.extra)
        self._draft = draft
        self._added = added
        self._cut = cut
        self.read: set[str] = set()

    @property
    def tokens(self) -> memoryview:
        self.read.add(TOKENS)
        return unpack(self._view())

    def __getattr__(self, slot: str) -> Any:
        if slot == TOKENS:
            value: object = bytes(self._view())
        elif slot == MEDIA:
            value = (*(item for item in self._draft.media if item.offset < self._cut), *self._added)
        elif slot == EMBEDS:
            value = self._embeds()
        else:
            raise AttributeError(f"'Request' object has no attribute {slot!r}")
        self.read.add(slot)
        setattr(self, slot, value)
        return value

    def _view(self) -> memoryview:
        return memoryview(self._draft.packed).toreadonly()[: self._cut * TOKEN_BYTES]

    def _embeds(self) -> PromptEmbeds | None:
        whole = self._draft.origin.prompt_embeds
        kept = min(self._draft.row_count, self._cut)
        if whole is None or kept == len(whole.rows):
            return whole
        return PromptEmbeds(whole.rows[:kept]) if any(whole.rows[:kept]) else None
