"""Writes, lists and migrates the entries of Redis or Valkey, single node or Cluster."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from typing import Any

import redis

from keyengine._util.batches import batched
from keyengine.stores.base import CopyOutcome, Room, Store, check_name
from keyengine.stores.reader import Entry
from keyengine.stores.redis_copy import Job, copy_in_server, relay
from keyengine.stores.redis_link import text
from keyengine.stores.redis_names import recognise_key, usual_form
from keyengine.stores.redis_reader import BATCH, RedisReader
from keyengine.stores.redis_records import RedisRecords
from keyengine.targets import StoredName

_MOST_BYTES_AT_ONCE = 32 << 20  # bounds our memory, and how long a copy holds up other clients
_BYTES_OF_A_KEY = 256  # a schema 2 name, its place in the hash table, and its line in the journal
_GLOB_CHARACTER = re.compile(rb"[*?\[\]\\]")
_KEYS_AT_ONCE = 2 * BATCH  # an entry is usually a pair
# One string is far quicker for redis-py to read than a list of thousands.
_SCAN_SCRIPT = r"""
local reply = redis.call('SCAN', ARGV[1], 'MATCH', ARGV[2], 'COUNT', ARGV[3])
return {reply[1], #reply[2], table.concat(reply[2], '\0')}
"""


class RedisStore(RedisReader, Store):
    def __init__(self, url: str, *, timeout: float = 30.0) -> None:
        super().__init__(url, timeout=timeout)
        self._reopen = partial(RedisStore, url, timeout=timeout)
        self._records = RedisRecords(self._link)

    def put(self, name: str, payload: bytes) -> None:
        check_name(name)
        with self._failing("write to"):
            [key] = self._values(name, "")
            self._client.set(key, payload)

    def scan(self) -> Iterator[tuple[Entry, StoredName | None]]:
        return chain.from_iterable(map(self.describe, self.listing()))

    def listing(self) -> Iterator[list[bytes]]:
        pattern = _GLOB_CHARACTER.sub(rb"\\\g<0>", self._key_prefix) + b"*"
        with self._failing("list"):
            for node in self._link.primaries():
                cursor = None
                while cursor != 0:
                    cursor, keys = self._scan_once(node, cursor or 0, pattern)
                    if keys:
                        yield keys

    def _scan_once(self, node: Any, cursor: int, pattern: bytes) -> tuple[int, list[bytes]]:
        if not self._link.is_cluster:
            following, count, joined = node.eval(_SCAN_SCRIPT, 0, cursor, pattern, _KEYS_AT_ONCE)
            keys = joined.split(b"\0") if count else []
            if len(keys) == count:  # or else a key holds the separator
                return int(following), keys
        following, keys = node.scan(cursor, pattern, _KEYS_AT_ONCE)
        return following, keys

    def describe(self, batch: list[bytes]) -> list[tuple[Entry, StoredName | None]]:
        start = len(self._key_prefix)
        found = list(filter(None, [recognise_key(text(key[start:])) for key in batch]))
        with self._failing("list"):
            values = [self._values(name, form) for name, form, _ in found]
            measures = self._measure(values, with_tails=True)
        measured = zip(found, measures.sizes, measures.versions(), strict=True)
        return [
            (Entry(name, form, abs(size), None, version), known if size else None)
            for (name, form, known), size, version in measured
        ]

    def reopener(self) -> Callable[[], Store] | None:
        return self._reopen if type(self) is RedisStore else None

    def flatten(self, text: str) -> dict[str, str]:
        return {}

    def delete(self, entries: Iterable[Entry]) -> None:
        with self._failing("delete from"):
            for batch in batched(entries, BATCH):
                keys = [key for entry in batch for key in self._values(entry.name, entry.form)]
                if self._link.is_cluster:
                    self._link.run(("UNLINK", key) for key in keys)
                else:
                    self._client.unlink(*keys)

    def copy_form(self, source: Entry, name: str) -> str:
        return source.form and usual_form(name)

    def copy(self, moves: Sequence[tuple[Entry, str]]) -> list[CopyOutcome]:
        jobs = [
            Job(
                self._values(source.name, source.form),
                self._values(name, self.copy_form(source, name)),
                source.version,
            )
            for source, name in moves
        ]
        largest = max([source.size for source, _ in moves], default=0)
        size = min(max(_MOST_BYTES_AT_ONCE // (largest + 1), 1), BATCH)
        copy = partial(relay if self._link.is_cluster else copy_in_server, self._link)
        with self._failing("write to"):
            return list(chain.from_iterable(map(copy, batched(jobs, size))))

    def room(self) -> Room:
        with self._failing("read"):
            try:
                memories = [node.info("memory") for node in self._link.primaries()]
            except redis.ResponseError:
                return Room(is_known=False)
        limited = [memory for memory in memories if memory.get("maxmemory")]
        if not limited:
            return Room(is_known=all("maxmemory" in memory for memory in memories))
        # Names spread evenly over a cluster, so its fullest node fills first.
        least = min(memory["maxmemory"] - memory["used_memory"] for memory in limited)
        policies = sorted({memory.get("maxmemory_policy", "noeviction") for memory in limited})
        evicting = [policy for policy in policies if policy != "noeviction"]
        return Room(
            free_bytes=max(least, 0) * len(memories),
            eviction=", ".join(evicting) or None,
            may_evict_records=any(policy.startswith("allkeys") for policy in evicting),
        )

    def copy_cost(self, source: Entry) -> int:
        # jemalloc has four sizes for each power of two, and a value takes the next one up.
        needed = source.size + 16
        step = 1 << (needed.bit_length() - 3)
        keys = 2 if source.form else 1
        return -(-needed // step) * step + keys * _BYTES_OF_A_KEY

    def record_names(self) -> list[str]:
        return self._records.names()

    def read_record(self, name: str) -> bytes | None:
        return self._records.read(name)

    def write_record(self, name: str, content: bytes | None) -> None:
        self._records.write(name, content)

    def lock(self) -> AbstractContextManager[Callable[[], None]]:
        return self._records.lock(self._locked_error())
