"""Puts a handler behind a ROUTER socket. No client can make it wait, or end it."""

import os
import signal
import socket
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import Self

import zmq
from zmq.auth.thread import ThreadAuthenticator

from keyengine.errors import ConfigError
from keyengine.wire import endpoints
from keyengine.wire.curve import KeyPair
from keyengine.wire.frames import receive_frames, send_frames
from keyengine.wire.handler import Handler
from keyengine.wire.metrics import Metrics
from keyengine.wire.workers import Job, Workers, turned_away

# For each connection. Unread calls push back on the client; replies past the cap are dropped.
_MOST_UNREAD_CALLS = 8
_MOST_UNSENT_REPLIES = 128
_GRACE_SECONDS = 3.0
_LINGER_MILLISECONDS = 500
_KEEPALIVE_SECONDS = 60
_DOMAIN = "keyengine"


class _AllowList:
    def __init__(self, keys: Collection[bytes], metrics: Metrics) -> None:
        self._keys = keys
        self._metrics = metrics

    def callback(self, domain: str, key: bytes) -> bool:
        if key not in self._keys:
            self._metrics.refused("denied")
        return key in self._keys


class Server:
    """Listens from when it is built. With no `threads`, the store is asked in the socket's own."""

    def __init__(
        self,
        handler: Handler,
        endpoint: str,
        *,
        threads: int = 0,
        key: KeyPair | None = None,
        allowed_clients: Collection[bytes] = (),
        insecure: bool = False,
    ) -> None:
        if (key is None) != (not allowed_clients):
            raise ConfigError(
                "CURVE needs both the server's secret key (--key) and the public key of at least "
                "one client (--allow-client)"
            )
        endpoint = endpoints.check_endpoint(endpoint, has_curve=key is not None, insecure=insecure)
        self._handler = handler
        self._is_stopping = False
        with ExitStack() as stack:
            self._alarm, self._bell = map(stack.enter_context, socket.socketpair())
            self._bell.setblocking(False)
            context = zmq.Context()
            stack.callback(context.term)
            if key is not None:
                # It outlives the socket, since without it ZMQ lets every key in.
                authenticator = ThreadAuthenticator(context)
                authenticator.start()
                stack.callback(authenticator.stop)
                allow_list = _AllowList(allowed_clients, handler.metrics)
                authenticator.configure_curve_callback(_DOMAIN, allow_list)
            self._socket = stack.enter_context(context.socket(zmq.ROUTER))
            self._configure(key)
            self.endpoint = self._bind(endpoint, stack)
            self._workers = Workers(handler, threads, self._wake) if threads else None
            if self._workers is not None:
                stack.callback(self._workers.stop)
            self._resources = stack.pop_all()

    def _configure(self, key: KeyPair | None) -> None:
        router = self._socket
        router.linger = _LINGER_MILLISECONDS
        router.rcvhwm = _MOST_UNREAD_CALLS
        router.sndhwm = _MOST_UNSENT_REPLIES
        # ZMQ hangs up on a larger frame unread. Up to this size a call gets a typed refusal.
        router.maxmsgsize = 2 * self._handler.max_message_bytes
        router.router_mandatory = True  # so that a dropped reply can be counted
        router.backlog = socket.SOMAXCONN
        router.tcp_keepalive = 1
        router.tcp_keepalive_idle = _KEEPALIVE_SECONDS
        if key is not None:
            router.curve_publickey, router.curve_secretkey = key
            router.curve_server = True
            router.zap_domain = _DOMAIN.encode()

    def _bind(self, endpoint: str, stack: ExitStack) -> str:
        try:
            if endpoint.startswith(endpoints.IPC):
                path = endpoint.removeprefix(endpoints.IPC)
                self._socket.use_fd = endpoints.listen_privately(path).detach()
                stack.callback(_unlink_if_same, os.path.abspath(path), os.stat(path))
            self._socket.ipv6 = endpoint.startswith("tcp://[")
            self._socket.bind(endpoint)
        except (OSError, zmq.ZMQError) as error:
            raise ConfigError(
                f"cannot listen on {endpoint}: {os.strerror(error.errno or 0)}; choose another "
                "endpoint"
            ) from None
        return self._socket.get_string(zmq.LAST_ENDPOINT)

    def run(self) -> None:
        """Answer calls until `stop` or a signal of `stop_on`, then finish those that have begun."""
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._alarm.fileno(), zmq.POLLIN)
        while not self._is_stopping:
            for ready, _ in poller.poll():
                if ready is self._socket:
                    self._accept(receive_frames(self._socket))
                else:
                    self._send_finished()
        poller.unregister(self._socket)
        deadline = time.monotonic() + _GRACE_SECONDS
        while self._workers and self._workers.waiting and (left := deadline - time.monotonic()) > 0:
            if poller.poll(int(left * 1000) + 1):
                self._send_finished()

    def stop_on(self, signals: Collection[signal.Signals]) -> None:
        # Python runs a handler only once the poll returns, which a signal alone does not ensure.
        earlier = signal.set_wakeup_fd(self._bell.fileno(), warn_on_full_buffer=False)
        self._resources.callback(signal.set_wakeup_fd, earlier)
        for number in signals:
            signal.signal(number, lambda *_: self.stop())

    def stop(self) -> None:
        self._is_stopping = True
        self._wake()

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _accept(self, frames: list[bytes]) -> None:
        # A REQ socket puts an empty frame first, and expects it back.
        split = 2 if len(frames) > 2 and not frames[1] else 1
        envelope = frames[:split]
        received = self._handler.read(frames[split:])
        if self._workers is not None and received.needs_store:
            if self._workers.submit(Job(envelope, received, len(frames[-1]))):
                return
            received = turned_away(received)
        self._send(envelope + self._handler.answer(received))

    def _send_finished(self) -> None:
        self._alarm.recv(4096)
        for frames in self._workers.replies() if self._workers else ():
            self._send(frames)

    def _send(self, frames: list[bytes]) -> None:
        try:
            send_frames(self._socket, frames)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            self._handler.metrics.dropped_replies.inc()

    def _wake(self) -> None:
        with suppress(OSError):  # it is ringing already, or the server has closed
            self._bell.send(b"\0")


def _unlink_if_same(path: str, ours: os.stat_result) -> None:
    with suppress(OSError):
        if os.path.samestat(os.stat(path), ours):
            os.unlink(path)
