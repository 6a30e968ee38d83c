"""The client's side of the protocol: frames out, an answer or a typed error in. No socket."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import Raw

from keyengine.engine import KeyEngine
from keyengine.errors import KeyEngineError, RequestError
from keyengine.key import SCHEMA, Keys
from keyengine.producers.loader import BUILT_IN
from keyengine.request import Request
from keyengine.stores import Hit
from keyengine.wire import messages
from keyengine.wire.errors import MismatchError, ProtocolError
from keyengine.wire.messages import (
    PROTOCOL,
    BatchReply,
    Header,
    Hello,
    HitReply,
    KeysReply,
    Preamble,
    Query,
    Refusal,
    Stats,
    decode,
    encode,
)
from keyengine.wire.payloads import WireKeys, WireRequest
from keyengine.wire.settings import Settings, differences, keys_digest, namespace_settings

Answer = TypeVar("Answer")


class Outgoing(NamedTuple, Generic[Answer]):
    caller: "Caller"  # only it can read the reply, since a client's engine may change meanwhile
    id: int
    frames: tuple[bytes, bytes]
    reply_type: type
    convert: Callable[[Any], Answer]
    miss: Answer | None = None  # what a lookup answers when an outage counts as a miss


class Caller:
    def __init__(self, engine: KeyEngine) -> None:
        self.engine = engine
        self._settings = Settings.of(engine)
        self._encoded_settings = Raw(encode(self._settings))
        self._has_plugins = not BUILT_IN.keys() >= set(engine.producer_names)
        self._ids = itertools.count(1)

    def under(self, engine: KeyEngine) -> "Caller":
        """For the same connections, so it gives no call an id that an earlier one had."""
        successor = Caller(engine)
        successor._ids = self._ids
        return successor

    def hello(self, *, check_settings: bool = True) -> Outgoing[Hello]:
        call = messages.HelloCall(self._settings if check_settings else None)
        return self._outgoing(call, Hello, lambda reply: reply)

    def stats(self) -> Outgoing[Stats]:
        return self._outgoing(messages.StatsCall(), Stats, lambda reply: reply)

    def keys(self, request: Request) -> Outgoing[Keys]:
        _, worker_id = self.engine.config.stored_ranks
        call = messages.KeysCall(self._encoded_settings, self._by_request(request), worker_id)
        return self._outgoing(call, KeysReply, lambda reply: reply.keys.to_keys())

    def lookup(self, query: Request | Keys) -> Outgoing[Hit]:
        call = messages.LookupCall(self._encoded_settings, self._query(query))
        return self._outgoing(call, HitReply, _hit, Hit())

    def lookup_batch(
        self, queries: Iterable[Request | Keys]
    ) -> Outgoing[list[Hit | KeyEngineError]]:
        sent: list[Raw] = []
        misses: list[Hit | KeyEngineError] = []
        for query in queries:
            try:
                sent.append(self._query(query))
                misses.append(Hit())
            except RequestError as error:
                misses.append(error)
        messages.check_batch(len(misses))

        def merge(reply: BatchReply) -> list[Hit | KeyEngineError]:
            if len(reply.results) != len(sent):
                raise ProtocolError(f"{len(sent)} queries got {len(reply.results)} results")
            results = (
                messages.error_of(each) if isinstance(each, Refusal) else _hit(each)
                for each in reply.results
            )
            return [next(results) if isinstance(each, Hit) else each for each in misses]

        call = messages.BatchCall(self._encoded_settings, sent)
        return self._outgoing(call, BatchReply, merge, misses)

    def read(self, call: Outgoing[Answer], frames: Sequence[bytes]) -> Answer | None:
        """The answer to `call`, or None if `frames` answer another call."""
        preamble = decode(frames[0], Preamble, "the reply's header")
        if preamble.id != call.id:
            return None
        messages.check_protocol(client=PROTOCOL, server=preamble.protocol)
        if len(frames) != 2:
            raise ProtocolError("a reply is two frames, a header and a body")
        header = decode(frames[0], Header, "the reply's header")
        reply = decode(frames[1], messages.Reply, "the reply")
        if isinstance(reply, Refusal):
            raise self._error(reply)
        if (header.schema, header.namespace) != (SCHEMA, self.engine.namespace_id):
            raise ProtocolError("the server answered under another schema or namespace")
        if type(reply) is not call.reply_type:
            raise ProtocolError("the server answered another operation")
        return call.convert(reply)

    def _error(self, refusal: Refusal) -> KeyEngineError:
        if refusal.namespace_settings is None:
            return messages.error_of(refusal)
        problems = differences(namespace_settings(self.engine.config), refusal.namespace_settings)
        message = "; ".join([refusal.message, *problems, "give both the same config"])
        return MismatchError(message, reason=refusal.reason)

    # A query is read as Raw but written in place, which saves a copy of its tokens; hence Any.
    def _query(self, query: Request | Keys) -> Any:
        if isinstance(query, Keys):
            return Query(keys=WireKeys.from_keys(query))
        return self._by_request(query)

    def _by_request(self, request: Request) -> Any:
        packed = WireRequest.from_request(request)
        # No setting shows what a plugin will do, so the server checks its keys against ours.
        digest = keys_digest(self.engine.keys(request)) if self._has_plugins else None
        return Query(packed, digest)

    def _outgoing(
        self,
        call: messages.Call,
        reply_type: type,
        convert: Callable[[Any], Answer],
        miss: Answer | None = None,
    ) -> Outgoing[Answer]:
        header = Header(PROTOCOL, call_id := next(self._ids), SCHEMA, self.engine.namespace_id)
        return Outgoing(self, call_id, (encode(header), encode(call)), reply_type, convert, miss)


def _hit(reply: HitReply) -> Hit:
    return Hit(reply.tokens, reply.chunks, reply.schema)
