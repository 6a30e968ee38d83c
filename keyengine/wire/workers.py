"""Threads that wait for a slow store, behind a queue capped in calls, bytes and age."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import NamedTuple

from keyengine.wire.errors import UnavailableError
from keyengine.wire.handler import Handler, Received

MOST_WAITING = 512
MOST_WAITING_PER_PEER = 32
_QUEUE_IN_MESSAGE_LIMITS = 4
_LONGEST_WAIT_SECONDS = 5.0


class Job(NamedTuple):
    envelope: list[bytes]
    received: Received
    size: int


def turned_away(received: Received) -> Received:
    message = "the server is busy, or its store is slow; try again later, or add servers"
    return received._replace(error=UnavailableError(message, reason="busy"))


class Workers:
    """One thread submits and collects. `wake` tells it that there is a reply to collect."""

    def __init__(self, handler: Handler, count: int, wake: Callable[[], None]) -> None:
        self._handler = handler
        self._count = count
        self._wake = wake
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._done: SimpleQueue[tuple[Job, list[bytes]]] = SimpleQueue()
        self._by_peer: Counter[bytes] = Counter()
        self._bytes = self.waiting = 0
        for _ in range(count):
            # Daemons, so that a store that hangs cannot keep the process from ending.
            threading.Thread(target=self._work, name="keyengine-store", daemon=True).start()

    def submit(self, job: Job) -> bool:
        """False if there is no room."""
        if (
            self.waiting >= MOST_WAITING
            or self._by_peer[job.envelope[0]] >= MOST_WAITING_PER_PEER
            or self._bytes + job.size > _QUEUE_IN_MESSAGE_LIMITS * self._handler.max_message_bytes
        ):
            return False
        self._account(job, 1)
        self._jobs.put(job)
        return True

    def replies(self) -> Iterator[list[bytes]]:
        while not self._done.empty():
            job, reply = self._done.get()
            self._account(job, -1)
            yield job.envelope + reply

    def stop(self) -> None:
        for _ in range(self._count):
            self._jobs.put(None)

    def _account(self, job: Job, change: int) -> None:
        peer = job.envelope[0]
        self.waiting += change
        self._bytes += change * job.size
        self._by_peer[peer] += change
        if not self._by_peer[peer]:
            del self._by_peer[peer]
        self._handler.metrics.waiting.set(self.waiting)

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            received = job.received
            if time.perf_counter() - received.started > _LONGEST_WAIT_SECONDS:
                received = turned_away(received)
            self._done.put((job, self._handler.answer(received)))
            self._wake()
