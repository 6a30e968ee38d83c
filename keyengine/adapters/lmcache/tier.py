"""Tells routers what LMCache holds, as events on vLLM's own stream.

LMCache knows which chunks it holds, and not their tokens. The scheduler knows the tokens of the
chunks that its requests use. A chunk is announced while both are known, in vLLM's blocks and under
vLLM's hashes, so that a router can join it to the blocks on the GPU.
"""

import threading
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from keyengine.adapters.vllm import VLLMAdapter
from keyengine.adapters.vllm.block_events import BlockEvents, part_of, to_publish
from keyengine.adapters.vllm.interface import VLLMRequest
from keyengine.key import KeyChain

MEMORY = "CPU"
DISK = "STORAGE"
_MEDIA = (MEMORY, DISK)
_MOST_UNCONFIRMED_TOKENS = 2**22  # more than a GPU holds while a lazy store waits


class Placed(NamedTuple):
    medium: str
    chunk: Hashable  # as `Tier.chunks_of` names it


class Chunk(NamedTuple):
    name: Hashable  # as `Tier.chunks_of` gives it
    start: int
    end: int


class Changes:
    """How many copies each chunk has gained since the last `take`. For any thread.

    Only the net change is kept, so an engine that takes no steps does not pile them up.
    """

    def __init__(self) -> None:
        self._gained: dict[Placed, int] = {}
        self._lock = threading.Lock()

    def add(self, placed: Placed, copies: int) -> None:
        with self._lock:
            if total := self._gained.pop(placed, 0) + copies:
                self._gained[placed] = total

    def take(self) -> dict[Placed, int]:
        with self._lock:
            gained = self._gained
            self._gained = {}
        return gained


class Tier(ABC):
    """A chunk is held once `copies` ranks or servers have reported it."""

    def __init__(self, adapter: VLLMAdapter, blocks: BlockEvents, copies: int) -> None:
        self.changes = Changes()
        self._weights = adapter.shared.weights
        self._engine = adapter.engine
        self._blocks = blocks
        self._needed_copies = copies
        self._most_unconfirmed = _MOST_UNCONFIRMED_TOKENS // self._engine.config.chunk_size
        self._copies: dict[Placed, int] = {}
        # By chunk, then by vLLM's hash: two names of one LoRA give one chunk, and other hashes.
        self._described: dict[Hashable, dict[bytes, Any]] = {}
        self._unconfirmed: OrderedDict[Hashable, None] = OrderedDict()  # described, and not held
        # By medium: how many held chunks have each block. Chunks that part midway share some.
        self._announced: dict[str, Counter[Any]] = {medium: Counter() for medium in _MEDIA}
        self._events: list[Any] = []

    @abstractmethod
    def chunks_of(self, keys: KeyChain, numbers: slice) -> Sequence[Hashable]:
        """The names under which LMCache reports those of the chain's chunks."""

    def bind(self, pool: Any) -> None:
        self._blocks.follow(pool, self._announce_anew)

    def looked_up(self, request: VLLMRequest, keys: KeyChain, hit_tokens: int) -> None:
        """Another engine may have stored the hit, or this one before a restart."""
        named = zip(self.chunks_of(keys, slice(None)), keys.spans, strict=True)
        chunks = [Chunk(name, *span) for name, span in named]
        held = [chunk for chunk in chunks if chunk.end <= hit_tokens]
        self._describe(request, held)
        self._found(held, chunks[len(held) :])

    def describe(self, request: VLLMRequest, keys: KeyChain, start: int, end: int) -> None:
        """Note the request's blocks in the chunks that it stores, of the tokens [start, end)."""
        self._describe(request, self._stored_chunks(keys, start, end))

    def forget(self, keys: KeyChain) -> None:
        """The engine will not load these chunks, though LMCache may hold them."""
        for chunk in self.chunks_of(keys, slice(None)):
            self._unconfirmed.pop(chunk, None)
            for event in self._described.pop(chunk, {}).values():
                for medium in self._media_of(chunk):
                    self._withdraw(event, medium)

    def forget_all(self) -> None:
        for medium in _MEDIA:
            self._withdraw_all(medium)
        self._described.clear()
        self._unconfirmed.clear()

    def take_events(self) -> list[Any]:
        self._follow_weights()
        changes = self.changes.take()
        # Gains first, so that a block which moves between two chunks is not withdrawn meanwhile.
        for placed in sorted(changes, key=lambda placed: changes[placed] < 0):
            self._count(placed, changes[placed])
        events = self._events
        self._events = []
        return events

    def _found(self, held: Sequence[Chunk], missed: Sequence[Chunk]) -> None:  # noqa: B027
        """A lookup has shown this, which a tier that hears from its cache knows already."""

    def _stored_chunks(self, keys: KeyChain, start: int, end: int) -> list[Chunk]:
        """A store starts at the start of a chunk, and ends at the end of one."""
        size = self._engine.config.chunk_size
        starts = range(start, end, size)
        first = start // size
        named = zip(self.chunks_of(keys, slice(first, first + len(starts))), starts, strict=True)
        return [Chunk(name, at, min(at + size, end)) for name, at in named]

    def _describe(self, request: VLLMRequest, chunks: Sequence[Chunk]) -> None:
        self._follow_weights()
        size = self._blocks.block_size
        new = []
        for chunk in chunks:
            if blocks := range(chunk.start // size, chunk.end // size):  # those that end in it
                name = self._blocks.prefix_hash(request, blocks.stop)
                if name is not None and name not in self._described.get(chunk.name, ()):
                    new.append(_Undescribed(chunk.name, name, blocks))
        if not new:
            return
        first = new[0].blocks.start
        whole = self._blocks.stored(request, first, new[-1].blocks.stop)
        for chunk_name, name, blocks in new:
            self._add(chunk_name, name, part_of(whole, blocks.start - first, blocks.stop - first))

    def _weights_changed(self) -> None:
        """No request can hit the earlier weights' chunks, and a router would not know."""
        self.forget_all()

    def _follow_weights(self) -> None:
        if self._weights.last_engine is not self._engine:
            self._engine = self._weights.last_engine
            self._weights_changed()

    def _media_of(self, chunk: Hashable) -> list[str]:
        return [medium for medium in _MEDIA if self._is_held(Placed(medium, chunk))]

    def _is_held(self, placed: Placed) -> bool:
        return self._copies.get(placed, 0) >= self._needed_copies

    def _add(self, chunk: Hashable, name: bytes, event: Any) -> None:
        self._described.setdefault(chunk, {})[name] = event
        media = self._media_of(chunk)
        for medium in media:
            self._announce(event, medium)
        if not media:
            self._keep_a_while(chunk)

    def _keep_a_while(self, chunk: Hashable) -> None:
        """It may yet be stored, or come back from a lower tier for another engine."""
        self._unconfirmed[chunk] = None
        if len(self._unconfirmed) > self._most_unconfirmed:
            oldest, _ = self._unconfirmed.popitem(last=False)
            del self._described[oldest]

    def _count(self, placed: Placed, gained: int) -> None:
        was_held = self._is_held(placed)
        if total := self._copies.pop(placed, 0) + gained:
            self._copies[placed] = total
        if self._is_held(placed) == was_held or placed.chunk not in self._described:
            return
        for event in self._described[placed.chunk].values():
            (self._withdraw if was_held else self._announce)(event, placed.medium)
        if self._media_of(placed.chunk):
            self._unconfirmed.pop(placed.chunk, None)
        else:
            self._keep_a_while(placed.chunk)

    def _announce(self, event: Any, medium: str) -> None:
        """Some routers count a block's stores, so each is announced once."""
        announced = self._announced[medium]
        known = sum(name in announced for name in event.block_hashes)
        announced.update(event.block_hashes)
        if known < len(event.block_hashes):
            self._events.append(to_publish(part_of(event, known), medium))

    def _withdraw(self, event: Any, medium: str) -> None:
        announced = self._announced[medium]
        announced.subtract(event.block_hashes)
        gone = [name for name in reversed(event.block_hashes) if not announced[name]]
        for name in gone:
            del announced[name]
        if gone:
            self._events.append(self._blocks.removed(gone, medium))

    def _withdraw_all(self, medium: str) -> None:
        if announced := self._announced[medium]:
            self._events.append(self._blocks.removed(list(reversed(announced)), medium))
            announced.clear()

    def _announce_anew(self) -> None:
        """vLLM has said that all blocks are gone. Routers differ on whether that covers ours."""
        for medium in _MEDIA:
            self._withdraw_all(medium)
        for chunk, events in self._described.items():
            for medium in self._media_of(chunk):
                for event in events.values():
                    self._announce(event, medium)


class _Undescribed(NamedTuple):
    chunk: Hashable
    name: bytes
    blocks: range
