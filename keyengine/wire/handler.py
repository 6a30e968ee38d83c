"""The server's side of the protocol: frames in, frames out. It opens no socket.

Any frames get exactly one reply, and nothing is remembered from one call to the next but counts.
"""

import logging
import time
import traceback
from collections.abc import Sequence
from typing import NamedTuple

from keyengine.adapters.common.published import (
    ConfigFollower,
    current_publication,
    names_no_weights,
)
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError, IdentityError, KeyEngineError
from keyengine.key import SCHEMA
from keyengine.stores import StoreReader
from keyengine.wire import messages
from keyengine.wire.answers import Answers
from keyengine.wire.errors import MismatchError, ProtocolError, UnavailableError
from keyengine.wire.messages import (
    PROTOCOL,
    BatchCall,
    Call,
    Header,
    HelloCall,
    LookupCall,
    Preamble,
    StatsCall,
    decode,
    encode,
)
from keyengine.wire.metrics import Metrics

_logger = logging.getLogger("keyengine")


class Received(NamedTuple):
    """A call that has been read, or the reason why it cannot be answered."""

    id: int | None
    call: Call | None
    error: KeyEngineError | None
    started: float
    answers: Answers  # of the engine whose namespace it was checked against

    @property
    def needs_store(self) -> bool:
        return self.error is None and isinstance(self.call, LookupCall | BatchCall)


class Handler:
    """One thread reads, and any may answer."""

    def __init__(
        self,
        engine: KeyEngine | ConfigFollower,
        store: StoreReader,
        *,
        max_message_bytes: int = messages.DEFAULT_MESSAGE_LIMIT,
    ) -> None:
        self.metrics = Metrics()
        self.max_message_bytes = max_message_bytes
        self._store = store
        self._followed = None
        if isinstance(engine, ConfigFollower):
            self._followed = engine
            engine = current_publication(engine).engine
        self._answers = self._answers_under(engine)

    def read(self, frames: Sequence[bytes]) -> Received:
        started = time.perf_counter()
        obstacle = self._follow()
        answers = self._answers
        call_id = None
        try:
            preamble = decode(frames[0] if frames else b"", Preamble, "the header")
            call_id = preamble.id
            call = self._read_call(preamble, frames, obstacle)
            return Received(call_id, call, None, started, answers)
        except KeyEngineError as error:
            return Received(call_id, None, error.with_traceback(None), started, answers)

    def answer(self, received: Received) -> list[bytes]:
        call_id, call, error, started, answers = received
        try:
            if error is not None:
                body = encode(answers.refuse(error))
            else:
                assert call is not None
                body = encode(answers.to(call))
        except KeyEngineError as refused:
            body = encode(answers.refuse(refused))
        except Exception as bug:
            body = encode(answers.refuse(_internal_error(bug)))
        op = "invalid" if call is None else str(call.__struct_config__.tag)
        self.metrics.called(op, time.perf_counter() - started)
        return [encode(Header(PROTOCOL, call_id, SCHEMA, answers.engine.namespace_id)), body]

    def _read_call(
        self, preamble: Preamble, frames: Sequence[bytes], obstacle: KeyEngineError | None
    ) -> Call:
        if preamble.protocol is not None:
            messages.check_protocol(client=preamble.protocol, server=PROTOCOL)
        if len(frames) != 2:
            raise ProtocolError("a call is two frames, a header and a body")
        messages.check_size(len(frames[1]), self.max_message_bytes)
        header = decode(frames[0], Header, "the header")
        if header.schema != SCHEMA:
            raise MismatchError(
                f"the client uses key schema {header.schema} and the server schema {SCHEMA}; "
                "upgrade the older one",
                reason="schema_mismatch",
            )
        if obstacle is not None and not _is_about_the_server(decode(frames[1], Call, "the body")):
            raise obstacle
        if header.namespace is not None:
            self._answers.check_namespace(header.namespace)
        call: Call = decode(frames[1], Call, "the body")
        if header.namespace is None and not _is_about_the_server(call):
            raise ProtocolError("the header states no namespace, which only hello and stats may do")
        return call

    def _follow(self) -> KeyEngineError | None:
        """Answer as the published config says now. Gives the reason if no lookup can be."""
        if self._followed is None:
            return None
        try:
            current = current_publication(self._followed)
            if current.engine is not self._answers.engine:
                self._answers = self._answers_under(current.engine)
                _logger.warning("now serving %s", served_weights(current.engine))
            current.check_weights()
        except ConfigError as error:
            return UnavailableError(str(error), reason="unpublished")
        except IdentityError as error:
            return error
        return None

    def _answers_under(self, engine: KeyEngine) -> Answers:
        return Answers(engine, self._store, self.metrics, self.max_message_bytes)


def _is_about_the_server(call: Call) -> bool:
    return isinstance(call, HelloCall | StatsCall)


def served_weights(engine: KeyEngine) -> str:
    if names_no_weights(engine.config.namespace):
        return "no namespace, since the engine's weights have no name"
    return f"namespace {engine.namespace_id}"


def _internal_error(bug: Exception) -> UnavailableError:
    # The exception's own text could quote the request.
    place = traceback.extract_tb(bug.__traceback__)[-1]
    return UnavailableError(
        f"the server failed with {type(bug).__name__} in {place.name}, line {place.lineno}",
        reason="internal",
    )
