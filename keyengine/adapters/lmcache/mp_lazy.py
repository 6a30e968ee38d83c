"""`lmcache.mp.lazy_offload`: a chunk is stored only when vLLM is about to evict it.

LMCache's own policies say when. A chunk's keys were made as it was computed, so a later change of
weights or LoRA cannot rename it, as long as its blocks still hold that very KV.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from keyengine.adapters.lmcache import trials
from keyengine.adapters.lmcache.block_tables import scheduled_in
from keyengine.adapters.lmcache.grouping import Grouping
from keyengine.adapters.lmcache.mp_lazy_policies import check_policy, new_policy
from keyengine.adapters.lmcache.mp_servers import LAZY_OFFLOAD
from keyengine.adapters.lmcache.settings import unsupported
from keyengine.adapters.lmcache.transfers import Transfer
from keyengine.adapters.lmcache.uses import Part
from keyengine.adapters.vllm.releases import Release
from keyengine.errors import ConfigError


class _Deferred(NamedTuple):
    """What a policy reads of a store."""

    request_id: str  # the session: each chain of keys queues by itself
    op: Transfer


def check_lazy_offload(vllm_config: Any) -> None:
    if Release.installed() < (0, 32):
        raise unsupported(LAZY_OFFLOAD, "vLLM shows a connector its blocks only from 0.32 on")
    trials.require(Part.LAZY_OFFLOAD)
    check_policy(vllm_config.kv_transfer_config.kv_connector_extra_config)
    if not vllm_config.cache_config.enable_prefix_caching:
        raise ConfigError(
            "lmcache.mp.lazy_offload stores from vLLM's own prefix cache; set "
            "--enable-prefix-caching, or turn the option off",
            reason="lmcache_mode",
        )


class LazyStores:
    def __init__(self, options: Mapping[str, Any], pool: Any, grouping: Grouping) -> None:
        self._policy = new_policy(options, pool)
        self._pool = pool
        self._grouping = grouping
        self._closed: set[str] = set()  # sessions that are over, and still have stores to make
        self._numbers = itertools.count()
        self._under_way: set[str] = set()

    def defer(self, store: Transfer) -> bool:
        """False if it must be made now, since vLLM does not cache some of its blocks."""
        numbers = self._grouping.held_blocks(store.group_blocks, store.start)
        hashes = {number: self._pool.blocks[number].block_hash for number in numbers}
        if None in hashes.values():
            return False
        self._policy.add(_Deferred(store.session, store), hashes)
        return True

    def close(self, sessions: Iterable[str]) -> None:
        self._closed.update(filter(self._policy.close, sessions))

    def due(self, output: Any) -> list[Transfer]:
        """The stores to make in this step, each in a session of its own."""
        tokens = output.total_num_scheduled_tokens
        if not tokens:
            return []  # with no forward pass some of vLLM's runners make no stores
        taken = sum(len(table) for each in scheduled_in(output) for table in each.blocks)
        expected = sum(-(-tokens // group.block_size) for group in self._grouping.groups)
        drained = self._policy.drain(taken, expected, self._closed)
        self._closed.difference_update(drained.emptied_request_ids)
        stores = [
            deferred.op._replace(session=f"{deferred.op.session}.{next(self._numbers)}")
            for item in drained.items
            for deferred, hashes in item.metadatas
            if self._is_untouched(hashes)
        ]
        self._under_way.update(store.session for store in stores)
        return stores

    def take_back(self, store: Transfer) -> bool:
        """Note that a store is over. True if it was a deferred one, whose session ends with it."""
        was_deferred = store.session in self._under_way
        self._under_way.discard(store.session)
        return was_deferred

    def _is_untouched(self, hashes: Mapping[int, Any]) -> bool:
        """An equal hash is not enough: other weights may have refilled the block for that prompt.

        vLLM makes a new hash object each time that it caches a block.
        """
        return all(self._pool.blocks[number].block_hash is own for number, own in hashes.items())
