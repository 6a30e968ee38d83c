"""Keeps out the requests whose KV is not what their key says, or that may not reuse any."""

from collections.abc import Collection
from typing import Any

from keyengine.adapters.common.hf_config import placeholder_ids
from keyengine.adapters.vllm.fields import check_fields, transfer_params
from keyengine.adapters.vllm.interface import VLLMRequest
from keyengine.config import Config
from keyengine.errors import IdentityError
from keyengine.request import Request
from keyengine.request.tokens import find, pack

_FROM_A_PEER = ("do_remote_prefill", "remote_engine_id", "remote_prefiller", "remote_kv_source")


class Screen:
    """What the engine's own config asks of each request."""

    def __init__(self, vllm_config: Any, config: Config) -> None:
        model = vllm_config.model_config
        self._waived: Collection[str] = frozenset(config.waive)
        hf_config = getattr(model, "hf_config", None)
        placeholders = placeholder_ids(hf_config) if hasattr(hf_config, "to_dict") else []
        self._needles = {token: pack([token]) for token in placeholders}
        is_guarded = bool(placeholders or config.placeholder_token_ids)
        self._hides_media = model.multimodal_config is not None and not is_guarded
        prunes = getattr(model.multimodal_config, "video_pruning_rate", None)
        self._repositions_media = bool(prunes) and getattr(model, "uses_mrope", False)

    def check(self, source: VLLMRequest, first_item: int) -> None:
        """A request that this refuses may leave KV in vLLM's cache that no key describes."""
        check_fields(source, self._waived, first_item)
        if self._hides_media and not source.mm_features:
            params = transfer_params(source)
            if any(map(params.get, _FROM_A_PEER)):
                raise IdentityError(
                    "a peer sends this request's KV, and the model's config names no placeholder "
                    "that would show media in it; set placeholder_token_ids in the keyengine "
                    "config",
                    reason="placeholder",
                )

    def check_placeholders(self, request: Request, prompt_tokens: int) -> None:
        """Refuses a prompt whose media is not where and what its key says.

        A decode engine may get a prompt without its media, and their KV from another connector.
        Unlike the library's guard this accepts a span with no placeholder, since vLLM placed it.
        """
        start = 0
        if request.mm:
            if self._repositions_media:
                raise _pruned_media()
            for offset, end in sorted([(item.offset, item.end) for item in request.mm]):
                self._check_text(request, start, offset)
                start = max(start, end)
        self._check_text(request, start, prompt_tokens)

    def _check_text(self, request: Request, start: int, end: int) -> None:
        for token, needle in self._needles.items():
            if find(request.packed_tokens, needle, start, end) is not None:
                raise IdentityError(
                    f"the prompt holds the placeholder {token} and no media for it, so its KV "
                    "may be of media that another engine saw; send the media with the prompt",
                    reason="placeholder",
                )


def _pruned_media() -> IdentityError:
    return IdentityError(
        "with video pruning, vLLM corrects M-RoPE positions as it encodes each media item, so what "
        "follows a cached item would get other positions; remove --video-pruning-rate to cache "
        "prompts with media",
        reason="pruned_media",
    )


def check_pooling(source: VLLMRequest) -> None:
    pooling = getattr(source, "pooling_params", None)
    if pooling is not None and pooling.skip_reading_prefix_cache:
        raise IdentityError(
            "the pooler needs the hidden state of every token, so none may come from a cache",
            reason="whole_prompt",
        )
