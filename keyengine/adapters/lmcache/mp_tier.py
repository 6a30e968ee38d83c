"""What an engine's MP servers hold in memory: as they report it, or else as transfers show it."""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from keyengine.adapters.lmcache import stock, trials
from keyengine.adapters.lmcache.mp_feed import Feed
from keyengine.adapters.lmcache.mp_servers import ModelNames
from keyengine.adapters.lmcache.tier import MEMORY, Chunk, Placed, Tier
from keyengine.adapters.lmcache.transfers import Transfer
from keyengine.adapters.lmcache.uses import Part
from keyengine.adapters.vllm import VLLMAdapter
from keyengine.adapters.vllm.block_events import BlockEvents
from keyengine.engine import KeyEngine
from keyengine.key import KeyChain, Keys
from keyengine.legacy.keys import LegacyKeys
from keyengine.request.tokens import TOKEN_BYTES, pack
from keyengine.targets.lmcache_mp import model_name

_logger = logging.getLogger("keyengine")
_NAMING_TOKENS = 4  # a carrier chunk starts with its digest, of 16 bytes or more
_REPORT_SECONDS = 1.0


class Server(NamedTuple):
    client: Any  # LMCache's `RequestClient`
    names: ModelNames


class MPTier(Tier):
    """`models_of` gives the model names under which an engine's phase reads.

    A server records only the stores that it drives itself, and not those of `engine_driven`.
    """

    def __init__(
        self,
        adapter: VLLMAdapter,
        blocks: BlockEvents,
        servers: Sequence[Server],
        models_of: Callable[[KeyEngine], list[str]],
        *,
        is_engine_driven: bool,
    ) -> None:
        super().__init__(adapter, blocks, len(servers))
        self._servers = servers
        self._models_of = models_of
        self._feeds: list[Feed] = []
        self._assumed: OrderedDict[Hashable, None] | None = None  # once a server is silent
        self._awaited: Placed | None = None
        self._awaited_until = 0.0
        if stock.release().streams_kv_events and not is_engine_driven:
            trials.require(Part.SERVER_EVENTS)
            self._subscribe()
        else:
            self._assume_from_now_on()
        for feed in self._feeds:
            feed.wait_for_answer()
        self._notice_silence()

    @property
    def awaits_report(self) -> bool:
        """vLLM publishes only in a step, and a server reports a moment after the store."""
        awaited = self._awaited
        if awaited is None or self._is_held(awaited) or time.monotonic() > self._awaited_until:
            self._awaited = None
        return self._awaited is not None

    def chunks_of(self, keys: KeyChain, numbers: slice) -> Sequence[Hashable]:
        """Schema 2 goes by the carrier tokens, which do not depend on the server's hash."""
        if isinstance(keys, Keys):
            tokens = min(_NAMING_TOKENS, self._engine.config.chunk_size)
            return [key.digest[: tokens * TOKEN_BYTES] for key in keys[numbers]]
        assert isinstance(keys, LegacyKeys)
        return keys.hashes[numbers]

    def sent(self, stores: Sequence[Transfer]) -> None:
        """The workers make these in the coming step."""
        if self._assumed is not None:
            for store in stores:
                for chunk in self._stored_chunks(store.keys, store.start, store.end):
                    self._assume(chunk.name)
        elif stores:
            store = stores[-1]
            last = (store.end - 1) // self._engine.config.chunk_size
            [name] = self.chunks_of(store.keys, slice(last, last + 1))
            self._awaited = Placed(MEMORY, name)
            self._awaited_until = time.monotonic() + _REPORT_SECONDS

    def take_events(self) -> list[Any]:
        self._notice_silence()
        return super().take_events()

    def close(self) -> None:
        for feed in self._unsubscribe():
            feed.join()

    def _found(self, held: Sequence[Chunk], missed: Sequence[Chunk]) -> None:
        if self._assumed is not None:
            for chunk in held:
                self._assume(chunk.name)
            for chunk in missed:
                self._retract(chunk.name)

    def _weights_changed(self) -> None:
        super()._weights_changed()
        if self._assumed is None:
            self._unsubscribe()
            self._subscribe()

    def _subscribe(self) -> None:
        of_schema_2 = model_name(self._engine.scope)
        for model in self._models_of(self._engine):
            name_of = _carried_digest if model == of_schema_2 else _server_hash
            for client, names in self._servers:
                self._feeds.append(Feed(client, names.of(model), name_of, self.changes))

    def _unsubscribe(self) -> list[Feed]:
        feeds = self._feeds
        self._feeds = []
        for feed in feeds:
            feed.close()
        return feeds

    def _notice_silence(self) -> None:
        if any(feed.is_silent for feed in self._feeds):
            self._unsubscribe()
            self._assume_from_now_on()

    def _assume_from_now_on(self) -> None:
        self._assumed = OrderedDict()
        _logger.warning(
            "the MP server reports no KV events, so a router hears of an eviction only once a "
            "lookup misses. It reports from LMCache 0.5.6 on, in the transfer mode lmcache_driven, "
            "unless it has --disable-observability or --kv-event-log-size 0"
        )

    def _assume(self, chunk: Hashable) -> None:
        assert self._assumed is not None
        if chunk not in self._assumed:
            self.changes.add(Placed(MEMORY, chunk), self._needed_copies)
        self._assumed[chunk] = None
        self._assumed.move_to_end(chunk)
        if len(self._assumed) > self._most_unconfirmed:
            self._retract(next(iter(self._assumed)))

    def _retract(self, chunk: Hashable) -> None:
        assert self._assumed is not None
        if chunk in self._assumed:
            del self._assumed[chunk]
            self.changes.add(Placed(MEMORY, chunk), -self._needed_copies)


def _carried_digest(record: Any) -> Hashable:
    return bytes(pack(record.token_ids[:_NAMING_TOKENS]))


def _server_hash(record: Any) -> Hashable:
    [server_hash] = record.block_hashes
    return bytes(server_hash)
