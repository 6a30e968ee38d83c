"""Loads from an `LMCacheEngine`, and says how far each load got.

LMCache's own connector does not: it counts tokens, which hides a lost partial chunk, and in
layerwise mode it reports no failure at all.
"""

import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from keyengine.adapters.lmcache import stock
from keyengine.adapters.lmcache.token_database import blank_tokens
from keyengine.adapters.lmcache.transfers import Transfer
from keyengine.targets.lmcache_inprocess import address_of

_logger = logging.getLogger("keyengine")
_MEMORY = "LocalCPUBackend"


class _Chunk(NamedTuple):
    start: int
    end: int
    location: str
    layers: list[Any]  # LMCache's buffers: fewer than the model's layers if some were lost


def slots_of(transfer: Transfer, block_size: int) -> Any:
    """Where each of the request's tokens lies in the paged KV cache, up to the transfer's end."""
    slots = torch.tensor(transfer.blocks)[:, None] * block_size + torch.arange(block_size)
    return slots.flatten()[: transfer.end]


class Loader:
    def __init__(self, lmcache: Any, block_size: int) -> None:
        """`lmcache` is the worker's side of LMCache's connector."""
        self._lmcache = lmcache
        self._engine = lmcache.lmcache_engine
        self._block_size = block_size

    def load(self, transfer: Transfer) -> int:
        """The token up to which the request's blocks now hold its KV."""
        engine = self._engine
        engine.stats_monitor.update_interval_vllm_hit_tokens(transfer.start)
        engine.stats_monitor.update_interval_prompt_tokens(transfer.end)
        tokens = blank_tokens(address_of(transfer.keys), transfer.end)
        first = transfer.start - transfer.start % engine.config.chunk_size
        wanted = torch.arange(transfer.end) >= first
        destination = {
            "kvcaches": list(self._lmcache.kv_caches.values()),
            "slot_mapping": slots_of(transfer, self._block_size).to(self._lmcache.device),
            "vllm_cached_tokens": transfer.start,
        }
        load = self._load_layers if engine.use_layerwise else self._load_chunks
        try:
            return max(load(transfer, tokens, wanted, destination), transfer.start)
        except Exception:
            # Whatever a back end raises, the request can still compute its KV.
            _logger.warning("LMCache could not load a request's KV", exc_info=True)
            return transfer.start
        finally:
            engine.lookup_unpin(transfer.session)

    def _load_chunks(
        self, transfer: Transfer, tokens: Any, wanted: Any, destination: dict[str, Any]
    ) -> int:
        engine = self._engine
        if engine.async_loading and not engine._is_passive():
            # The load and the unpinning each give up the prefetch's one hold on a buffer.
            for _, buffer in self._prefetched(transfer.session):
                buffer.ref_count_up()
        got = engine.retrieve(
            tokens, wanted, request_configs=transfer.options, req_id=transfer.session, **destination
        )
        if stock.release().load_unpins:
            self._forget_pins(transfer, tokens, got)
        lost = (wanted & ~got).nonzero()
        return int(lost[0]) if len(lost) else transfer.end

    def _forget_pins(self, transfer: Transfer, tokens: Any, got: Any) -> None:
        """Unpinning a loaded chunk a second time would give up another request's pin."""
        pins = self._engine.lookup_pins.get(transfer.session, {})
        if _MEMORY in pins:
            chunks = self._engine.token_database.process_tokens(tokens)
            loaded = {key for start, _, key in chunks if got[start]}
            pins[_MEMORY] = [key for key in pins[_MEMORY] if key not in loaded]

    def _prefetched(self, session: str) -> Iterable[tuple[Any, Any]]:
        events = self._engine.event_manager
        tiers = events.get_event_future(stock.EventType.LOADING, session).result()
        return (pair for tier in tiers for pair in tier)

    def _load_layers(
        self, transfer: Transfer, tokens: Any, wanted: Any, destination: dict[str, Any]
    ) -> int:
        engine = self._engine
        statistics = engine.stats_monitor.on_retrieve_request(int(wanted.sum()))
        fetched = self._fetch(tokens, wanted) if engine.is_healthy() else []
        whole = []
        for chunk in fetched:
            if len(chunk.layers) < engine.num_layers or None in chunk.layers:
                break
            whole.append(chunk)
        try:
            if whole:
                self._copy_layers(whole, destination)
        finally:
            for chunk in fetched:
                _release(chunk)
        engine.stats_monitor.on_retrieve_finished(statistics, sum(c.end - c.start for c in whole))
        return whole[-1].end if whole else 0

    def _fetch(self, tokens: Any, wanted: Any) -> list[_Chunk]:
        engine = self._engine
        storage = engine.storage_manager
        asked = []
        for start, end, key in engine.token_database.process_tokens(tokens, mask=wanted):
            keys = key.split_layers(engine.num_layers)
            location = storage.contains(keys[0], engine.retrieve_locations)
            if not location:
                break
            asked.append((start, end, location, *storage.layerwise_batched_get([keys], location)))
        return [
            _Chunk(start, end, location, [] if answer.exception() else answer.result())
            for start, end, location, answer in asked
        ]

    def _copy_layers(self, chunks: list[_Chunk], destination: dict[str, Any]) -> None:
        starts = [chunk.start for chunk in chunks]
        ends = [chunk.end for chunk in chunks]
        copier = self._engine.gpu_connector.batched_to_gpu(starts, ends, sync=True, **destination)
        with torch.inference_mode():
            next(copier)
            for buffers in zip(*(chunk.layers for chunk in chunks), strict=True):
                copier.send(list(buffers))
            next(copier)
        stock.torch_dev.synchronize()  # the buffers are given up next


def _release(chunk: _Chunk) -> None:
    for buffer in filter(None, chunk.layers):
        # The disk pins what it reads. A pin in LMCache's own memory is a lookup's.
        if buffer.is_pinned and chunk.location != _MEMORY:
            buffer.unpin()
        buffer.ref_count_down()
