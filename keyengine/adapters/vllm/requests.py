"""Reads a `vllm.v1.request.Request`."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from keyengine.adapters.vllm.fields import LMCACHE_PREFIX, check_fields
from keyengine.adapters.vllm.interface import MediaFeature, VLLMRequest
from keyengine.adapters.vllm.loras import lora_on_disk
from keyengine.adapters.vllm.releases import token_mask_of, tokens_of
from keyengine.errors import IdentityError, RequestError, quote
from keyengine.producers.mm_hash import is_counter_id
from keyengine.request import Request
from keyengine.request.identity import LoRA, Media, PromptEmbeds

_FIELDS = ("all_token_ids", "mm_features", "lora_request", "cache_salt", "prompt_embeds")
_CONTENT_HASH = re.compile(r"[0-9a-f]{64}|[0-9a-f]{128}")


def to_request(engine_request: Any, *, waive: Collection[str] = ()) -> Request:
    """The prompt, the output so far, and all their identity.

    A LoRA is named by the digest of its files as they are now, or by its name if its path is
    no folder here. Only `VLLMAdapter` knows whether those files are what the engine has loaded.
    A field that may change KV and is in no key is refused, unless it is unlisted and in `waive`.
    """
    for field in _FIELDS:
        if not hasattr(engine_request, field):
            raise RequestError(
                f"the request is {quote(engine_request)}, which has no {field}; pass a "
                "vllm.v1.request.Request"
            )
    check_fields(engine_request, waive)
    lora_request = engine_request.lora_request
    return read_request(engine_request, lora_request and lora_on_disk(lora_request))


def read_request(
    engine_request: VLLMRequest, lora: LoRA | None, *, mark_uuids: bool = False
) -> Request:
    embeds = engine_request.prompt_embeds
    if embeds is not None:
        embeds = PromptEmbeds.from_array(embeds, token_mask_of(engine_request))
    features = engine_request.mm_features
    media = read_media(features, lora is not None, mark_uuids=mark_uuids) if features else None
    tokens = tokens_of(engine_request)
    salt = engine_request.cache_salt
    if options := lmcache_options(engine_request):
        return Request(tokens, media, lora, salt, embeds, request_configs=options)
    return Request(tokens, media, lora, salt, embeds)


def read_media(
    features: Iterable[MediaFeature], has_lora: bool, *, mark_uuids: bool
) -> list[Media]:
    """`mark_uuids` is for the releases that pass a client's uuid on with no mark."""
    items = []
    for feature in features:
        seen = feature.identifier
        position = feature.mm_position
        if position is None or not isinstance(seen, str):
            raise IdentityError(
                "a media item has no identifier or no position, so no key can bind it",
                reason="media_incomplete",
            )
        # Tower LoRA prefixes the LoRA's name or path. The lora producer binds its content.
        bare = feature.mm_hash
        identifier = bare if has_lora and bare and seen.endswith(f":{bare}") else seen
        if mark_uuids and not (_CONTENT_HASH.fullmatch(identifier) or is_counter_id(identifier)):
            identifier = f"uuid:{identifier}"
        legacy = None if identifier == seen else seen
        items.append(Media(identifier, position.offset, position.length, legacy))
    return items


def lmcache_options(engine_request: VLLMRequest) -> dict[str, Any]:
    """The `lmcache.*` entries of `kv_transfer_params`: tags, and options of storage."""
    sampling = engine_request.sampling_params
    arguments = None if sampling is None else sampling.extra_args
    if not arguments or not isinstance(arguments, Mapping):
        return {}
    params = arguments.get("kv_transfer_params")
    if not isinstance(params, Mapping):
        return {}
    return {name: value for name, value in params.items() if str(name).startswith(LMCACHE_PREFIX)}
