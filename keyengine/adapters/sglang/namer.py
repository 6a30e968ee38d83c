"""Gives each request's pages their keys, for as long as it is sure which weights made them."""

from dataclasses import dataclass
from typing import Any

from keyengine.adapters.bypass import Bypasses
from keyengine.adapters.sglang.reqs import UNKEYED, to_request
from keyengine.adapters.sglang.storage import PageNames
from keyengine.engine import KeyEngine
from keyengine.errors import IdentityError, KeyEngineError
from keyengine.identity import LoRA
from keyengine.tracker import Tracker

# Put before the extra_key of a request whose KV SGLang's own tree would take for another's.
_APART = "\x1fkeyengine-bypass:"
_OUTSIDE_THE_HASH = (*UNKEYED, "input_embeds", "positional_embed_overrides")
_LORA_ID_LENGTH = 32


@dataclass
class _Progress:
    epoch: int
    prompt_length: int
    tracker: Tracker | None = None  # None for a request that bypasses storage
    page_count: int = 0
    ends: tuple[str, ...] = ()  # the first and the last page that were noted

    def continues(self, req: Any, epoch: int) -> bool:
        """An abort replaces the prompt, and a stop can cut the output back."""
        tracked = 0 if self.tracker is None else self.tracker.token_count
        is_same = (epoch, len(req.origin_input_ids)) == (self.epoch, self.prompt_length)
        return is_same and tracked <= self.prompt_length + len(req.output_ids)


class Namer:
    """It runs on the scheduler's thread."""

    def __init__(self, engine: KeyEngine, adapters: dict[str, LoRA | None], capacity: int) -> None:
        self.engine, self.bypasses, self.pages = engine, Bypasses(), PageNames(capacity)
        self._adapters = adapters
        self._version = _weight_version()
        self._used_versions = {self._version}
        self._retired_versions: set[str | None] = set()
        self._holds_old_kv = False
        self._epoch = 0

    def before_weight_update(self) -> None:
        self._retired_versions |= self._used_versions
        self._holds_old_kv = True
        self._forget()

    def after_flush(self) -> None:
        self._holds_old_kv = False
        self._forget()

    def _forget(self) -> None:
        self._epoch += 1
        self.pages.clear()

    def note(self, req: Any) -> None:
        """Note the keys of all full pages that `req` has by now. It never raises a refusal."""
        earlier = progress = getattr(req, "_keyengine", None)
        if progress is None or not progress.continues(req, self._epoch):
            progress = req._keyengine = _Progress(self._epoch, len(req.origin_input_ids))
        elif progress.tracker is None:
            return
        try:
            if progress.tracker is None:
                progress.tracker = self._admit(req)
            self._advance(req, progress, progress.tracker)
        except KeyEngineError as error:
            self.bypasses.record(error)
            progress.tracker = None
        if earlier is None and _is_confusable(req, self._adapters):
            req.extra_key = _APART + (req.extra_key or "")

    def _admit(self, req: Any) -> Tracker:
        if _is_confusable(req, self._adapters):
            raise IdentityError(
                "SGLang's own hash would take this request's pages for another's, through its "
                "embeddings, its attention mask, or an extra_key that ends in an adapter's id",
                reason="ambiguous_in_sglang",
            )
        version = _weight_version()
        if self._holds_old_kv or version in self._retired_versions:
            raise IdentityError(
                "the weights were updated; flush the cache, and give them a weight_version that "
                "was never used",
                reason="weights_updated",
            )
        if version != self._version:
            self.engine = self.engine.derive(namespace={"weight_version": version})
            self._version = version
        self._used_versions.add(version)
        known = self._adapters.get(req.lora_id)
        return self.engine.track(to_request(req, adapters={req.lora_id: known} if known else {}))

    def _advance(self, req: Any, progress: _Progress, tracker: Tracker) -> None:
        from sglang.srt.mem_cache.radix_cache import RadixKey
        from sglang.srt.mem_cache.utils import get_storage_hash_str

        tracker.extend(req.output_ids[tracker.token_count - progress.prompt_length :])
        keys, config = tracker.keys, self.engine.config
        # A waiting request is matched in every round of scheduling.
        if len(keys) == progress.page_count and all(page in self.pages for page in progress.ends):
            return
        tokens = req.origin_input_ids + req.output_ids
        radix_key = RadixKey.from_req(req, tokens, is_bigram=bool(config.lookahead))
        full_pages = radix_key[: len(keys) * config.chunk_size]
        pages = get_storage_hash_str(full_pages, page_size=config.chunk_size)
        self.pages.note(zip(pages, keys, strict=True))
        progress.page_count, progress.ends = len(keys), (pages[0], pages[-1])


def _is_confusable(req: Any, adapters: dict[str, LoRA | None]) -> bool:
    """Whether SGLang's hash leaves out something that decides the request's KV."""
    extra_key = req.extra_key or ""
    return (
        any(getattr(req, name, None) is not None for name in _OUTSIDE_THE_HASH)
        or extra_key.startswith(_APART)
        or (req.lora_id is None and extra_key[-_LORA_ID_LENGTH:] in adapters)
    )


def _weight_version() -> str | None:
    from sglang.srt.runtime_context import get_serving

    version: str | None = get_serving().weight_version
    return version
