"""Which KV caches the connectors can move, and which of them stock LMCache lays out otherwise."""

from typing import Any

from keyengine.adapters.lmcache.releases import kinds_of_group
from keyengine.errors import ConfigError

_WHOLE_PREFIX = {"FullAttentionManager", "FullAttentionSpec", "MLAAttentionSpec"}


def refuse_partial_kv(vllm_config: Any, kv_cache_config: Any) -> None:
    """A chunk is stored from the request's blocks, so all of them must hold its KV."""
    groups = () if kv_cache_config is None else kv_cache_config.kv_cache_groups
    kinds = {kind for group in groups for kind in kinds_of_group(group)}
    if len(groups) > 1 or kinds - _WHOLE_PREFIX:
        raise ConfigError(
            f"this model's KV cache has {len(groups)} group(s) of {', '.join(sorted(kinds))}, and "
            "the connector needs one group that keeps every token; for a sliding window try "
            "--disable-hybrid-kv-cache-manager or --disable-sliding-window",
            reason="kv_groups",
        )
    if vllm_config.parallel_config.decode_context_parallel_size > 1:
        raise ConfigError(
            "the connector cannot move KV that decode context parallelism splits; set "
            "--decode-context-parallel-size to 1",
            reason="kv_groups",
        )


def may_be_grouped(vllm_config: Any) -> bool:
    """Whether vLLM's hybrid KV manager may split these layers, as it does for stock LMCache.

    For our connectors vLLM has merged the groups already, so the models' configs must tell.
    """
    speculation = vllm_config.speculative_config
    models = [vllm_config.model_config, speculation and speculation.draft_model_config]
    return any(_has_partial_layers(model.hf_text_config.to_dict()) for model in models if model)


def _has_partial_layers(settings: dict[str, Any]) -> bool:
    # A model whose layers are all partial does not start at all.
    if kinds := settings.get("layer_types"):
        return len(set(kinds)) > 1 or "sliding_attention" in kinds
    return bool(settings.get("sliding_window") or settings.get("attention_chunk_size"))
