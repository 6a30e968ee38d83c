"""A store in Redis or Valkey, single node or Cluster. A batch of names is one round trip."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, TypeAlias
from urllib.parse import urlsplit

import redis
import xxhash
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException
from redis.retry import Retry

from keyengine.batches import batched
from keyengine.errors import StoreError
from keyengine.schema.targets import StoredName
from keyengine.stores.base import CopyOutcome, Entry, Store, check_name
from keyengine.stores.redis_names import RECORDS, recognise_key, usual_form, values_of, without_part

_BATCH = 1000
_VERSION_BYTES = 64
_MOST_BYTES_AT_ONCE = 32 << 20  # bounds our memory, and how long a copy holds up other clients
_OUTCOMES: tuple[CopyOutcome, ...] = ("gone", "exists", "copied")

# redis-py spends several times longer on a command than the server does. So a single node, where
# one script may touch any keys, gets a whole batch as one command.
_EACH_SCRIPT = """
local replies = {}
for i, key in ipairs(KEYS) do replies[i] = redis.pcall(ARGV[1], key, unpack(ARGV, 2)) end
return replies
"""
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


def _raw(key: str) -> bytes:
    """The cluster client finds a key's slot with an encoder that ignores `encoding_errors`."""
    return key.encode(errors="surrogateescape")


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

    def _each(self, command: str, keys: Iterable[str], *arguments: int) -> Iterator[Any]:
        """Run a read on each key. A key of another type than a string gives None."""
        for batch in batched(keys, 2 * _BATCH):
            replies = (
                self._run(((command, _raw(key), *arguments) for key in batch), strict=False)
                if self._is_cluster
                else self._client.eval(_EACH_SCRIPT, len(batch), *batch, command, *arguments)
            )
            for reply in replies:
                if isinstance(reply, Exception) and "WRONGTYPE" not in str(reply):
                    raise reply
                yield None if isinstance(reply, Exception) else reply

    def _in_any_form(
        self, names: Sequence[str], ask: Callable[[Sequence[str], Sequence[str]], list[Any]]
    ) -> list[Any]:
        forms = list(map(usual_form, names))
        found = ask(names, forms)
        # As one value, a name that ends like half of a pair would find another entry's half.
        again = [
            index
            for index, name in enumerate(names)
            if forms[index] and not found[index] and without_part(name) == name
        ]
        for index, answer in zip(
            again, ask([names[i] for i in again], [""] * len(again)), strict=True
        ):
            found[index] = answer
        return found

    def contains(self, names: Sequence[str]) -> list[bool]:
        with self._failing("read"):
            return self._in_any_form(names, self._contains)

    def _contains(self, names: Sequence[str], forms: Sequence[str]) -> list[bool]:
        groups = list(map(values_of, names, forms))
        replies = self._each("EXISTS", chain(*groups))
        return [sum(islice(replies, len(group))) == len(group) for group in groups]

    def find(self, names: Sequence[str], forms: Sequence[str] | None = None) -> list[Entry | None]:
        with self._failing("read"):
            return (
                self._in_any_form(names, self._find) if forms is None else self._find(names, forms)
            )

    def _find(self, names: Sequence[str], forms: Sequence[str]) -> list[Entry | None]:
        groups = list(map(values_of, names, forms))
        lengths = self._each("STRLEN", chain(*groups))
        sizes = [list(islice(lengths, len(group))) for group in groups]
        # An empty value and a missing one have the same length; neither holds KV.
        whole = [index for index, parts in enumerate(sizes) if all(parts)]
        # Redis keeps no time of writing, so an entry's last bytes stand for its version.
        ends = (_holding_tail(groups[index], sizes[index]) for index in whole)
        tails = self._each("GETRANGE", chain(*ends), -_VERSION_BYTES, -1)
        found: list[Entry | None] = [None] * len(names)
        for index in whole:
            tail = b"".join(islice(tails, len(_holding_tail(groups[index], sizes[index]))))
            size = sum(sizes[index])
            version = f"{size}:{xxhash.xxh3_64_hexdigest(tail[-_VERSION_BYTES:])}"
            found[index] = Entry(names[index], forms[index], size, None, version)
        return found

    def read(self, entry: Entry) -> bytes | None:
        with self._failing("read"):
            parts = list(self._run(("GET", key) for key in values_of(entry.name, entry.form)))
        return None if None in parts else b"".join(parts)

    def put(self, name: str, payload: bytes) -> None:
        check_name(name)
        with self._failing("write to"):
            self._client.set(name, payload)

    def scan(self) -> Iterator[tuple[Entry, StoredName | None]]:
        with self._failing("list"):
            for keys in batched(map(_text, self._client.scan_iter(count=_BATCH)), _BATCH):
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
            for batch in batched(entries, _BATCH):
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

    def close(self) -> None:
        self._client.close()


def _holding_tail(keys: tuple[str, ...], sizes: list[int]) -> tuple[str, ...]:
    return keys[-1:] if sizes[-1] >= _VERSION_BYTES else keys
