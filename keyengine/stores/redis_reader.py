"""Finds and reads the entries of Redis or Valkey. A batch of names is one round trip."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any
from urllib.parse import urlsplit

import redis
import xxhash
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException
from redis.retry import Retry

from keyengine._util.batches import batched
from keyengine.errors import StoreError
from keyengine.stores.reader import Entry, StoreReader
from keyengine.stores.redis_names import usual_form, values_of, without_part

BATCH = 1000
_VERSION_BYTES = 64

# redis-py spends several times longer on a command than the server does. So a single node, where
# one script may touch any keys, gets a whole batch as one command.
_EACH_SCRIPT = """
local replies = {}
for i, key in ipairs(KEYS) do replies[i] = redis.pcall(ARGV[1], key, unpack(ARGV, 2)) end
return replies
"""


def _raw(key: str) -> bytes:
    """The cluster client finds a key's slot with an encoder that ignores `encoding_errors`."""
    return key.encode(errors="surrogateescape")


class RedisReader(StoreReader):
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
        for batch in batched(keys, 2 * BATCH):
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

    def close(self) -> None:
        self._client.close()


def _holding_tail(keys: tuple[str, ...], sizes: list[int]) -> tuple[str, ...]:
    return keys[-1:] if sizes[-1] >= _VERSION_BYTES else keys
