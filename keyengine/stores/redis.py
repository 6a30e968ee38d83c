"""A store in Redis or Valkey, single node or Cluster. Every batch is one pipeline."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

import redis
import xxhash
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException
from redis.retry import Retry

from keyengine.batches import batched
from keyengine.errors import StoreError
from keyengine.schema.lmcache_names import is_mp_name
from keyengine.schema.targets import StoredName, read_name
from keyengine.stores.base import CopyOutcome, Entry, Store, check_name

_PAIR = "pair"
_HEADER, _BODY = "metadata", "kv_bytes"
_RECORDS = "keyengine:records"
_BATCH = 1000
_VERSION_BYTES = 64
_MOST_BYTES_IN_FLIGHT = 64 << 20
_OUTCOMES: tuple[CopyOutcome, ...] = ("gone", "exists", "copied")

# KEYS are ARGV[1] source values, then the target's. The reply indexes _OUTCOMES.
_COPY_SCRIPT = """
local sources = tonumber(ARGV[1])
local targets = #KEYS - sources
if redis.call('EXISTS', unpack(KEYS, 1, sources)) < sources then return 0 end
if redis.call('EXISTS', unpack(KEYS, sources + 1)) == targets then return 1 end
if sources == targets then
    for i = 1, sources do redis.call('COPY', KEYS[i], KEYS[sources + i], 'REPLACE') end
else
    redis.call('SET', KEYS[3], redis.call('GET', KEYS[1]) .. redis.call('GET', KEYS[2]))
    local left = redis.call('PTTL', KEYS[2])
    if left > 0 then redis.call('PEXPIRE', KEYS[3], left) end
end
return 2
"""


def _values(name: str, form: str) -> tuple[str, ...]:
    return (name + _HEADER, name + _BODY) if form == _PAIR else (name,)


def _usual_form(name: str) -> str:
    """LMCache's Redis connector keeps a pair. Its RESP and Valkey connectors keep one value."""
    return _PAIR if "@" in name and not is_mp_name(name) else ""


def _text(key: bytes) -> str:
    return key.decode(errors="surrogateescape")


class RedisStore(Store):
    def __init__(self, url: str, *, timeout: float = 30.0) -> None:
        self.url = "redis://"
        # One retry covers a pooled connection that a restart has closed.
        self._options: dict[str, Any] = {
            "socket_timeout": timeout,
            "socket_connect_timeout": min(timeout, 5.0),
            "retry": Retry(NoBackoff(), 1),
            "encoding_errors": "surrogateescape",
        }
        with self._failing("open"):
            parts = urlsplit(url)
            self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
            self._client: Any = redis.Redis.from_url(url, **self._options)
            self._database = self._client.get_connection_kwargs().get("db", 0)
            self._is_cluster = bool(self._client.info("cluster").get("cluster_enabled"))
            if self._is_cluster:
                self._client.close()
                self._client = redis.RedisCluster.from_url(url, **self._options)

    @contextmanager
    def _failing(self, action: str) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, RedisClusterException, OSError, ValueError, TypeError) as error:
            # A pipeline's error quotes the command, and LMCache's names can hold a salt.
            cause = str(error).rpartition("caused error: ")[2]
            raise StoreError(f"cannot {action} the store {self.url}: {cause}") from error

    def _run(self, commands: Iterable[tuple[Any, ...]], *, strict: bool = True) -> Iterator[Any]:
        pipeline = self._client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        replies: list[Any] = pipeline.execute(raise_on_error=strict)
        return iter(replies)

    def _in_any_form(
        self, names: Sequence[str], ask: Callable[[Sequence[str], Sequence[str]], list[Any]]
    ) -> list[Any]:
        forms = list(map(_usual_form, names))
        found = ask(names, forms)
        again = [index for index, form in enumerate(forms) if form and not found[index]]
        for index, answer in zip(
            again, ask([names[i] for i in again], [""] * len(again)), strict=True
        ):
            found[index] = answer
        return found

    def contains(self, names: Sequence[str]) -> list[bool]:
        with self._failing("read"):
            return self._in_any_form(names, self._contains)

    def _contains(self, names: Sequence[str], forms: Sequence[str]) -> list[bool]:
        groups = list(map(_values, names, forms))
        replies = self._run(("EXISTS", key) for group in groups for key in group)
        return [sum(islice(replies, len(group))) == len(group) for group in groups]

    def find(self, names: Sequence[str], forms: Sequence[str] | None = None) -> list[Entry | None]:
        with self._failing("read"):
            return (
                self._in_any_form(names, self._find) if forms is None else self._find(names, forms)
            )

    def _find(self, names: Sequence[str], forms: Sequence[str]) -> list[Entry | None]:
        groups = list(map(_values, names, forms))
        lengths = self._run(("STRLEN", key) for group in groups for key in group)
        sizes = [list(islice(lengths, len(group))) for group in groups]
        # An empty value and a missing one have the same length; neither holds KV.
        whole = [index for index, parts in enumerate(sizes) if all(parts)]
        # Redis keeps no time of writing, so an entry's last bytes stand for its version.
        tails = self._run(
            ("GETRANGE", key, -_VERSION_BYTES, -1)
            for index in whole
            for key in _holding_tail(groups[index], sizes[index])
        )
        found: list[Entry | None] = [None] * len(names)
        for index in whole:
            tail = b"".join(islice(tails, len(_holding_tail(groups[index], sizes[index]))))
            size = sum(sizes[index])
            version = f"{size}:{xxhash.xxh3_64_hexdigest(tail[-_VERSION_BYTES:])}"
            found[index] = Entry(names[index], forms[index], size, None, version)
        return found

    def read(self, entry: Entry) -> bytes | None:
        with self._failing("read"):
            parts = list(self._run(("GET", key) for key in _values(entry.name, entry.form)))
        return None if None in parts else b"".join(parts)

    def put(self, name: str, payload: bytes) -> None:
        check_name(name)
        with self._failing("write to"):
            self._client.set(name, payload)

    def scan(self) -> Iterator[tuple[Entry, StoredName | None]]:
        with self._failing("list"):
            for keys in batched(map(_text, self._client.scan_iter(count=_BATCH)), _BATCH):
                found = [each for each in map(_recognise, keys) if each is not None]
                groups = [_values(name, form) for name, form, _ in found]
                lengths = self._run((("STRLEN", key) for g in groups for key in g), strict=False)
                for (name, form, known), group in zip(found, groups, strict=True):
                    sizes = list(islice(lengths, len(group)))
                    for size in sizes:
                        if isinstance(size, Exception) and "WRONGTYPE" not in str(size):
                            raise size
                    if all(isinstance(size, int) for size in sizes):
                        yield Entry(name, form, sum(sizes)), known
                    else:
                        yield Entry(name, form, 0), None

    def delete(self, entries: Iterable[Entry]) -> None:
        with self._failing("delete from"):
            for batch in batched(entries, _BATCH):
                self._run(
                    ("UNLINK", key) for each in batch for key in _values(each.name, each.form)
                )

    def copy_form(self, source: Entry, name: str) -> str:
        return source.form and _usual_form(name)

    def copy(self, moves: Sequence[tuple[Entry, str]]) -> list[CopyOutcome]:
        jobs = [
            (_values(source.name, source.form), _values(name, self.copy_form(source, name)))
            for source, name in moves
        ]
        with self._failing("write to"):
            if not self._is_cluster:
                script = self._client.script_load(_COPY_SCRIPT)
                replies = self._run(
                    ("EVALSHA", script, len(old + new), *old, *new, len(old)) for old, new in jobs
                )
                return [_OUTCOMES[reply] for reply in replies]
            # The two names lie in different slots, which no server-side command can span.
            largest = max((source.size for source, _ in moves), default=0)
            size = max(_MOST_BYTES_IN_FLIGHT // (largest + 1), 1)
            return [outcome for batch in batched(jobs, size) for outcome in self._relay(batch)]

    def _relay(self, jobs: list[tuple[tuple[str, ...], tuple[str, ...]]]) -> list[CopyOutcome]:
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
        bodies, headers = [], []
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
            return sorted(map(_text, self._client.hkeys(_RECORDS)))

    def read_record(self, name: str) -> bytes | None:
        with self._failing("read"):
            content: bytes | None = self._client.hget(_RECORDS, name)
        return content

    def write_record(self, name: str, content: bytes | None) -> None:
        with self._failing("write to"):
            if content is None:
                self._client.hdel(_RECORDS, name)
            else:
                self._client.hset(_RECORDS, name, content)

    @contextmanager
    def lock(self) -> Iterator[Callable[[], None]]:
        # The lock is a subscription: it ends with its connection, so a killed runner leaves no
        # lease to wait out, and no eviction policy can drop it.
        shared = f"keyengine:lock:{self._database}"
        own = f"{shared}:{secrets.token_hex(8)}"
        with self._failing("lock"):
            node = self._client
            if self._is_cluster:
                node = node.get_redis_connection(node.get_node_from_key(_RECORDS))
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

    def close(self) -> None:
        self._client.close()


def _holding_tail(keys: tuple[str, ...], sizes: list[int]) -> tuple[str, ...]:
    return keys[-1:] if sizes[-1] >= _VERSION_BYTES else keys


def _recognise(key: str) -> tuple[str, str, StoredName | None] | None:
    """The name and form of the entry that `key` stands for; None if another key stands for it."""
    if key == _RECORDS:
        return None
    name, part = key[: -len(_BODY)], key[-len(_BODY) :]
    if part in (_HEADER, _BODY) and _usual_form(name) and (known := read_name(name)):
        return (name, _PAIR, known) if part == _BODY else None
    return key, "", read_name(key)
