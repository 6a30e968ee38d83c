"""One attempt to reach a server. It carries one call at a time, and is never repaired."""

import itertools
from collections.abc import Sequence

import zmq

from keyengine.errors import ConfigError
from keyengine.wire.curve import KeyPair
from keyengine.wire.frames import has_message, receive_frames, send_frames

_DENIALS = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_LOSSES = zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
_serial = itertools.count()


class ConnectionLost(Exception):
    """Its text says how, as the end of "no answer from the server: ..."."""


class Connection:
    def __init__(
        self,
        context: "zmq.Context[zmq.Socket[bytes]]",
        endpoint: str,
        curve: tuple[KeyPair, bytes] | None,
    ) -> None:
        self.has_answered = False
        self._endpoint = endpoint
        self._socket = socket = context.socket(zmq.DEALER)
        socket.linger = 0
        # ZMQ would reconnect in silence, and the call in flight would wait out its deadline.
        socket.reconnect_ivl = -1
        socket.ipv6 = "[" in endpoint
        if curve is not None:
            (socket.curve_publickey, socket.curve_secretkey), socket.curve_serverkey = curve
        try:
            self._monitor = socket.get_monitor_socket(
                _DENIALS | _LOSSES, f"inproc://{next(_serial)}"
            )
        except zmq.ZMQError:
            socket.close()
            raise
        self.descriptors = socket.fileno(), self._monitor.fileno()
        try:
            socket.connect(endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise ConfigError(f"cannot connect to {endpoint}: {error.strerror}") from None

    def send(self, frames: Sequence[bytes]) -> None:
        try:
            send_frames(self._socket, frames)
        except zmq.Again:
            self._check_monitor()
            raise ConnectionLost("it closed the connection") from None

    def receive(self) -> list[bytes] | None:
        """A reply if one is here. If not, one of `descriptors` turns readable at any news."""
        if has_message(self._socket):
            self.has_answered = True
            return receive_frames(self._socket)
        self._check_monitor()
        return None

    def _check_monitor(self) -> None:
        if not has_message(self._monitor):
            return
        event = memoryview(receive_frames(self._monitor)[0])[:2].cast("H")[0]
        if event & _DENIALS:
            raise ConfigError(
                f"the server at {self._endpoint} denied access; use CURVE keys on both sides or on "
                "neither, and give the server this client's public key with --allow-client",
                reason="denied",
            )
        if event == zmq.EVENT_CLOSED:
            raise ConnectionLost(
                "nothing that this user may use listens there; start `keyengine serve`"
            )
        if event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL:
            raise ConnectionLost("it broke off the handshake; check the CURVE keys on both sides")
        raise ConnectionLost("it closed the connection")

    def close(self) -> None:
        self._socket.disable_monitor()  # first, or ZMQ's thread would wait to report the closing
        self._monitor.close(linger=0)
        self._socket.close()
