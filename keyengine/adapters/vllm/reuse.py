"""Lets a model in only if the KV of a prefix is of use to every prompt that starts with it."""

import dis
from collections.abc import Iterator
from typing import Any

from keyengine.adapters.vllm.kv_specs import layer_specs
from keyengine.errors import ConfigError

# vLLM's cache takes recurrent state too, in some releases only when asked.
_CAUSAL = ("decoder", "hybrid", "attention_free")


def refuse_unless_reusable(vllm_config: Any, kv_cache_config: Any) -> None:
    """An operator may turn prefix caching off. What counts is whether vLLM would allow it."""
    for obstacle in _obstacles(vllm_config, kv_cache_config):
        raise ConfigError(
            f"this model cannot reuse the KV of a prefix, since {obstacle}; serve it without "
            "keyengine",
            reason="prefix_not_reusable",
        )


def _obstacles(vllm_config: Any, kv_cache_config: Any) -> Iterator[str]:
    model = vllm_config.model_config
    attention = getattr(model, "attn_type", "decoder")
    if attention not in _CAUSAL:
        yield f"its attention is of type {attention!r}"
    if getattr(model, "pooler_config", None) and not model.is_prefix_caching_supported:
        yield "its pooler needs the hidden state of every token"
    hf_config = getattr(model, "hf_config", None)
    if _attends_both_ways(hf_config) or _attends_both_ways(model.hf_text_config):
        yield "its config makes a prompt attend both ways"
    if any(getattr(spec, "non_causal", False) for spec in layer_specs(kv_cache_config)):
        yield "some of its layers attend both ways"
    if getattr(hf_config, "rswa_window", None):
        yield "its mask depends on where the prompt ends"
    scheduler = getattr(getattr(vllm_config, "scheduler_config", None), "scheduler_cls", None)
    if "PrefixLM" in str(scheduler):
        yield "it is served as a prefix LM"
    is_cache_on = getattr(vllm_config.cache_config, "enable_prefix_caching", True)
    if not is_cache_on and _hook_turns_caching_off(model):
        yield "vLLM turns its own prefix cache off for it"


def _attends_both_ways(hf_config: Any) -> bool:
    """Attention within one media item may: the key of each of its chunks holds the whole item."""
    return (
        getattr(hf_config, "is_causal", True) is False
        or getattr(hf_config, "use_bidirectional_attention", None) in (True, "all")
        or bool(getattr(hf_config, "prefix_lm", False))
        or getattr(hf_config, "canvas_length", None) is not None
    )


def _hook_turns_caching_off(model: Any) -> bool:
    """vLLM keeps no record of who turned it off, and a model's hook is not safe to run twice."""
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    hook = MODELS_CONFIG_MAP.get(getattr(model, "architecture", None))
    return any(
        (step.opname, step.argval) == ("STORE_ATTR", "enable_prefix_caching")
        for base in getattr(hook, "__mro__", ())
        if hasattr(base, "verify_and_update_config")
        for step in dis.get_instructions(base.verify_and_update_config)
    )
