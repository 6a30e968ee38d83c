"""Keeps chains of keys level with a vLLM request, which changes under them."""

from collections.abc import Callable
from typing import Any

from keyengine.adapters.vllm.interface import VLLMRequest
from keyengine.adapters.vllm.releases import Release
from keyengine.adapters.vllm.requests import lmcache_options, read_media, read_request
from keyengine.adapters.vllm.screening import Screen
from keyengine.engine import KeyEngine
from keyengine.errors import IdentityError
from keyengine.legacy.plan import Plan
from keyengine.request import TAG_PREFIX, Request
from keyengine.request.identity import LoRA, Media
from keyengine.tracker import Tracker


class Reading:
    """A request's identity, read once for all its chains."""

    def __init__(
        self, source: VLLMRequest, lora: LoRA | None, mark_uuids: bool, screen: Screen
    ) -> None:
        self.source = source
        self._mark_uuids = mark_uuids
        self._tags = _tags(source) if source.resumable else None
        self.prompt_tokens = source.num_prompt_tokens
        self.tokens = source.num_tokens
        self.request = read_request(source, lora, mark_uuids=mark_uuids)
        screen.check_placeholders(self.request, self.prompt_tokens)
        self._streamed_media: list[Media] = []

    def streamed_media(self) -> list[Media]:
        """The media of the parts that came after `request` was read."""
        source = self.source
        if _tags(source) != self._tags:
            raise IdentityError(
                "a streaming request changed its tags; send the same ones with each part",
                reason="tags_changed",
            )
        known = len(self.request.mm) + len(self._streamed_media)
        self._streamed_media += read_media(
            source.mm_features[known:], source.lora_request is not None, mark_uuids=self._mark_uuids
        )
        return self._streamed_media


class Chain:
    """A request's keys under one engine. Of no further use once it has raised.

    Most requests are keyed once, which takes no tracker. Unless `will_grow` is set, as it must
    be for a streaming request, one is made only if the tokens are others when keys are next needed.
    """

    def __init__(
        self,
        reading: Reading,
        engine: KeyEngine,
        lora: LoRA | None,
        will_grow: bool,
        rename: Callable[[Media], Media] | None = None,
    ) -> None:
        self._reading = reading
        self._rename = rename
        self._prompt_tokens = reading.prompt_tokens
        self._streamed_items = 0
        request = reading.request
        if lora != request.lora:
            request = request.replace(lora=lora)
        if rename is not None and (media := tuple(map(rename, request.mm))) != request.mm:
            request = request.replace(mm=media)
        self._engine = engine
        self._request = request
        self._tracker = engine.track(request) if will_grow else None
        self._first_plan = None if will_grow else engine.plan(request)

    def plan(self) -> Plan:
        """For the tokens and media that the request has now."""
        reading = self._reading
        source = reading.source
        if (
            self._first_plan is not None
            and source.num_tokens == reading.tokens
            and source.num_prompt_tokens == reading.prompt_tokens
        ):
            return self._first_plan
        return self.level().plan

    def level(self) -> Tracker:
        """The tracker, with the tokens and media that the request has now."""
        source = self._reading.source
        tracker = self._tracker
        if tracker is None:
            tracker = self._tracker = self._engine.track(self._request)
            self._first_plan = None
        prompt_tokens = source.num_prompt_tokens
        # A streamed part takes the place of the last output token, and a prefill engine's
        # connector may drop the end of a prompt.
        if prompt_tokens < self._prompt_tokens or (
            source.resumable and prompt_tokens > self._prompt_tokens
        ):
            tracker.truncate(min(self._prompt_tokens, prompt_tokens))
            self._prompt_tokens = prompt_tokens
        elif source.resumable and tracker.token_count == prompt_tokens + 1:
            tracker.truncate(prompt_tokens)  # an empty part would leave the prompt as it was
        media = self._new_media() if source.resumable else ()
        known = tracker.token_count
        if media or source.num_tokens > known:
            tracker.extend(source.all_token_ids[known:], media)
        return tracker

    def _new_media(self) -> list[Media]:
        media = self._reading.streamed_media()[self._streamed_items :]
        self._streamed_items += len(media)
        return media if self._rename is None else list(map(self._rename, media))


def logged_request(source: VLLMRequest, lora: LoRA | None, release: Release) -> Request:
    """A LoRA that was never identified is logged by its name, so that the log still shows it."""
    if lora is None and source.lora_request is not None:
        lora = LoRA(source.lora_request.lora_name)
    return read_request(source, lora, mark_uuids=not release.marks_client_uuids)


def _tags(source: VLLMRequest) -> dict[str, Any]:
    options = lmcache_options(source)
    return {name: value for name, value in options.items() if name.startswith(TAG_PREFIX)}
