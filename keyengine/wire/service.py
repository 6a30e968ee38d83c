"""The lookup service as one object: its handler, its socket, its keys and its metrics."""

import os
import signal
from collections.abc import Collection
from contextlib import ExitStack
from typing import Self

from keyengine.adapters.common.published import ConfigFollower
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError, quote
from keyengine.stores import StoreReader
from keyengine.stores.directory_reader import DirectoryReader
from keyengine.wire import curve
from keyengine.wire.endpoints import check_endpoint, default_endpoint
from keyengine.wire.messages import DEFAULT_MESSAGE_LIMIT

REMOTE_STORE_THREADS = 8


class LookupServer:
    """Answers clients from `store`, as `keyengine serve` does. It listens from when it is built.

    With a `PublishedConfig` as its engine, it follows that engine's weights.
    `key` is the file of the server's secret key, and `allow_clients` are files or folders of
    public keys. `metrics` is a (host, port) for Prometheus. The store stays the caller's to close.
    """

    def __init__(
        self,
        engine: KeyEngine | ConfigFollower,
        store: StoreReader,
        bind: str | None = None,
        *,
        key: str | os.PathLike[str] | None = None,
        allow_clients: Collection[str | os.PathLike[str]] = (),
        insecure: bool = False,
        metrics: tuple[str, int] | None = None,
        max_message_bytes: int = DEFAULT_MESSAGE_LIMIT,
        threads: int | None = None,
    ) -> None:
        # A program that is only a client need not load these.
        from keyengine.wire.handler import Handler
        from keyengine.wire.server import Server

        if not isinstance(store, StoreReader):
            raise ConfigError(f"the store is {quote(store)}; pass open_store(url)")
        if isinstance(allow_clients, str | os.PathLike):
            raise ConfigError("allow_clients is one path; pass a list of them")
        if threads is None:
            # A local directory answers in less time than a change of thread takes.
            threads = 0 if isinstance(store, DirectoryReader) else REMOTE_STORE_THREADS
        if threads < 0 or max_message_bytes < 1:
            raise ConfigError("threads must be 0 or more, and max_message_bytes 1 or more")
        endpoint = default_endpoint() if bind is None else bind
        check_endpoint(endpoint, has_curve=key is not None, insecure=insecure)
        pair = None if key is None else curve.read_pair(key)
        allowed = curve.read_allowed(allow_clients)
        if allow_clients and not allowed:
            raise ConfigError("--allow-client names no *.key file; `keyengine keygen` makes one")
        handler = Handler(engine, store, max_message_bytes=max_message_bytes)
        with ExitStack() as stack:
            if metrics is not None:
                stack.enter_context(handler.metrics.served(*metrics))
            self._server = Server(
                handler,
                endpoint,
                threads=threads,
                key=pair,
                allowed_clients=allowed,
                insecure=insecure,
            )
            stack.enter_context(self._server)
            self._resources = stack.pop_all()

    @property
    def endpoint(self) -> str:
        """Where clients connect. A port of `*` is filled in."""
        return self._server.endpoint

    def run(self) -> None:
        """Answer calls until `stop`, then finish those that have begun."""
        self._server.run()

    def stop(self) -> None:
        """Make `run` return. Any thread may call it."""
        self._server.stop()

    def stop_on(self, signals: Collection[signal.Signals]) -> None:
        """Stop at any of these signals. Only the main thread may call it."""
        self._server.stop_on(signals)

    def close(self) -> None:
        """Release the socket and the metrics port, once `run` has returned."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
