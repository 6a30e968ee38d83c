"""The keys of one vLLM request. Nothing here raises: a refused request gets an empty plan."""

import enum
import logging
from typing import Any, Protocol

from keyengine.adapters.vllm.interface import VLLMRequest
from keyengine.adapters.vllm.screening import check_pooling
from keyengine.adapters.vllm.shared import SchedulerState
from keyengine.adapters.vllm.tracking import RequestTracker, logged_request
from keyengine.adapters.vllm.weights import Weights
from keyengine.errors import IdentityError, KeyEngineError
from keyengine.key import SCHEMA
from keyengine.legacy.plan import Plan

_logger = logging.getLogger("keyengine")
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


class RequestKeys:
    """One tracker that follows one vLLM request, as it decodes, streams or is preempted."""

    def __init__(self, adapter: _Adapter, engine_request: Any) -> None:
        self._shared = adapter.shared
        self._source: VLLMRequest = engine_request
        self._state = _State.NEW
        self._weights: Weights | None = None
        self._tracker: RequestTracker | None = None
        self._first_refusal: str | None = None
        self._local_hit_tokens = 0
        self._schemas_read: set[int] = set()
        self._shared.running[self] = self._source

    def start(self, local_hit_tokens: int = 0) -> Plan:
        """The plan of a request that holds no KV of its own yet: a new one, or a preempted one.

        `local_hit_tokens` is what vLLM's own prefix cache gives it. If other weights or a refused
        request may have made that KV, the plan writes nothing.
        """
        lora_request = self._source.lora_request
        prefix_cache = self._shared.prefix_cache
        self._local_hit_tokens = local_hit_tokens
        refusal = self._screen()
        weights = None
        try:
            weights = self._shared.weights.identify(lora_request)
            if refusal is not None:
                raise refusal
            check_pooling(self._source)
            self._track(weights)
        except KeyEngineError as error:
            self._enter(_State.BYPASSING, error)
            return _BYPASS
        finally:
            prefix_cache.note(lora_request, weights)  # vLLM caches a refused request's KV too
        self._state = _State.CACHING
        if local_hit_tokens and prefix_cache.is_mixed(lora_request):
            self._enter(_State.READ_ONLY, _stale_prefix_cache())
        elif local_hit_tokens and self._shared.suspects.are_in_hit(self._source, local_hit_tokens):
            self._enter(_State.READ_ONLY, _suspect_prefix())
        return self._current_plan()

    def plan(self) -> Plan:
        """The plan for the tokens that the request has now. Ask again before each store."""
        if self._state is _State.NEW:
            return self.start(self._source.num_computed_tokens)
        # Each part of a streaming request has parameters of its own.
        if self._source.resumable and (refusal := self._screen()):
            self._enter(_State.BYPASSING, refusal)
        if self._state is _State.BYPASSING:
            return _BYPASS
        lora_request = self._source.lora_request
        try:
            if self._shared.weights.identify(lora_request) != self._weights:
                raise _weights_changed()
        except KeyEngineError as error:
            self._enter(_State.BYPASSING, error)
            self._shared.prefix_cache.note(lora_request, None)
            return _BYPASS
        return self._current_plan()

    def finish(self) -> None:
        """Call when the request ends. It goes to the request log, if there is one."""
        self._shared.running.pop(self, None)
        self._shared.suspects.release(self)
        log = self._shared.log
        if log is None:
            return
        lora = None if self._weights is None else self._weights.lora
        used_legacy_keys = bool(self._schemas_read - {SCHEMA})
        try:
            request = logged_request(self._source, lora, self._shared.release)
            log.write(request, request_id=self._source.request_id, bypassed=not used_legacy_keys)
        except KeyEngineError as error:
            _logger.warning("a request is missing from the request log: %s", error)

    def _screen(self) -> IdentityError | None:
        try:
            self._shared.screen.check(self._source)
        except IdentityError as refusal:
            self._shared.suspects.note(self, self._source, self._local_hit_tokens)
            return refusal
        return None

    def _track(self, weights: Weights) -> None:
        if self._tracker is None or weights != self._weights:
            self._tracker = None
            shared = self._shared
            self._tracker = RequestTracker(self._source, weights, shared.release, shared.screen)
            self._weights = weights

    def _current_plan(self) -> Plan:
        assert self._tracker is not None  # true in the states CACHING and READ_ONLY
        try:
            plan = self._tracker.plan()
            if not plan.reads:
                raise _lost_by_legacy_key(plan)
        except KeyEngineError as error:
            self._tracker = None
            self._enter(_State.BYPASSING, error)
            return _BYPASS
        for chain in plan.reads:
            self._schemas_read.add(chain.schema)
        if self._state is _State.READ_ONLY:
            return Plan(plan.reads, (), plan.no_legacy)
        return plan

    def _enter(self, state: _State, cause: KeyEngineError) -> None:
        """A request is counted once, however often it is refused."""
        self._state = state
        if self._first_refusal is None:
            self._first_refusal = cause.reason
            self._shared.bypasses.record(cause)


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


def _weights_changed() -> IdentityError:
    return IdentityError(
        "the weights changed while the request ran, so its KV is of no one version",
        reason="weights_changed",
    )


def _lost_by_legacy_key(plan: Plan) -> IdentityError:
    return IdentityError(
        f"a legacy key would lose this request's identity ({plan.no_legacy}); phases 'dual' and "
        "'native' cache it",
        reason=f"legacy_{plan.no_legacy}",
    )
