"""Keeps a tracker level with a vLLM request, which changes under it."""

from typing import Any

from keyengine.adapters.vllm.interface import VLLMRequest
from keyengine.adapters.vllm.releases import Release
from keyengine.adapters.vllm.requests import lmcache_options, read_media, read_request
from keyengine.adapters.vllm.screening import Screen
from keyengine.adapters.vllm.weights import Weights
from keyengine.errors import IdentityError
from keyengine.legacy.plan import Plan
from keyengine.request import TAG_PREFIX, Request
from keyengine.request.identity import LoRA, Media


class RequestTracker:
    """Of no further use once it has raised."""

    def __init__(
        self, source: VLLMRequest, weights: Weights, release: Release, screen: Screen
    ) -> None:
        self._source = source
        self._mark_uuids = not release.marks_client_uuids
        self._prompt_tokens = source.num_prompt_tokens
        self._media_count = len(source.mm_features)
        self._tags = _tags(source)
        request = read_request(source, weights.lora, mark_uuids=self._mark_uuids)
        screen.check_placeholders(request, self._prompt_tokens)
        self._tracker = weights.engine.track(request)

    def plan(self) -> Plan:
        """The plan for the tokens and media that the request has now."""
        source = self._source
        tracker = self._tracker
        media = self._follow_stream() if source.resumable else []
        if media or source.num_tokens > tracker.token_count:
            tracker.extend(source.all_token_ids[tracker.token_count :], media)
        return tracker.plan

    def _follow_stream(self) -> list[Media]:
        """Cut the tracker back to what is settled, and give the media that came since."""
        source = self._source
        if _tags(source) != self._tags:
            raise IdentityError(
                "a streaming request changed its tags; send the same ones with each part",
                reason="tags_changed",
            )
        # A new part takes the place of the last output token, and only the prompt is settled.
        self._tracker.truncate(self._prompt_tokens)
        media = read_media(
            source.mm_features[self._media_count :],
            source.lora_request is not None,
            mark_uuids=self._mark_uuids,
        )
        self._prompt_tokens = source.num_prompt_tokens
        self._media_count += len(media)
        return media


def logged_request(source: VLLMRequest, lora: LoRA | None, release: Release) -> Request:
    """A LoRA that was never identified is logged by its name, so that the log still shows it."""
    if lora is None and source.lora_request is not None:
        lora = LoRA(source.lora_request.lora_name)
    return read_request(source, lora, mark_uuids=not release.marks_client_uuids)


def _tags(source: VLLMRequest) -> dict[str, Any]:
    options = lmcache_options(source)
    return {name: value for name, value in options.items() if name.startswith(TAG_PREFIX)}
