"""Writes, lists and migrates the entries of Redis or Valkey, single node or Cluster."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import TypeAlias

from keyengine._util.batches import batched
from keyengine.errors import StoreError
from keyengine.stores.base import CopyOutcome, Store, check_name
from keyengine.stores.reader import Entry
from keyengine.stores.redis_names import RECORDS, recognise_key, usual_form, values_of
from keyengine.stores.redis_reader import BATCH, RedisReader
from keyengine.targets import StoredName

_MOST_BYTES_AT_ONCE = 32 << 20  # bounds our memory, and how long a copy holds up other clients
_OUTCOMES: tuple[CopyOutcome, ...] = ("gone", "exists", "copied")

# ARGV[1] has two digits for each entry: how many of KEYS are its old values, and its new ones.
# The replies index _OUTCOMES.
_COPY_SCRIPT = """
local function copy(old, olds, new, news)
    if redis.call('EXISTS', unpack(KEYS, old, new - 1)) < olds then return 0 end
    if redis.call('EXISTS', unpack(KEYS, new, new + news - 1)) == news then return 1 end
    if olds == news then
        for i = 0, olds - 1 do redis.call('COPY', KEYS[old + i], KEYS[new + i], 'REPLACE') end
    else
        local header, body = redis.call('GET', KEYS[old]), redis.call('GET', KEYS[old + 1])
        redis.call('SET', KEYS[new], header .. body)
        local left = redis.call('PTTL', KEYS[old + 1])
        if left > 0 then redis.call('PEXPIRE', KEYS[new], left) end
    end
    return 2
end
local replies, at = {}, 1
for olds, news in string.gmatch(ARGV[1], '(%d)(%d)') do
    replies[#replies + 1] = copy(at, tonumber(olds), at + olds, tonumber(news))
    at = at + olds + news
end
return replies
"""
_Job: TypeAlias = tuple[tuple[str, ...], tuple[str, ...]]  # an entry's old values, and its new


def _text(key: bytes) -> str:
    return key.decode(errors="surrogateescape")


class RedisStore(RedisReader, Store):
    def put(self, name: str, payload: bytes) -> None:
        check_name(name)
        with self._failing("write to"):
            self._client.set(name, payload)

    def scan(self) -> Iterator[tuple[Entry, StoredName | None]]:
        with self._failing("list"):
            for keys in batched(map(_text, self._client.scan_iter(count=BATCH)), BATCH):
                found = [each for each in map(recognise_key, keys) if each is not None]
                groups = [values_of(name, form) for name, form, _ in found]
                lengths = self._each("STRLEN", chain(*groups))
                for (name, form, known), group in zip(found, groups, strict=True):
                    sizes = list(islice(lengths, len(group)))
                    if None not in sizes:
                        yield Entry(name, form, sum(sizes)), known
                    else:
                        yield Entry(name, form, 0), None

    def delete(self, entries: Iterable[Entry]) -> None:
        with self._failing("delete from"):
            for batch in batched(entries, BATCH):
                self._run(
                    ("UNLINK", key) for each in batch for key in values_of(each.name, each.form)
                )

    def copy_form(self, source: Entry, name: str) -> str:
        return source.form and usual_form(name)

    def copy(self, moves: Sequence[tuple[Entry, str]]) -> list[CopyOutcome]:
        jobs = [
            (values_of(source.name, source.form), values_of(name, self.copy_form(source, name)))
            for source, name in moves
        ]
        largest = max((source.size for source, _ in moves), default=0)
        size = max(_MOST_BYTES_AT_ONCE // (largest + 1), 1)
        copy = self._relay if self._is_cluster else self._copy_in_server
        with self._failing("write to"):
            return [outcome for batch in batched(jobs, size) for outcome in copy(batch)]

    def _copy_in_server(self, jobs: list[_Job]) -> list[CopyOutcome]:
        keys = [key for old, new in jobs for key in old + new]
        shapes = "".join([f"{len(old)}{len(new)}" for old, new in jobs])
        replies = self._client.eval(_COPY_SCRIPT, len(keys), *keys, shapes)
        return [_OUTCOMES[reply] for reply in replies]

    def _relay(self, jobs: list[_Job]) -> list[CopyOutcome]:
        """In a cluster the two names lie in different slots, which no server command can span."""
        replies = self._run(
            command
            for old, new in jobs
            for command in (
                ("PTTL", old[-1]),
                *(("GET", key) for key in old),
                *(("EXISTS", key) for key in new),
            )
        )
        outcomes: list[CopyOutcome] = []
        bodies = []
        headers = []
        for old, new in jobs:
            left, *parts = islice(replies, 1 + len(old))
            is_taken = sum(islice(replies, len(new))) == len(new)
            outcomes.append("gone" if None in parts else "exists" if is_taken else "copied")
            if outcomes[-1] == "copied":
                expiry = ("PX", left) if left > 0 else ()
                if len(new) == 1:
                    bodies.append(("SET", new[0], b"".join(parts), "NX", *expiry))
                else:
                    bodies.append(("SET", new[1], parts[1], *expiry))
                    headers.append(("SET", new[0], parts[0], *expiry))
        self._run(bodies)
        self._run(headers)  # last, because LMCache takes a header to mean that the entry is there
        return outcomes

    def record_names(self) -> list[str]:
        with self._failing("read"):
            return sorted(map(_text, self._client.hkeys(RECORDS)))

    def read_record(self, name: str) -> bytes | None:
        with self._failing("read"):
            content: bytes | None = self._client.hget(RECORDS, name)
        return content

    def write_record(self, name: str, content: bytes | None) -> None:
        with self._failing("write to"):
            if content is None:
                self._client.hdel(RECORDS, name)
            else:
                self._client.hset(RECORDS, name, content)

    @contextmanager
    def lock(self) -> Iterator[Callable[[], None]]:
        # The lock is a subscription: it ends with its connection, so a killed runner leaves no
        # lease to wait out, and no eviction policy can drop it.
        shared = f"keyengine:lock:{self._database}"
        own = f"{shared}:{secrets.token_hex(8)}"
        with self._failing("lock"):
            node = self._client
            if self._is_cluster:
                node = node.get_redis_connection(node.get_node_from_key(RECORDS))
            subscription = node.pubsub()

        def check() -> None:
            with self._failing("lock"):
                (_, runners), (_, ours) = node.pubsub_numsub(shared, own)
            if not ours:
                raise StoreError(f"the store {self.url} restarted and the lock is lost; run again")
            if runners > 1 and not is_held:
                raise self._locked_error()

        try:
            with self._failing("lock"):
                subscription.subscribe(shared, own)
                for _ in (shared, own):
                    subscription.get_message(timeout=self._options["socket_timeout"])
            is_held = False
            check()
            is_held = True  # from here on, a second subscriber is a runner being turned away
            yield check
        finally:
            subscription.close()
