"""How far a request's KV may be stored."""

from typing import Any

from keyengine.adapters.lmcache.transfers import Policy
from keyengine.adapters.vllm.interface import VLLMRequest
from keyengine.config import Config


def final_tokens(request: VLLMRequest, computed: int, config: Config, policy: Policy) -> int:
    """The end of the last chunk whose KV is final once `computed` tokens are."""
    prompt = request.num_prompt_tokens
    # Draft KV is final only once the tokens that it looks ahead to are computed.
    ready = min(computed, request.num_tokens) - config.lookahead
    if not policy.stores_decode:
        ready = min(ready, prompt)
    if config.partial_chunks and ready == prompt:
        return ready
    return whole_chunks(ready, config)


def allowed_tokens(
    request: VLLMRequest, options: dict[str, Any], ready: int, config: Config, policy: Policy
) -> int:
    """What the request's priority and its own options leave of `ready`."""
    limit = policy.priority_limit
    if options.get("lmcache.skip_save") or (limit is not None and request.priority > limit):
        return 0
    most = options.get("lmcache.max_offload_tokens")
    if isinstance(most, int) and most < ready:
        return whole_chunks(most, config)
    return ready


def whole_chunks(tokens: int, config: Config) -> int:
    return max(tokens - tokens % config.chunk_size, 0)
