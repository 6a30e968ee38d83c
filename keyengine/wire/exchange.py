"""Gets one call its answer by a deadline. It never waits itself, so both clients can drive it.

A connection is used again only after it has answered, so a late reply has nowhere to arrive. Every
operation only reads, so a call whose connection is lost is sent again.
"""

import threading
import time
import weakref
from collections import Counter
from collections.abc import Generator
from typing import TypeAlias

from keyengine.adapters.common.published import ConfigFollower, current_publication
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError, quote
from keyengine.wire import messages
from keyengine.wire.calls import Answer, Caller, Outgoing
from keyengine.wire.connection import ConnectionLost
from keyengine.wire.curve import KeyFile, read_pair, read_public
from keyengine.wire.endpoints import check_endpoint, default_endpoint
from keyengine.wire.errors import UnavailableError
from keyengine.wire.pool import Pool

# Resume when one of these descriptors is readable, or after this many seconds.
Wait: TypeAlias = tuple[tuple[int, ...], float]

_RECONNECT_SECONDS = 0.05
_LONGEST_TIMEOUT = 86_400


class Exchanger:
    """What the blocking and the asyncio client share."""

    def __init__(
        self,
        engine: KeyEngine | ConfigFollower,
        endpoint: str | None = None,
        *,
        timeout: float = 1.0,
        outage_is_miss: bool = False,
        key: KeyFile | None = None,
        server_key: KeyFile | None = None,
        insecure: bool = False,
    ) -> None:
        if not isinstance(engine, KeyEngine | ConfigFollower):
            raise ConfigError(f"the engine is {quote(engine)}; pass a KeyEngine, then the endpoint")
        if (key is None) != (server_key is None):
            raise ConfigError("CURVE needs both this client's secret key and the server's key")
        self.endpoint = check_endpoint(
            default_endpoint() if endpoint is None else endpoint,
            has_curve=key is not None,
            insecure=insecure,
        )
        curve = None
        if key is not None and server_key is not None:
            curve = read_pair(key), read_public(server_key)
        self._followed = None
        if isinstance(engine, ConfigFollower):
            self._followed = engine
            engine = current_publication(engine).engine
        self._last_caller = Caller(engine)
        self._timeout = _checked_timeout(timeout)
        self._outage_is_miss = outage_is_miss
        self._outages: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._pool = Pool(self.endpoint, curve)
        # Left to the collector, the context could go before its sockets, and wait for them forever.
        self._close_pool = weakref.finalize(self, self._pool.close)

    @property
    def outages(self) -> dict[str, int]:
        """How many calls were answered with a miss under `outage_is_miss`, by reason."""
        with self._lock:
            return dict(self._outages)

    def close(self) -> None:
        """Release the connections. Calls in flight still get their answers."""
        self._close_pool()

    @property
    def _caller(self) -> Caller:
        caller = self._last_caller
        if self._followed is not None:
            engine = current_publication(self._followed).engine
            if engine is not caller.engine:
                self._last_caller = caller = caller.under(engine)
        return caller

    def _deadline(self, timeout: float | None) -> float:
        return time.monotonic() + (self._timeout if timeout is None else _checked_timeout(timeout))

    def _exchange(self, call: Outgoing[Answer], deadline: float) -> Generator[Wait, None, Answer]:
        try:
            if (size := len(call.frames[1])) > messages.LEAST_MESSAGE_LIMIT:
                # Far past its limit a server hangs up, and then cannot say why.
                hello = yield from self._deliver(call.caller.hello(check_settings=False), deadline)
                messages.check_size(size, hello.max_message_bytes)
            return (yield from self._deliver(call, deadline))
        except UnavailableError as error:
            if call.miss is None or not self._outage_is_miss:
                raise
            with self._lock:
                self._outages[error.reason] += 1
            return call.miss

    def _deliver(self, call: Outgoing[Answer], deadline: float) -> Generator[Wait, None, Answer]:
        loss = None
        while time.monotonic() < deadline:
            connection = self._pool.take()
            is_settled = False
            try:
                connection.send(call.frames)
                while True:
                    if (frames := connection.receive()) is not None:
                        is_settled = True  # a refusal too leaves the connection fit for use
                        if (answer := call.caller.read(call, frames)) is not None:
                            return answer
                        is_settled = False
                    if (left := deadline - time.monotonic()) <= 0:
                        break
                    if frames is None:
                        yield connection.descriptors, left
                break
            except ConnectionLost as lost:
                loss = str(lost)
            finally:
                self._pool.give_back(connection, is_reusable=is_settled)
            if not connection.has_answered:
                if self._outage_is_miss and call.miss is not None:
                    break  # a miss now is worth more than a hit after the server has restarted
                yield (), min(_RECONNECT_SECONDS, max(deadline - time.monotonic(), 0))
        if loss is not None:
            raise UnavailableError(f"no answer from {self.endpoint}: {loss}")
        raise UnavailableError(f"no answer from {self.endpoint} by the deadline", reason="timeout")


def _checked_timeout(seconds: float) -> float:
    if not isinstance(seconds, int | float) or not 0 < seconds <= _LONGEST_TIMEOUT:
        raise ConfigError(f"timeout is {quote(seconds)}; give seconds, above 0 and up to a day")
    return seconds
