"""LMCache's policies for lazy offload, with one interface for all its releases."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from keyengine.adapters.lmcache import stock

_POLICY = "lmcache.mp.lazy_offload_policy"
_SELECT_COUNT = "lmcache.mp.lazy_offload_select_count"


class Drained(NamedTuple):
    items: list[Any]
    emptied_request_ids: list[str]


class Policy:
    def __init__(self, options: Mapping[str, Any], pool: Any) -> None:
        self._queue = stock.create_offload_policy(dict(options), pool)

    def add(self, store: Any, hashes: dict[int, Any]) -> None:
        self._queue.add(store, hashes)

    def close(self, session: str) -> bool:
        """Note that a session adds nothing more. True if it still has stores to make."""
        if self._queue.has_pending_request(session):
            return True
        self._queue.release_request(session)
        return False

    def drain(self, taken: int, expected: int, closed: set[str]) -> Drained:
        """This step has `taken` new blocks, and the next is `expected` to take so many."""
        drained = self._queue.drain(stock.DrainSignals(taken, expected, closed, set()))
        for session in closed.intersection(drained.emptied_request_ids):
            self._queue.release_request(session)
        return Drained(drained.items, drained.emptied_request_ids)


class EarlyFIFO(Policy):
    """The one policy of 0.5.5. It must be told of each session's end, and only if it has stores."""

    def __init__(self, options: Mapping[str, Any], pool: Any) -> None:
        fifo = stock.module("lmcache.integration.vllm.lazy_offload_policy.fifo")
        self._queue = fifo.FIFOOffloadPolicy(dict(options))
        self._count = int(options.get(_SELECT_COUNT, 10))
        self._open: set[str] = set()

    def add(self, store: Any, hashes: dict[int, Any]) -> None:
        super().add(store, hashes)
        self._open.add(store.request_id)

    def close(self, session: str) -> bool:
        if session not in self._open:
            return False
        self._open.remove(session)
        self._queue.mark_req_finished(session)
        return True

    def drain(self, taken: int, expected: int, closed: set[str]) -> Drained:
        items = self._queue.pop_items_for_offload(self._count)
        return Drained(items, [item.request_id for item in items])


def check_policy(options: Mapping[str, Any]) -> None:
    name = options.get(_POLICY, "FIFO")
    if name != "FIFO" and not stock.release().has_eviction_aware_offload:
        raise stock.release().lacks(f"the {_POLICY} {name!r}", "use FIFO")


def new_policy(options: Mapping[str, Any], pool: Any) -> Policy:
    return (Policy if stock.release().has_eviction_aware_offload else EarlyFIFO)(options, pool)
