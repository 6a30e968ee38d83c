"""One stay of a request in the engine, and the lookups that open it.

Each chain of keys has a session of its own, and each admission new ones, since LMCache files locks
and hashes under a session's name.
"""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from keyengine.adapters.lmcache.transfers import Lookups, Transfer
from keyengine.key import KeyChain, end_of


@dataclass
class Admission:
    """A request from a lookup until it is preempted or ends."""

    request_id: str
    nonce: str
    preemptions: int
    reads: tuple[KeyChain, ...] = ()
    written: Collection[int] = ()  # schemas
    asked: set[int] = field(default_factory=set)
    hits: dict[int, int] = field(default_factory=dict)  # by schema, like `stored`
    stored: dict[int, int] = field(default_factory=dict)
    blocks: list[list[int]] = field(default_factory=list)  # for each KV group, while it may store
    state_ends: set[int] = field(default_factory=set)  # tokens after which a state was kept
    local_tokens: int = 0
    matched_tokens: int = 0
    loaded_tokens: int = 0
    loaded_schema: int | None = None
    lookups_began: float | None = None  # while they are under way
    offered: int = 0
    quiet_below: float = 0  # a step that leaves fewer tokens computed can only add blocks
    is_allocated: bool = False
    allocated_in: int = 0  # the step's number
    has_run: bool = False
    is_foreign: bool = False  # its KV is not known to be what its keys name
    has_stored: bool = False
    sessions: set[str] = field(default_factory=set)

    @property
    def hit_tokens(self) -> int:
        return max(self.hits.values(), default=0)

    def session(self, keys: KeyChain) -> str:
        name = f"{self.request_id}/{self.nonce}.{keys.schema}"
        self.sessions.add(name)
        return name

    def best(self) -> KeyChain:
        return max(self.reads, key=lambda keys: self.hits.get(keys.schema, 0))

    def look_up(self, lookups: Lookups, options: dict[str, Any]) -> bool:
        """Go on with the lookups, one chain after another. False while one is under way."""
        for keys in self.reads:
            if keys.schema in self.hits or not self._needs(keys):
                continue
            if not self.asked:
                self.lookups_began = time.monotonic()
            self.asked.add(keys.schema)
            hit = lookups.poll(self.session(keys), keys, options)
            if hit is None:
                return False
            self.hits[keys.schema] = hit
        return True

    def settle(self, lookups: Lookups, load: Transfer | None = None, read_from: int = 0) -> None:
        """A load unlocks the chunks that it reads, from `read_from` on. Unlock all others."""
        for keys in self.reads:
            if keys.schema not in self.asked:
                continue
            session = self.session(keys)
            hit = self.hits.get(keys.schema)
            if load is None or load.keys is not keys:
                lookups.settle(session, keys, hit, False)
                continue
            if hit is not None and hit > load.end:
                lookups.unlock_tail(session, load.end, hit)
            lookups.settle(session, keys, read_from, True)
        self.reads = ()

    def _needs(self, keys: KeyChain) -> bool:
        """A chain that is written is looked up in any case, to learn where its store starts."""
        if keys.schema in self.written or keys.schema in self.asked:
            return True
        return end_of(keys.spans) > self.hit_tokens


def request_of_session(session: str) -> str:
    request_id, _, _ = session.rpartition("/")
    return request_id
