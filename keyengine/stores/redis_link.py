"""The connection to Redis or Valkey, single node or Cluster. Its errors hold no secret."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException
from redis.retry import Retry

from keyengine.errors import StoreError
from keyengine.stores.redis_url import parse_redis_url

_LARGE_VALUE = 6000
# Some errors quote a command's arguments or its key, and LMCache's names can hold a salt.
_QUOTED = re.compile(r"(?s).*caused error: |,? with args beginning.*|(?<=access the )'.*' (?=key)")


def raw(key: str) -> bytes:
    """The cluster client finds a key's slot with an encoder that ignores `encoding_errors`."""
    return key.encode(errors="surrogateescape")


def text(key: bytes) -> str:
    return key.decode(errors="surrogateescape")


def is_out_of_memory(error: Exception) -> bool:
    return "used memory > 'maxmemory'" in str(error)


class _Packer:
    """redis-py's own packer copies its buffer for each argument, and a batch has thousands."""

    def pack(self, command: str | bytes, *arguments: Any) -> list[bytes]:
        words = (raw(command) if isinstance(command, str) else command).split()
        words += [each if type(each) is bytes else _encoded(each) for each in arguments]
        count = b"*%d\r\n" % len(words)
        if max(map(len, words)) < _LARGE_VALUE:
            return [count + b"".join([b"$%d\r\n%b\r\n" % (len(word), word) for word in words])]
        pieces = [count]
        for word in words:
            pieces[-1] += b"$%d\r\n" % len(word)
            pieces += [word, b"\r\n"]
        return pieces


def _encoded(argument: Any) -> bytes:
    is_buffer = isinstance(argument, bytes | bytearray | memoryview)
    return bytes(argument) if is_buffer else raw(str(argument))


class RedisLink:
    def __init__(self, url: str, timeout: float) -> None:
        self.address = parse_redis_url(url)
        self.timeout = timeout
        options: dict[str, Any] = {
            "socket_timeout": timeout,
            "socket_connect_timeout": min(timeout, 5.0),
            # One retry covers a pooled connection that a restart has closed.
            "retry": Retry(NoBackoff(), 1),
            "encoding_errors": "surrogateescape",
        }
        with self.failing("open"):
            client_url = self.address.client_url
            self.client: Any = redis.Redis.from_url(client_url, command_packer=_Packer(), **options)
            self.database = self.client.get_connection_kwargs().get("db", 0)
            self.is_cluster = self._says_cluster()
            if self.is_cluster:
                self.client.close()
                self.client = redis.RedisCluster.from_url(client_url, **options)

    def _says_cluster(self) -> bool:
        """Every user may send HELLO, but INFO counts as dangerous. Some proxies know only INFO."""
        with suppress(redis.ResponseError):
            hello = self.client.execute_command("HELLO")
            if not isinstance(hello, dict):
                hello = dict(zip(hello[::2], hello[1::2], strict=True))
            return hello.get(b"mode", hello.get("mode")) in (b"cluster", "cluster")
        return bool(self.client.info("cluster").get("cluster_enabled"))

    @contextmanager
    def failing(self, action: str) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, RedisClusterException, OSError, ValueError, TypeError) as error:
            cause = _QUOTED.sub("", str(error))
            for secret in self.address.secrets:
                cause = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", cause)
            raise StoreError(
                f"cannot {action} the store {self.address.shown}: {cause}",
                reason="store_full" if is_out_of_memory(error) else None,
            ) from (error if cause == str(error) else None)

    def run(self, commands: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        """One round trip to each node. A key of another type than the command's gives None."""
        pipeline = self.client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        replies = pipeline.execute(raise_on_error=False)
        for reply in replies:
            if isinstance(reply, Exception) and "WRONGTYPE" not in str(reply):
                raise reply
        return iter([None if isinstance(reply, Exception) else reply for reply in replies])

    def primaries(self) -> list[Any]:
        if not self.is_cluster:
            return [self.client]
        return list(map(self.client.get_redis_connection, self.client.get_primaries()))
