"""Reads a `vllm.v1.request.Request`. A field that a release lacks counts as absent."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from keyengine.adapters.vllm.lora_files import current_lora
from keyengine.errors import IdentityError, RequestError, quote
from keyengine.identity import LoRA, Media, PromptEmbeds
from keyengine.producers.mm_hash import is_counter_id
from keyengine.request import Request

_FIELDS = ("all_token_ids", "mm_features", "lora_request", "cache_salt", "prompt_embeds")
_CONTENT_HASH = re.compile(r"[0-9a-f]{64}|[0-9a-f]{128}")


def to_request(engine_request: Any) -> Request:
    """The prompt, the output so far, and all their identity.

    An adapter is named by the digest of its files as they are now, or by its name if its path is
    no folder here. Only `VLLMAdapter` knows whether those files are what the engine has loaded.
    """
    for field in _FIELDS:
        if not hasattr(engine_request, field):
            raise RequestError(
                f"the request is {quote(engine_request)}, which has no {field}; pass a "
                "vllm.v1.request.Request"
            )
    lora_request = engine_request.lora_request
    return read_request(engine_request, lora_request and current_lora(lora_request))


def read_request(engine_request: Any, lora: LoRA | None, *, mark_uuids: bool = False) -> Request:
    embeds = engine_request.prompt_embeds
    if embeds is not None:
        mask = getattr(engine_request, "prompt_is_token_ids", None)
        embeds = PromptEmbeds.from_array(embeds, mask)
    # Where it exists this is an int32 array, which is read with no object for each token.
    tokens = getattr(engine_request, "prefill_token_ids", None)
    return Request(
        engine_request.all_token_ids[:] if tokens is None else tokens,
        mm=read_media(engine_request.mm_features or (), lora is not None, mark_uuids=mark_uuids),
        lora=lora,
        cache_salt=engine_request.cache_salt,
        prompt_embeds=embeds,
        request_configs=lmcache_options(engine_request),
    )


def read_media(features: Iterable[Any], has_lora: bool, *, mark_uuids: bool) -> list[Media]:
    """`mark_uuids` is for the releases that pass a client's uuid on with no mark."""
    items = []
    for feature in features:
        seen, position = feature.identifier, feature.mm_position
        if position is None or not isinstance(seen, str):
            raise IdentityError(
                "a media item has no identifier or no position, so no key can bind it",
                reason="media_incomplete",
            )
        # Tower LoRA prefixes the adapter's name or path. The lora producer binds its content.
        bare = getattr(feature, "mm_hash", None)
        identifier = bare if has_lora and bare and seen.endswith(f":{bare}") else seen
        if mark_uuids and not (_CONTENT_HASH.fullmatch(identifier) or is_counter_id(identifier)):
            identifier = f"uuid:{identifier}"
        legacy = None if identifier == seen else seen
        items.append(Media(identifier, position.offset, position.length, legacy))
    return items


def lmcache_options(engine_request: Any) -> dict[str, Any]:
    """The `lmcache.*` entries of `kv_transfer_params`: tags, and options of storage."""
    arguments = getattr(engine_request.sampling_params, "extra_args", None)
    params = arguments.get("kv_transfer_params") if isinstance(arguments, Mapping) else None
    if not isinstance(params, Mapping):
        return {}
    return {name: value for name, value in params.items() if str(name).startswith("lmcache.")}
