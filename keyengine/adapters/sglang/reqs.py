"""Turns SGLang's `Req` into a `Request`, undoing what SGLang folds into tokens and keys."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from keyengine.adapters.common.media import media_from_runs
from keyengine.adapters.sglang.fields import check_fields
from keyengine.errors import IdentityError, RequestError, quote
from keyengine.request import Request
from keyengine.request.identity import LoRA, Media, PromptEmbeds
from keyengine.request.limits import MAX_TOKEN_ID

EXTRA_KEY_TAG = "sglang.extra_key"
_FIRST_PAD_VALUE = 1_000_000
_PLACEHOLDER_FIELDS = {"IMAGE": "im_token_id", "VIDEO": "video_token_id", "AUDIO": "audio_token_id"}


def to_request(
    engine_request: Any, *, adapters: Mapping[str, LoRA] | None = None, waive: Collection[str] = ()
) -> Request:
    """The request for a `Req`: its prompt and the output so far.

    `adapters` gives the LoRA behind each `lora_id`. Without it the id serves as a name.
    `waive` names fields that the census lacks and that change no KV.
    """
    req = engine_request
    if not hasattr(req, "origin_input_ids") or not hasattr(req, "_user_cache_salt"):
        raise RequestError(f"the request is {quote(req)}; pass a Req of SGLang 1.0")
    check_fields(req, waive)
    tokens = list(req.origin_input_ids)
    media = _unpad(req, tokens)
    if max(tokens, default=0) > MAX_TOKEN_ID:
        raise _stray_pad()
    if req.input_embeds is not None:
        tokens = [0] * len(tokens)  # SGLang makes these ids up, and vLLM has zeros there
    # SGLang appends the lora_id to the caller's key, and media can replace its cache_salt.
    extra_key = (req.extra_key or "").removesuffix(req.lora_id or "")
    return Request(
        tokens + list(req.output_ids),
        mm=media,
        lora=_lora(req.lora_id, adapters),
        cache_salt=req._user_cache_salt,
        prompt_embeds=_embeddings(req, len(tokens)),
        tags={EXTRA_KEY_TAG: extra_key} if extra_key else None,
    )


def _lora(lora_id: str | None, adapters: Mapping[str, LoRA] | None) -> LoRA | None:
    if lora_id is None:
        return None
    if adapters is None:
        return LoRA(lora_id)
    if lora_id not in adapters:
        raise IdentityError(
            f"the content of the adapter with lora_id {quote(lora_id)} is unknown; load it from a "
            "local PEFT folder that does not change meanwhile",
            reason="adapter_unknown",
        )
    return adapters[lora_id]


def _unpad(req: Any, tokens: list[int]) -> list[Media]:
    """The request's media. In `tokens`, their pad values become placeholders again."""
    inputs = req.multimodal_inputs
    if inputs is None or not inputs.mm_items:
        return []
    if not inputs.has_causal_image_positions:
        raise IdentityError(
            "this model's media change the KV of tokens before them, which a span cannot say",
            reason="media_not_causal",
        )
    media = media_from_runs((item.cache_key.hex(), _runs(item)) for item in inputs.mm_items)
    # Where padding kept the length, the ids from before it tell each position's own token.
    earlier = req.origin_input_ids_unpadded
    is_aligned = len(earlier) == len(tokens)
    all_pads: set[int] = set()
    for item in inputs.mm_items:
        pads = set(item.padding_values())
        all_pads |= pads
        placeholder = getattr(inputs, _PLACEHOLDER_FIELDS.get(item.modality.name, ""), None)
        for start, length in _runs(item):
            for at in range(start, min(start + length, len(tokens))):
                if tokens[at] not in pads:
                    continue
                if is_aligned and earlier[at] < _FIRST_PAD_VALUE:
                    tokens[at] = earlier[at]
                elif placeholder is not None:
                    tokens[at] = placeholder
    if not all_pads.isdisjoint(tokens):
        raise _stray_pad()
    return media


def _runs(item: Any) -> Sequence[tuple[int, int]]:
    try:
        return [(first, last - first + 1) for first, last in item.offsets or ()]
    except (TypeError, ValueError):
        raise RequestError(
            "a media item's offsets are not pairs of its first and last position",
            reason="media_positions",
        ) from None


def _stray_pad() -> IdentityError:
    return IdentityError(
        "the prompt has a pad value outside its item's offsets, or one whose placeholder is "
        "unknown; pass the Req after the scheduler has added its media",
        reason="media_positions",
    )


def _embeddings(req: Any, prompt_length: int) -> PromptEmbeds | None:
    overrides = req.positional_embed_overrides
    if req.input_embeds is None and overrides is None:
        return None
    import torch

    rows: list[bytes | None] = [None] * prompt_length
    try:
        if req.input_embeds is not None:
            rows = list(PromptEmbeds.from_array(torch.as_tensor(req.input_embeds)).rows)
        if overrides is not None:
            digests = PromptEmbeds.from_array(overrides.embeds).rows
            for position, row in zip(overrides.positions, digests, strict=True):
                rows[position] = row
    except (IndexError, TypeError, ValueError):
        raise RequestError(
            "the request's embeddings are ragged, or lie outside its prompt; pass one row for each "
            "position"
        ) from None
    return PromptEmbeds(tuple(rows))
