"""A client's connections. Threads can share it, and a forked child starts with none."""

import os
import threading

import zmq

from keyengine.errors import ConfigError
from keyengine.wire.connection import Connection
from keyengine.wire.curve import KeyPair
from keyengine.wire.errors import UnavailableError


class Pool:
    def __init__(self, endpoint: str, curve: tuple[KeyPair, bytes] | None) -> None:
        self._endpoint = endpoint
        self._curve = curve
        self._is_closed = False
        self._start_afresh()

    def take(self) -> Connection:
        with self._own_lock():
            if self._is_closed:
                raise ConfigError("the client is closed; make a new one", reason="closed")
            connection = self._idle.pop() if self._idle else self._connect()
            self._in_use += 1
            return connection

    def give_back(self, connection: Connection, *, is_reusable: bool) -> None:
        with self._lock:
            self._in_use -= 1
            if is_reusable and not self._is_closed:
                self._idle.append(connection)
            else:
                connection.close()
                self._end_context_if_unused()

    def close(self) -> None:
        with self._own_lock():
            self._is_closed = True
            while self._idle:
                self._idle.pop().close()
            self._end_context_if_unused()

    def _own_lock(self) -> threading.Lock:
        if self._process != os.getpid():
            self._start_afresh()  # ZMQ's threads do not survive a fork
        return self._lock

    def _start_afresh(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._context: zmq.Context[zmq.Socket[bytes]] | None = None
        self._idle: list[Connection] = []
        self._in_use = 0

    def _connect(self) -> Connection:
        try:
            if self._context is None:
                self._context = zmq.Context()
            return Connection(self._context, self._endpoint, self._curve)
        except zmq.ZMQError as error:
            raise UnavailableError(
                f"cannot open a socket: {error.strerror}", reason="no_socket"
            ) from None

    def _end_context_if_unused(self) -> None:
        if self._is_closed and not self._in_use and self._context is not None:
            self._context.term()
            self._context = None
