"""The keys of one vLLM request. Nothing here raises: a refused request gets an empty plan."""

import enum
from typing import Any, Protocol
from weakref import ref

from keyengine.adapters.vllm.followed import FollowedRequest
from keyengine.adapters.vllm.interface import VLLMRequest
from keyengine.adapters.vllm.screening import check_pooling
from keyengine.adapters.vllm.shared import SchedulerState
from keyengine.adapters.vllm.tracking import Chain
from keyengine.adapters.vllm.weights import Weights, weights_changed
from keyengine.errors import IdentityError, KeyEngineError
from keyengine.key import SCHEMA
from keyengine.legacy.plan import Plan

_BYPASS = Plan((), ())


class _Adapter(Protocol):
    @property
    def shared(self) -> SchedulerState: ...


class _State(enum.Enum):
    """`start` decides the state anew. Between two starts it can only become BYPASSING."""

    NEW = enum.auto()
    CACHING = enum.auto()
    # It stands on KV from vLLM's prefix cache that its keys may not describe.
    READ_ONLY = enum.auto()
    BYPASSING = enum.auto()


_NEW, _CACHING, _READ_ONLY, _BYPASSING = _State  # a member is slow to read from its class


class RequestKeys:
    """One tracker that follows one vLLM request, as it decodes, streams or is preempted."""

    def __init__(self, adapter: _Adapter, engine_request: Any) -> None:
        shared = self._shared = adapter.shared
        self._source: VLLMRequest = engine_request
        followed = shared.scheduled.get(id(engine_request))
        self._followed = followed or FollowedRequest(engine_request, shared)
        self._state = _NEW
        self._weights: Weights | None = None
        self._chain: Chain | None = None
        self._local_hit_tokens = 0
        shared.running[ref(self, shared.running.pop)] = engine_request

    def start(self, local_hit_tokens: int = 0) -> Plan:
        """The plan of a request that holds no KV of its own yet: a new one, or a preempted one.

        `local_hit_tokens` is what vLLM's own prefix cache gives it. If other weights or a refused
        request may have made that KV, the plan writes nothing.
        """
        shared = self._shared
        source = self._source
        is_new = self._state is _NEW
        lora_request = source.lora_request
        self._local_hit_tokens = local_hit_tokens
        refusal = self._screen()
        weights = None
        try:
            weights = shared.weights.identify(lora_request)
            if weights.doubt is not None:
                weights.check_shareable()
            if refusal is not None:
                raise refusal
            check_pooling(source)
            if self._chain is None or weights != self._weights:
                self._chain = None
                reading = self._followed.read(weights)
                will_grow = shared.stores_output or source.resumable
                self._chain = Chain(reading, weights.engine, weights.lora, will_grow)
                self._weights = weights
        except KeyEngineError as error:
            self._enter(_BYPASSING, error)
            return _BYPASS
        finally:
            shared.prefix_cache.note(lora_request, weights)  # it keeps a refused request's KV too
        self._state = _CACHING
        if local_hit_tokens and not shared.is_keyed:
            if shared.prefix_cache.is_mixed(lora_request):
                self._enter(_READ_ONLY, _stale_prefix_cache())
            elif shared.suspects.are_in_hit(source, local_hit_tokens):
                self._enter(_READ_ONLY, _suspect_prefix())
        plan = self._current_plan()
        if is_new and plan.no_legacy is not None:
            shared.doubts.note(plan, source.request_id)
        return plan

    def plan(self) -> Plan:
        """The plan for the tokens that the request has now. Ask again before each store."""
        if self._state is _NEW:
            return self.start(self._source.num_computed_tokens)
        if self._source.resumable and (refusal := self._screen()):
            self._enter(_BYPASSING, refusal)
        if self._state is _BYPASSING:
            return _BYPASS
        lora_request = self._source.lora_request
        try:
            if self._shared.weights.identify(lora_request) != self._weights:
                raise weights_changed()
        except KeyEngineError as error:
            self._enter(_BYPASSING, error)
            self._shared.prefix_cache.note(lora_request, None)
            return _BYPASS
        return self._current_plan()

    def finish(self) -> None:
        """Call when the request ends. It goes to the request log, if there is one."""
        self._shared.running.pop(ref(self), None)
        self._shared.suspects.release(self)
        self._followed.finish()

    def count_hit(self, schema: int, tokens: int) -> None:
        """For the request log: `tokens` were loaded under the chain of this `schema`."""
        self._followed.count_hit(schema, tokens)

    def count_bypass(self, cause: KeyEngineError) -> None:
        """For a refusal of the connector's own. A request is counted once, for its first cause."""
        self._followed.count_bypass(cause)

    def _screen(self) -> IdentityError | None:
        refusal = self._followed.screen()
        if refusal is not None and not self._shared.is_keyed:
            self._shared.suspects.note(self, self._source, self._local_hit_tokens)
        return refusal

    def _current_plan(self) -> Plan:
        assert self._chain is not None  # true in the states CACHING and READ_ONLY
        try:
            plan = self._chain.plan()
            if not plan.reads:
                raise _lost_by_legacy_key(plan)
        except KeyEngineError as error:
            self._chain = None
            self._followed.forget_reading()
            self._enter(_BYPASSING, error)
            return _BYPASS
        if plan.reads[-1].schema != SCHEMA:  # a legacy chain comes last
            self._followed.used_legacy_keys = True
        if self._state is _READ_ONLY:
            return Plan(plan.reads, (), plan.no_legacy)
        return plan

    def _enter(self, state: _State, cause: KeyEngineError) -> None:
        self._state = state
        self._followed.count_bypass(cause)


def _stale_prefix_cache() -> IdentityError:
    return IdentityError(
        "vLLM's prefix cache may hold KV of earlier weights, so nothing built on it is stored; "
        "reset the prefix cache together with the connector's",
        reason="stale_prefix_cache",
    )


def _suspect_prefix() -> IdentityError:
    return IdentityError(
        "vLLM's prefix cache may hold KV that a refused request computed for this prompt, so "
        "nothing built on it is stored; reset the prefix cache together with the connector's",
        reason="suspect_prefix",
    )


def _lost_by_legacy_key(plan: Plan) -> IdentityError:
    return IdentityError(
        f"a legacy key would lose this request's identity ({plan.no_legacy}); phases 'dual' and "
        "'native' cache it",
        reason=f"legacy_{plan.no_legacy}",
    )
