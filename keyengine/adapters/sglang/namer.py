"""Gives each request's pages their keys, for as long as it is sure which weights made them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from keyengine.adapters.common.bypass import Bypasses
from keyengine.adapters.common.lora_watch import LoRAWatch, SlotState
from keyengine.adapters.common.weights_watch import WeightsState, WeightsWatch, with_weight_version
from keyengine.adapters.sglang.fields import UNKEYED, check_fields
from keyengine.adapters.sglang.loras import AppliedWeights
from keyengine.adapters.sglang.portable import NO_VERSION
from keyengine.adapters.sglang.reqs import to_request
from keyengine.adapters.sglang.storage import PageNames
from keyengine.engine import KeyEngine
from keyengine.errors import IdentityError, KeyEngineError
from keyengine.request.identity import LoRA
from keyengine.tracker import Tracker

# Put before the extra_key of a request whose KV SGLang's own tree would take for another's.
_APART = "\x1fkeyengine-bypass:"
_OUTSIDE_THE_HASH = (*UNKEYED, "input_embeds", "positional_embed_overrides")
_LORA_ID_LENGTH = 32


@dataclass
class _NotedPages:
    epoch: int
    prompt_length: int
    tracker: Tracker | None = None  # None for a request that bypasses storage
    page_count: int = 0
    ends: tuple[str, ...] = ()  # the first and the last page that were noted

    def continues(self, req: Any, epoch: int) -> bool:
        """An abort replaces the prompt, and a stop can cut the output back."""
        tracked = 0 if self.tracker is None else self.tracker.token_count
        is_same = epoch == self.epoch and len(req.origin_input_ids) == self.prompt_length
        return is_same and tracked <= self.prompt_length + len(req.output_ids)


class Namer:
    """It runs on the scheduler's thread."""

    def __init__(
        self, engine: KeyEngine, loras: LoRAWatch, applied: AppliedWeights, capacity: int
    ) -> None:
        self.bypasses = Bypasses()
        self.pages = PageNames(capacity)
        self._loras = loras
        self._applied = applied
        # An update that states no weight_version leaves the old one in place.
        version = _weight_version()
        self._weights = WeightsWatch(
            version, partial(_engine_for, engine, version), retires_versions=True
        )
        self._epoch = 0

    @property
    def engine(self) -> KeyEngine:
        return self._weights.engine

    def before_weight_update(self) -> None:
        self._weights.begin_update()
        self._forget()

    def after_flush(self) -> None:
        self._weights.end_update()
        self._forget()

    def _forget(self) -> None:
        self._epoch += 1
        self.pages.clear()

    def note(self, req: Any) -> None:
        """Note the keys of all full pages that `req` has by now. It never raises a refusal."""
        earlier = noted = getattr(req, "_keyengine", None)
        if noted is None or not noted.continues(req, self._epoch):
            noted = req._keyengine = _NotedPages(self._epoch, len(req.origin_input_ids))
        elif noted.tracker is None:
            return
        try:
            if noted.tracker is None:
                noted.tracker = self._admit(req)
            self._advance(req, noted, noted.tracker)
        except KeyEngineError as error:
            self.bypasses.record(error)
            noted.tracker = None
        if earlier is None and noted.tracker is None and self._must_stand_apart(req):
            req.extra_key = _APART + (req.extra_key or "")

    def _must_stand_apart(self, req: Any) -> bool:
        """Otherwise its pages would be stored under the keys of a request with the same hashes."""
        try:
            check_fields(req, self.engine.config.waive)
        except IdentityError:
            return True
        return _is_confusable(req, self._loras)

    def _admit(self, req: Any) -> Tracker:
        if _is_confusable(req, self._loras):
            raise IdentityError(
                "SGLang's own hash would take this request's pages for another's, through its "
                "embeddings, its attention mask, or an extra_key that ends in a LoRA's id",
                reason="ambiguous_in_sglang",
            )
        self._weights.name(_weight_version())
        if self._weights.state is not WeightsState.NAMED:
            raise IdentityError(
                "the weights were updated; flush the cache, and give them a weight_version that "
                "was never used",
                reason="weights_updated",
            )
        whole = self._loras.digest(req.lora_id)
        digest = whole and self._applied.digest(req.lora_id, whole)
        known = {} if digest is None else {req.lora_id: LoRA(digest=digest)}
        return self.engine.track(to_request(req, adapters=known, waive=self.engine.config.waive))

    def _advance(self, req: Any, noted: _NotedPages, tracker: Tracker) -> None:
        from sglang.srt.mem_cache.radix_cache import RadixKey
        from sglang.srt.mem_cache.utils import get_storage_hash_str

        tracker.extend(req.output_ids[tracker.token_count - noted.prompt_length :])
        keys = tracker.keys
        config = self.engine.config
        # A waiting request is matched in every round of scheduling.
        if len(keys) == noted.page_count and all(page in self.pages for page in noted.ends):
            return
        tokens = req.origin_input_ids + req.output_ids
        radix_key = RadixKey.from_req(req, tokens, is_bigram=bool(config.lookahead))
        full_pages = radix_key[: len(keys) * config.chunk_size]
        pages = get_storage_hash_str(full_pages, page_size=config.chunk_size)
        self.pages.note(zip(pages, keys, strict=True))
        noted.page_count = len(keys)
        noted.ends = (pages[0], pages[-1])


def _is_confusable(req: Any, loras: LoRAWatch) -> bool:
    """Whether SGLang's hash leaves out something that decides the request's KV."""
    extra_key = req.extra_key or ""
    ends_in_lora_id = loras.state(extra_key[-_LORA_ID_LENGTH:]) is not SlotState.UNSEEN
    return (
        any(getattr(req, name, None) is not None for name in _OUTSIDE_THE_HASH)
        or extra_key.startswith(_APART)
        or (req.lora_id is None and ends_in_lora_id)
    )


def _engine_for(engine: KeyEngine, at_start: str | None, version: str | None) -> KeyEngine:
    """Only the weights that the server started with can be those that other engines load."""
    is_unversioned = engine.config.portable and version == at_start == NO_VERSION
    return engine if is_unversioned else with_weight_version(engine, version)


def _weight_version() -> str | None:
    from sglang.srt.runtime_context import get_serving

    version: str | None = get_serving().weight_version
    return version
