"""How far a request's KV may be stored."""

import math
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


def next_final_at(request: VLLMRequest, final: int, config: Config, policy: Policy) -> float:
    """The fewest computed tokens with which `final_tokens` can be more than `final`."""
    prompt = request.num_prompt_tokens
    end = whole_chunks(final, config) + config.chunk_size
    if config.partial_chunks and final < prompt:
        end = min(end, prompt)
    if end > prompt and not policy.stores_decode:
        return math.inf
    return end + config.lookahead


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
