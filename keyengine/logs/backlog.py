"""The requests that an engine has begun and its log does not hold yet. Nothing here does I/O.

A request is in flight, then queued, and then written or counted as lost. One lock guards that, and
is never held across a system call, so the scheduler does not wait for a disk.
"""

import itertools
import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Container, Iterable
from typing import NamedTuple

from keyengine._util.repeats import is_worth_logging
from keyengine.logs.gaps import CAUSES
from keyengine.logs.served import Served

_logger = logging.getLogger("keyengine")
_BYTES_BESIDE_TOKENS = 1024
_BYTES_A_MEDIA_ITEM = 256


class Ticket:
    """Stands for a request in flight. One that is let go of unused counts as a lost request."""

    def __init__(self, number: int, abandoned: deque[int]) -> None:
        self.number = number
        self.started = time.time()
        self.is_used = False
        self._abandoned = abandoned

    def __del__(self) -> None:
        if not self.is_used:
            self._abandoned.append(self.number)  # the collector may run while the lock is held


class Queued(NamedTuple):
    ticket: Ticket
    ended: float
    served: Served
    size: int


class Loss(NamedTuple):
    requests: int
    started: float
    ended: float


class Backlog:
    def __init__(self, most_bytes: int) -> None:
        self.dropped = 0
        self.is_closed = False
        self._most_bytes = most_bytes
        self._changed = threading.Condition()
        self._numbers = itertools.count()
        self._unwritten: OrderedDict[int, float] = OrderedDict()  # when each began, oldest first
        self._abandoned: deque[int] = deque()
        self._queue: deque[Queued] = deque()
        self._queued_bytes = 0
        self._losses: dict[str, Loss] = {}
        self._has_woken = False  # a request began while none was unwritten

    def begin(self) -> Ticket:
        with self._changed:
            ticket = Ticket(next(self._numbers), self._abandoned)
            if not self._unwritten:
                self._has_woken = True
                self._changed.notify()
            self._unwritten[ticket.number] = ticket.started
        return ticket

    def put(self, ticket: Ticket, served: Served) -> None:
        ticket.is_used = True
        size = _BYTES_BESIDE_TOKENS
        if not isinstance(served.request, str):
            size += len(served.request.packed_tokens) + len(served.request.mm) * _BYTES_A_MEDIA_ITEM
        with self._changed:
            if not self._queue or self._queued_bytes + size <= self._most_bytes:
                self._queue.append(Queued(ticket, time.time(), served, size))
                self._queued_bytes += size
                self._changed.notify()
                return
        self.lose([ticket.number], "queue_full")

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify()

    def take(self, most_bytes: int, seconds: float) -> list[Queued]:
        """The oldest in the queue, after waiting so long for one, or for a first request."""
        self.lose([self._abandoned.popleft() for _ in range(len(self._abandoned))], "unfinished")
        batch = []
        with self._changed:
            if not (self._queue or self.is_closed or self._has_woken):
                self._changed.wait(seconds)
            self._has_woken = False
            left_at_most = self._queued_bytes - most_bytes
            while self._queue and self._queued_bytes > left_at_most:
                batch.append(self._queue.popleft())
                self._queued_bytes -= batch[-1].size
        return batch

    def written(self, numbers: Iterable[int]) -> None:
        with self._changed:
            for number in numbers:
                del self._unwritten[number]

    def lose(self, numbers: Iterable[int], cause: str, detail: object = None) -> None:
        with self._changed:
            before = self.dropped
            for number in numbers:
                started = self._unwritten.pop(number, None)
                if started is not None:
                    self._add_loss(cause, Loss(1, started, time.time()))
                    self.dropped += 1
            after = self.dropped
        if any(map(is_worth_logging, range(before + 1, after + 1))):
            words = detail or CAUSES[cause]
            _logger.warning("%d request(s) are missing from the request log: %s", after, words)

    def lose_unwritten(self) -> None:
        with self._changed:
            numbers = list(self._unwritten)
        self.lose(numbers, "unfinished")

    def losses(self) -> dict[str, Loss]:
        """By cause, those that no gap record reports yet."""
        with self._changed:
            return dict(self._losses)

    def reported(self, cause: str, loss: Loss) -> None:
        with self._changed:
            now = self._losses.pop(cause)
            if now.requests > loss.requests:
                self._losses[cause] = now._replace(requests=now.requests - loss.requests)

    def complete_until(self, besides: Container[int] = ()) -> float:
        """Each request that began before then is written, or is in a gap that is."""
        with self._changed:
            others = (began for number, began in self._unwritten.items() if number not in besides)
            oldest = next(others, time.time())
            return min([oldest, *(loss.started for loss in self._losses.values())])

    @property
    def is_idle(self) -> bool:
        """Whether the log accounts for every request that has begun."""
        with self._changed:
            return not (self._unwritten or self._losses)

    def _add_loss(self, cause: str, loss: Loss) -> None:
        if earlier := self._losses.get(cause):
            started = min(earlier.started, loss.started)
            loss = Loss(earlier.requests + loss.requests, started, loss.ended)
        self._losses[cause] = loss
