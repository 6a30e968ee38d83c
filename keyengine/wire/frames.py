"""Whole messages on a ZMQ socket, without blocking. pyzmq's own helpers cost more than the I/O."""

from collections.abc import Sequence

import zmq

# Plain ints, since arithmetic on pyzmq's enums is slow.
_LAST = int(zmq.DONTWAIT)
_MORE = int(zmq.DONTWAIT | zmq.SNDMORE)
_READABLE = int(zmq.POLLIN)
_MOST_FRAMES = 8

# Until glibc has seen a large block freed, it hands a long prompt's buffers back to the kernel
# after every call, and faulting them in again takes longer than the hashing. No page is touched.
bytes(4 << 20)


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
