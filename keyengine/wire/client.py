"""The blocking and the asyncio client. They differ only in how they wait."""

import asyncio
import select
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import cached_property
from typing import Self

from keyengine.errors import KeyEngineError
from keyengine.key import Keys
from keyengine.request import Request
from keyengine.stores import Hit
from keyengine.wire.calls import Answer, Outgoing
from keyengine.wire.exchange import Exchanger
from keyengine.wire.messages import Hello, Stats

_MOST_IN_FLIGHT = 16


class Client(Exchanger):
    """Asks a server what `engine` would find in the server's store. Threads can share it.

    With a `PublishedConfig` as its engine, it follows that engine's weights.
    `timeout` is each call's deadline in seconds. With `outage_is_miss`, a lookup that would raise
    `UnavailableError` gives a miss. `key` and `server_key` are files from `keyengine keygen`.
    """

    def hello(self, *, timeout: float | None = None) -> Hello:
        """Check that the server can answer for this engine, and get its settings."""
        return self._call(self._caller.hello(), timeout)

    def keys(self, request: Request, *, timeout: float | None = None) -> Keys:
        """The request's schema 2 keys, as the server computes them."""
        return self._call(self._caller.keys(request), timeout)

    def lookup(self, query: Request | Keys, *, timeout: float | None = None) -> Hit:
        """The longest cached prefix: of a request in the engine's phase, or of these keys."""
        return self._call(self._caller.lookup(query), timeout)

    def lookup_batch(
        self, queries: Iterable[Request | Keys], *, timeout: float | None = None
    ) -> list[Hit | KeyEngineError]:
        """Many lookups in one round trip. A refused query has its error in place of a `Hit`."""
        return self._call(self._caller.lookup_batch(queries), timeout)

    def stats(self, *, timeout: float | None = None) -> Stats:
        return self._call(self._caller.stats(), timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, call: Outgoing[Answer], timeout: float | None) -> Answer:
        with closing(self._exchange(call, self._deadline(timeout))) as steps:
            while True:
                try:
                    descriptors, seconds = next(steps)
                except StopIteration as done:
                    answer: Answer = done.value
                    return answer
                poller = select.poll()
                for descriptor in descriptors:
                    poller.register(descriptor, select.POLLIN)
                poller.poll(seconds * 1000)


class AsyncClient(Exchanger):
    """`Client` for one asyncio loop. Calls can run together, and can be cancelled."""

    async def hello(self, *, timeout: float | None = None) -> Hello:
        return await self._call(self._caller.hello(), timeout)

    async def keys(self, request: Request, *, timeout: float | None = None) -> Keys:
        return await self._call(self._caller.keys(request), timeout)

    async def lookup(self, query: Request | Keys, *, timeout: float | None = None) -> Hit:
        return await self._call(self._caller.lookup(query), timeout)

    async def lookup_batch(
        self, queries: Iterable[Request | Keys], *, timeout: float | None = None
    ) -> list[Hit | KeyEngineError]:
        return await self._call(self._caller.lookup_batch(queries), timeout)

    async def stats(self, *, timeout: float | None = None) -> Stats:
        return await self._call(self._caller.stats(), timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _turns(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(_MOST_IN_FLIGHT)  # each call in flight holds a connection

    async def _call(self, call: Outgoing[Answer], timeout: float | None) -> Answer:
        deadline = self._deadline(timeout)
        has_turn = False
        # Past the deadline the exchange fails without a connection, so it needs no turn.
        with suppress(TimeoutError):
            async with asyncio.timeout(deadline - time.monotonic()):
                has_turn = await self._turns.acquire()
        try:
            with closing(self._exchange(call, deadline if has_turn else 0)) as steps:
                while True:
                    try:
                        wait = next(steps)
                    except StopIteration as done:
                        answer: Answer = done.value
                        return answer
                    await _readable(*wait)
        finally:
            if has_turn:
                self._turns.release()


async def _readable(descriptors: tuple[int, ...], seconds: float) -> None:
    loop = asyncio.get_running_loop()
    woken = asyncio.Event()
    timer = loop.call_later(seconds, woken.set)
    try:
        for descriptor in descriptors:
            loop.add_reader(descriptor, woken.set)
        await woken.wait()
    finally:
        timer.cancel()
        for descriptor in descriptors:
            loop.remove_reader(descriptor)
