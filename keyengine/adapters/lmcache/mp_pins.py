"""Keeps the blocks of a store out of vLLM's hands until every rank has copied them.

vLLM holds a request's blocks for a connector only at the request's end. A window or a state gives
its blocks back a step after they were filled, and a deferred store has no request at all.
"""

import itertools
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from keyengine.adapters.lmcache.grouping import Grouping
from keyengine.adapters.lmcache.transfers import Transfer

PATIENCE_SECONDS = 10.0


@dataclass
class _Pin:
    store: Transfer
    blocks: list[Any]
    waiting_ranks: int
    made: float


class Pins:
    def __init__(self, pool: Any, grouping: Grouping, ranks: int) -> None:
        """`pool` is vLLM's `BlockPool`."""
        self._pool = pool
        self._grouping = grouping
        self._ranks = ranks
        self._tickets = itertools.count()
        self._pins: dict[int, _Pin] = {}

    def __len__(self) -> int:
        return len(self._pins)

    @property
    def expects_release(self) -> bool:
        """A server's answer can be lost. Its blocks stay pinned, since it may yet copy them."""
        newest = next(reversed(self._pins.values()), None)
        return newest is not None and time.monotonic() - newest.made < PATIENCE_SECONDS

    def pin(self, store: Transfer) -> int:
        """The ticket under which each rank reports the store."""
        numbers = self._grouping.held_blocks(store.group_blocks, store.start)
        blocks = [self._pool.blocks[number] for number in numbers]
        self._pool.touch(blocks)
        ticket = next(self._tickets)
        self._pins[ticket] = _Pin(store, blocks, self._ranks, time.monotonic())
        return ticket

    def release(self, reports: Counter[int]) -> list[Transfer]:
        """Count the ranks that are done with each ticket. Returns the stores that are over."""
        over = []
        for ticket, count in reports.items():
            pin = self._pins[ticket]
            pin.waiting_ranks -= count
            if not pin.waiting_ranks:
                # As vLLM frees them: the end of a prefix is evicted before its start.
                self._pool.free_blocks(reversed(pin.blocks))
                over.append(self._pins.pop(ticket).store)
        return over
