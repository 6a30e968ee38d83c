"""What the scheduler and a connector both need done for a request. Each thing is done once."""

from msgspec.structs import replace

from keyengine.adapters.vllm.interface import VLLMRequest
from keyengine.adapters.vllm.shared import SchedulerState
from keyengine.adapters.vllm.tracking import Reading, logged_request
from keyengine.adapters.vllm.weights import Weights
from keyengine.engine import KeyEngine
from keyengine.errors import IdentityError, KeyEngineError
from keyengine.logs import Outcome
from keyengine.logs.served import Served
from keyengine.request import Request
from keyengine.request.identity import LoRA

_NO_OUTCOME = Outcome()


class FollowedRequest:
    def __init__(self, source: VLLMRequest, shared: SchedulerState) -> None:
        self.source = source
        self.used_legacy_keys = False
        self._shared = shared
        self._is_screened = False
        self._passed_items = 0  # of its media
        self._refusal: IdentityError | None = None
        self._reading: Reading | None = None
        self._lora: LoRA | None = None
        self._is_counted = False
        self._engine: KeyEngine | None = None
        self._outcome = _NO_OUTCOME
        self._ticket = None if shared.log is None else shared.log.begin()

    def screen(self) -> IdentityError | None:
        """Why its fields keep it out of every cache, if they do."""
        # Each part of a streaming request has parameters of its own.
        if not self._is_screened or self.source.resumable:
            self._is_screened = True
            self._refusal = None
            try:
                self._shared.screen.check(self.source, self._passed_items)
                self._passed_items = len(self.source.mm_features or ())
            except IdentityError as refusal:
                self._refusal = refusal.with_traceback(None)
        return self._refusal

    def read(self, weights: Weights) -> Reading:
        """For a new chain of keys under `weights`."""
        if self._reading is None:
            shared = self._shared
            self._reading = Reading(self.source, weights.lora, shared.marks_uuids, shared.screen)
        self._lora = weights.lora if weights.doubt is None else None
        self._engine = weights.engine
        return self._reading

    def forget_reading(self) -> None:
        """A chain could not follow it. Should the request start anew, it is read as it is then."""
        self._reading = None

    def count_bypass(self, cause: KeyEngineError) -> None:
        """Only the first cause counts."""
        if not self._is_counted:
            self._is_counted = True
            self._outcome = replace(self._outcome, bypass_reason=cause.reason)
            self._shared.bypasses.record(cause, self.source.request_id)

    def count_hit(self, schema: int, tokens: int) -> None:
        """It loads `tokens` from the cache. What it loads after a preemption may be its own."""
        if not self.source.num_preemptions:
            self._outcome = replace(self._outcome, hit_tokens=tokens, hit_schema=schema)

    def finish(self) -> None:
        shared = self._shared
        if shared.log is None or self._ticket is None or self._ticket.is_used:
            return
        request: Request | str
        try:
            request = logged_request(self.source, self._lora, shared.release)
        except KeyEngineError as error:
            request = error.reason
        served = Served(
            self.source.request_id,
            request,
            self._engine or shared.weights.engine,
            self._outcome,
            bypassed=not self.used_legacy_keys,
        )
        shared.log.write(self._ticket, served)
