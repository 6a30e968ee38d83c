"""Whole messages on a ZMQ socket, without blocking. pyzmq's own helpers cost more than the I/O."""

from collections.abc import Sequence

import zmq

# Plain ints, since arithmetic on pyzmq's enums is slow.
_LAST, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_READABLE = int(zmq.POLLIN)
_MOST_FRAMES = 8


def has_message(socket: "zmq.Socket[bytes]") -> bool:
    return bool(int(socket.get(zmq.EVENTS)) & _READABLE)


def receive_frames(socket: "zmq.Socket[bytes]") -> list[bytes]:
    """The waiting message. No valid one has many frames, so the rest of a long one is dropped."""
    frames = [socket.recv(_LAST)]
    while socket.get(zmq.RCVMORE):
        frame = socket.recv(_LAST)
        if len(frames) < _MOST_FRAMES:
            frames.append(frame)
    return frames


def send_frames(socket: "zmq.Socket[bytes]", frames: Sequence[bytes]) -> None:
    for frame in frames[:-1]:
        socket.send(frame, _MORE)
    socket.send(frames[-1], _LAST)
