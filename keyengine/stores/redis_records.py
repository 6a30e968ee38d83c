"""A Redis store's records, and the lock under which they change.

All records are fields of one hash, so eviction takes all of them or none, and never leaves a
journal with a hole.
"""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import redis

from keyengine.errors import StoreError
from keyengine.stores.erasures import ERASED
from keyengine.stores.redis_link import RedisLink, is_out_of_memory, text
from keyengine.stores.redis_names import RECORDS

_OF_A_PREFIX = "key_prefix="
# A full Redis lets a script go on writing once it has begun with a command that frees memory.
_WRITE_WHEN_FULL = """
redis.call('HDEL', KEYS[1], ARGV[1])
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
"""


class RedisRecords:
    def __init__(self, link: RedisLink) -> None:
        self._link = link
        self._client = link.client
        prefix = link.address.key_prefix
        self._own = f"{_OF_A_PREFIX}{prefix}@" if prefix else ""
        self._under_lock: set[str] | None = None  # the fields that must be there

    def _field(self, name: str) -> str:
        # An erasure holds under every key_prefix.
        return name if name.startswith(ERASED) else self._own + name

    def names(self) -> list[str]:
        with self._link.failing("read"):
            fields = set(map(text, self._client.hkeys(RECORDS)))
            self._check_kept()
        names = {field.removeprefix(self._own) for field in fields}
        return sorted(
            name
            for name in names
            if self._field(name) in fields and not name.startswith(_OF_A_PREFIX)
        )

    def read(self, name: str) -> bytes | None:
        with self._link.failing("read"):
            content: bytes | None = self._client.hget(RECORDS, self._field(name))
            if content is None:
                self._check_kept()
        return content

    def write(self, name: str, content: bytes | None) -> None:
        field = self._field(name)
        with self._link.failing("write to"):
            self._check_kept()
            if content is None:
                self._client.hdel(RECORDS, field)
                if self._under_lock is not None:
                    self._under_lock.discard(field)
                return
            self._set(field, content)
            if self._under_lock is not None:
                self._under_lock.add(field)
            self._check_kept()

    def _set(self, field: str, content: bytes) -> None:
        try:
            self._client.hset(RECORDS, field, content)
        except redis.ResponseError as error:
            if not is_out_of_memory(error):
                raise
            # Rollback, prune and erase all write a record before they free any memory.
            self._client.eval(_WRITE_WHEN_FULL, 1, RECORDS, field, content)

    def _check_kept(self) -> None:
        if self._under_lock and self._client.hlen(RECORDS) < len(self._under_lock):
            raise StoreError(
                f"the key {RECORDS} of the store {self._link.address.shown} was evicted or deleted "
                "during this run, and with it the migration's journal and the list of erased "
                "tenants. Set a maxmemory-policy of noeviction or volatile-*. Then repeat each "
                "erasure, and remove what was promoted with `keyengine store erase --namespace`",
                reason="records_lost",
            )

    @contextmanager
    def lock(self, locked_error: StoreError) -> Iterator[Callable[[], None]]:
        # The lock is a subscription: it ends with its connection, so a killed runner leaves no
        # lease to wait out, and no eviction policy can drop it.
        link = self._link
        shared = f"keyengine:lock:{link.database}"
        own = f"{shared}:{secrets.token_hex(8)}"
        with link.failing("lock"):
            node = self._client
            if link.is_cluster:
                node = node.get_redis_connection(node.get_node_from_key(RECORDS))
            subscription = node.pubsub()

        def count_runners() -> int:
            with link.failing("lock"):
                (_, runners), (_, ours) = node.pubsub_numsub(shared, own)
            if not ours:
                raise StoreError(
                    f"the store {link.address.shown} restarted and the lock is lost; run again"
                )
            return int(runners)

        def check() -> None:
            count_runners()  # a second subscriber is now a runner being turned away
            with link.failing("read"):
                self._check_kept()

        try:
            with link.failing("lock"):
                _subscribe(subscription, [shared, own], link.timeout)
            if count_runners() > 1:
                raise locked_error
            with link.failing("read"):
                self._under_lock = set(map(text, self._client.hkeys(RECORDS)))
            try:
                yield check
            finally:
                self._under_lock = None
        finally:
            subscription.close()


def _subscribe(subscription: redis.client.PubSub, channels: list[str], timeout: float) -> None:
    try:
        subscription.subscribe(*channels)
        for _ in channels:
            subscription.get_message(timeout=timeout)
    except redis.exceptions.NoPermissionError as error:
        raise redis.ResponseError(f"{error}; grant it +subscribe and &keyengine:*") from None
