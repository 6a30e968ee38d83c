"""The server's side of the protocol: frames in, frames out. It opens no socket.

Any frames get exactly one reply, and nothing is remembered from one call to the next but counts.
"""

import time
import traceback
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import asdict, replace

from keyengine.engine import KeyEngine
from keyengine.errors import (
    IdentityError,
    KeyEngineError,
    KeyFormatError,
    RequestError,
    StoreError,
    quote,
)
from keyengine.key import SCHEMA, KeyChain, Keys
from keyengine.request import Request
from keyengine.stores import StoreReader, lookup
from keyengine.wire import messages
from keyengine.wire.errors import MismatchError, ProtocolError, UnavailableError
from keyengine.wire.messages import (
    PROTOCOL,
    BatchCall,
    BatchReply,
    Call,
    Header,
    Hello,
    HelloCall,
    HitReply,
    KeysCall,
    KeysReply,
    LookupCall,
    Preamble,
    Query,
    Refusal,
    Reply,
    StatsCall,
    decode,
    encode,
)
from keyengine.wire.metrics import Metrics
from keyengine.wire.payloads import WireKeys
from keyengine.wire.settings import (
    Agreement,
    Settings,
    differences,
    keys_digest,
    namespace_settings,
)


class Received(NamedTuple):
    """A call that has been read, or the reason why it cannot be answered."""

    id: int | None
    call: Call | None
    error: KeyEngineError | None
    started: float

    @property
    def needs_store(self) -> bool:
        return self.error is None and isinstance(self.call, LookupCall | BatchCall)


class Handler:
    """Safe to share between threads."""

    def __init__(
        self,
        engine: KeyEngine,
        store: StoreReader,
        *,
        max_message_bytes: int = messages.DEFAULT_MESSAGE_LIMIT,
    ) -> None:
        self.metrics = Metrics()
        self.max_message_bytes = max_message_bytes
        self._engine = engine
        self._store = store
        self._settings = settings = Settings.of(engine)
        self._encoded_settings = Raw(encode(settings))
        self._full_agreement = Agreement(settings, settings)
        self._hello = Hello(
            engine.config.phase,
            max_message_bytes,
            messages.MAX_BATCH,
            namespace_settings(engine.config),
            replace(settings, more={}),  # a client that sends none may refuse the field
        )

    def read(self, frames: Sequence[bytes]) -> Received:
        started = time.perf_counter()
        call_id = None
        try:
            preamble = decode(frames[0] if frames else b"", Preamble, "the header")
            call_id = preamble.id
            return Received(call_id, self._read_call(preamble, frames), None, started)
        except KeyEngineError as error:
            return Received(call_id, None, error.with_traceback(None), started)

    def answer(self, received: Received) -> list[bytes]:
        call_id, call, error, started = received
        try:
            if error is not None:
                body = encode(self._refuse(error))
            else:
                assert call is not None
                body = encode(self._dispatch(call))
        except KeyEngineError as refused:
            body = encode(self._refuse(refused))
        except Exception as bug:
            body = encode(self._refuse(_internal_error(bug)))
        op = "invalid" if call is None else str(call.__struct_config__.tag)
        self.metrics.called(op, time.perf_counter() - started)
        return [encode(Header(PROTOCOL, call_id, SCHEMA, self._engine.namespace_id)), body]

    def _read_call(self, preamble: Preamble, frames: Sequence[bytes]) -> Call:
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
        if header.namespace is not None:
            self._check_namespace(header.namespace)
        call: Call = decode(frames[1], Call, "the body")
        if header.namespace is None and not isinstance(call, HelloCall | StatsCall):
            raise ProtocolError("the header states no namespace, which only hello and stats may do")
        return call

    def _check_namespace(self, stated: str) -> None:
        if stated != self._engine.namespace_id:
            raise MismatchError(
                f"the client's namespace is {quote(stated)} and the server's "
                f"{self._engine.namespace_id!r}",
                reason="namespace_mismatch",
            )

    def _dispatch(self, call: Call) -> Reply:
        if isinstance(call, LookupCall):
            return self._lookup(self._agreement(call.settings), call.query)
        if isinstance(call, BatchCall):
            return self._lookup_batch(self._agreement(call.settings), call.queries)
        if isinstance(call, KeysCall):
            return self._keys(self._agreement(call.settings), call.query, call.worker_id)
        if isinstance(call, StatsCall):
            return self.metrics.stats()
        if call.settings is not None:
            Agreement(call.settings, self._settings).check_lookup_by_request()
        if call.settings is not None and call.settings.more:
            return replace(self._hello, settings=self._settings)
        return self._hello

    def _agreement(self, stated: Raw) -> Agreement:
        if stated == self._encoded_settings:
            return self._full_agreement
        return Agreement(decode(stated, Settings, "settings"), self._settings)

    def _keys(self, agreement: Agreement, encoded: Raw, worker_id: int) -> KeysReply:
        agreement.check_keying()
        query = decode(encoded, Query, "the query")
        keys = self._engine.keys(_request_of(query, agreement))
        _check_digest(query, keys)
        return KeysReply(WireKeys.from_keys(keys.for_shard(worker_id)))

    def _lookup_batch(self, agreement: Agreement, queries: list[Raw]) -> BatchReply:
        messages.check_batch(len(queries))
        results: list[HitReply | Refusal] = []
        for query in queries:
            try:
                results.append(self._lookup(agreement, query))
            except (RequestError, KeyFormatError, ProtocolError) as error:
                results.append(self._refuse(error))
        return BatchReply(results)

    def _lookup(self, agreement: Agreement, encoded: Raw) -> HitReply:
        query = decode(encoded, Query, "the query")
        if query.keys is not None and query.request is None and query.keys_digest is None:
            agreement.check_lookup_by_keys()
            chains: Sequence[KeyChain] = [self._own_keys(query.keys)]
        else:
            agreement.check_lookup_by_request()
            chains = self._chains(query, agreement)
        hit = lookup(self._engine, self._store, chains)
        self.metrics.looked_up(hit)
        return HitReply(*hit)

    def _chains(self, query: Query, agreement: Agreement) -> Sequence[KeyChain]:
        """Only the chains that the client reads, since a hit on another is of no use to it."""
        request = _request_of(query, agreement)
        if agreement.reads == (SCHEMA,):
            keys = self._engine.keys(request)
            _check_digest(query, keys)
            return [keys]
        reads = self._engine.plan(request).reads
        if query.keys_digest is not None:
            current = next((chain for chain in reads if isinstance(chain, Keys)), None)
            _check_digest(query, current or self._engine.keys(request))
        return [chain for chain in reads if chain.schema in agreement.reads]

    def _own_keys(self, sent: WireKeys) -> Keys:
        keys = sent.to_keys()
        self._check_namespace(keys.scope.namespace)
        stated = {"layout": keys.scope.layout, "world_size": keys.scope.world_size}
        if keys:
            stated["hash"] = "sha256" if len(keys[0].digest) == 32 else "xxh3_128"
        own = asdict(self._settings) | {"hash": self._engine.config.hash}
        if problem := next(differences(stated, own), None):
            raise MismatchError(f"the keys were made under another config: {problem}")
        # The lookup covers every shard, whichever one the keys name.
        scope = replace(keys.scope, worker_id=0, layer=None, group=0)
        return keys if scope == keys.scope else replace(sent, prefix=scope.prefix).to_keys()

    def _refuse(self, error: KeyEngineError) -> Refusal:
        refusal = messages.refusal_of(error)
        is_ours = isinstance(error, StoreError | UnavailableError)
        self.metrics.refused(refusal.reason, refusal.message if is_ours else None)
        if refusal.reason == "namespace_mismatch":
            return replace(refusal, namespace_settings=self._hello.namespace_settings)
        return refusal


def _request_of(query: Query, agreement: Agreement) -> Request:
    if query.request is None or query.keys is not None:
        raise ProtocolError("a query holds a request or, in a lookup, keys and nothing else")
    request = query.request.to_request()
    agreement.check_request(request)
    return request


def _check_digest(query: Query, keys: Keys) -> None:
    if query.keys_digest not in (None, keys_digest(keys)):
        raise IdentityError(
            "the client and the server compute different keys for this request; give both the "
            "same release of each plugin producer, and the same options",
            reason="producer_mismatch",
        )


def _internal_error(bug: Exception) -> UnavailableError:
    # The exception's own text could quote the request.
    place = traceback.extract_tb(bug.__traceback__)[-1]
    return UnavailableError(
        f"the server failed with {type(bug).__name__} in {place.name}, line {place.lineno}",
        reason="internal",
    )
