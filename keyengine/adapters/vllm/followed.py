"""What the scheduler and a connector both need done for a request. Each thing is done once."""

import logging

from keyengine.adapters.vllm.interface import VLLMRequest
from keyengine.adapters.vllm.shared import SchedulerState
from keyengine.adapters.vllm.tracking import Reading, logged_request
from keyengine.adapters.vllm.weights import Weights
from keyengine.errors import IdentityError, KeyEngineError
from keyengine.request.identity import LoRA

_logger = logging.getLogger("keyengine")


class FollowedRequest:
    def __init__(self, source: VLLMRequest, shared: SchedulerState) -> None:
        self.source = source
        self.used_legacy_keys = False
        self._shared = shared
        self._is_screened = False
        self._refusal: IdentityError | None = None
        self._reading: Reading | None = None
        self._lora: LoRA | None = None
        self._is_counted = False
        self._is_finished = False

    def screen(self) -> IdentityError | None:
        """Why its fields keep it out of every cache, if they do."""
        # Each part of a streaming request has parameters of its own.
        if not self._is_screened or self.source.resumable:
            self._is_screened = True
            self._refusal = None
            try:
                self._shared.screen.check(self.source)
            except IdentityError as refusal:
                self._refusal = refusal.with_traceback(None)
        return self._refusal

    def read(self, weights: Weights) -> Reading:
        """For a new chain of keys under `weights`."""
        if self._reading is None:
            shared = self._shared
            self._reading = Reading(self.source, weights.lora, shared.release, shared.screen)
        self._lora = weights.lora if weights.doubt is None else None
        return self._reading

    def forget_reading(self) -> None:
        """A chain could not follow it. Should the request start anew, it is read as it is then."""
        self._reading = None

    def count_bypass(self, cause: KeyEngineError) -> None:
        """Only the first cause counts."""
        if not self._is_counted:
            self._is_counted = True
            self._shared.bypasses.record(cause, self.source.request_id)

    def finish(self) -> None:
        log = self._shared.log
        if log is None or self._is_finished:
            return
        self._is_finished = True
        try:
            request = logged_request(self.source, self._lora, self._shared.release)
            request_id = self.source.request_id
            log.write(request, request_id=request_id, bypassed=not self.used_legacy_keys)
        except KeyEngineError as error:
            _logger.warning("a request is missing from the request log: %s", error)
