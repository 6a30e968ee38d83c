"""The cache figures that LMCache's own connectors add to a response's `kv_transfer_params`."""

from typing import Any

from keyengine.adapters.lmcache.admission import Admission
from keyengine.adapters.vllm.fields import transfer_params
from keyengine.adapters.vllm.interface import VLLMRequest
from keyengine.adapters.vllm.releases import Release


def mp_figures(request: VLLMRequest, admission: Admission | None) -> dict[str, Any] | None:
    """For a request that names `cached_token_stats`."""
    if "cached_token_stats" not in transfer_params(request) or _is_answered_by_another(request):
        return None
    local = admission.local_tokens if admission else 0
    found = admission.hit_tokens if admission else 0
    counts = {
        "num_vllm_cached_tokens": local,
        "num_lmcache_cached_tokens": found,
        "num_lmcache_extra_cached_tokens": max(found - local, 0),
    }
    return {"cached_token_stats": counts}


def in_process_figures(
    request: VLLMRequest, admission: Admission | None, lmcache_config: Any
) -> dict[str, Any] | None:
    if _is_answered_by_another(request):
        return None
    figures: dict[str, Any] = {}
    if (
        "ret_first_tok" in transfer_params(request)
        and request.num_tokens > request.num_prompt_tokens
    ):
        figures["first_tok"] = request.all_token_ids[request.num_prompt_tokens]
    if lmcache_config.get_extra_config_value("enable_cache_usage_details_in_response", False):
        figures["num_lmcache_cached_tokens"] = admission.hit_tokens if admission else 0
    return figures or None


def _is_answered_by_another(request: VLLMRequest) -> bool:
    """A prefill engine's transfer connector tells the decode engine where the KV is."""
    is_prefill = bool(transfer_params(request).get("do_remote_decode"))
    return is_prefill and not Release.installed().merges_transfer_params
