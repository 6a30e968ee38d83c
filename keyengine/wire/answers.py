"""What a server answers under one engine."""

from collections.abc import Sequence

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
    BatchCall,
    BatchReply,
    Call,
    Hello,
    HitReply,
    KeysCall,
    KeysReply,
    LookupCall,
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


class Answers:
    """Safe to share between threads."""

    def __init__(
        self, engine: KeyEngine, store: StoreReader, metrics: Metrics, max_message_bytes: int
    ) -> None:
        self.engine = engine
        self._metrics = metrics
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

    def check_namespace(self, stated: str) -> None:
        if stated != self.engine.namespace_id:
            raise MismatchError(
                f"the client's namespace is {quote(stated)} and the server's "
                f"{self.engine.namespace_id!r}",
                reason="namespace_mismatch",
            )

    def to(self, call: Call) -> Reply:
        if isinstance(call, LookupCall):
            return self._lookup(self._agreement(call.settings), call.query)
        if isinstance(call, BatchCall):
            return self._lookup_batch(self._agreement(call.settings), call.queries)
        if isinstance(call, KeysCall):
            return self._keys(self._agreement(call.settings), call.query, call.worker_id)
        if isinstance(call, StatsCall):
            return self._metrics.stats()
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
        keys = self.engine.keys(_request_of(query, agreement))
        _check_digest(query, keys)
        return KeysReply(WireKeys.from_keys(keys.for_shard(worker_id)))

    def _lookup_batch(self, agreement: Agreement, queries: list[Raw]) -> BatchReply:
        messages.check_batch(len(queries))
        results: list[HitReply | Refusal] = []
        for query in queries:
            try:
                results.append(self._lookup(agreement, query))
            except (RequestError, KeyFormatError, ProtocolError) as error:
                results.append(self.refuse(error))
        return BatchReply(results)

    def _lookup(self, agreement: Agreement, encoded: Raw) -> HitReply:
        query = decode(encoded, Query, "the query")
        if query.keys is not None and query.request is None and query.keys_digest is None:
            agreement.check_lookup_by_keys()
            chains: Sequence[KeyChain] = [self._own_keys(query.keys)]
        else:
            agreement.check_lookup_by_request()
            chains = self._chains(query, agreement)
        hit = lookup(self.engine, self._store, chains)
        self._metrics.looked_up(hit)
        return HitReply(*hit)

    def _chains(self, query: Query, agreement: Agreement) -> Sequence[KeyChain]:
        """Only the chains that the client reads, since a hit on another is of no use to it."""
        request = _request_of(query, agreement)
        if agreement.reads == (SCHEMA,):
            keys = self.engine.keys(request)
            _check_digest(query, keys)
            return [keys]
        reads = self.engine.plan(request).reads
        if query.keys_digest is not None:
            current = next((chain for chain in reads if isinstance(chain, Keys)), None)
            _check_digest(query, current or self.engine.keys(request))
        return [chain for chain in reads if chain.schema in agreement.reads]

    def _own_keys(self, sent: WireKeys) -> Keys:
        keys = sent.to_keys()
        self.check_namespace(keys.scope.namespace)
        stated = {"layout": keys.scope.layout, "world_size": keys.scope.world_size}
        if keys:
            stated["hash"] = "sha256" if len(keys[0].digest) == 32 else "xxh3_128"
        own = asdict(self._settings) | {"hash": self.engine.config.hash}
        if problem := next(differences(stated, own), None):
            raise MismatchError(f"the keys were made under another config: {problem}")
        # The lookup covers every shard, whichever one the keys name.
        scope = replace(keys.scope, worker_id=0, layer=None, group=0)
        return keys if scope == keys.scope else replace(sent, prefix=scope.prefix).to_keys()

    def refuse(self, error: KeyEngineError) -> Refusal:
        refusal = messages.refusal_of(error)
        is_ours = isinstance(error, StoreError | UnavailableError)
        self._metrics.refused(refusal.reason, refusal.message if is_ours else None)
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
