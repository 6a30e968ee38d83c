"""Lets in the models whose prefixes can be reused: causal decoders that keep KV for each token."""

import re
from collections.abc import Mapping
from typing import Any

from keyengine.adapters.common import hf_config as hf
from keyengine.adapters.common.causality import check_causal
from keyengine.errors import ConfigError, quote

_GENERATES = re.compile(
    r"\w+For(CausalLM|ConditionalGeneration|MultimodalLM)\w*"
    r"|(GPT2|QWen)LMHeadModel|LlavaLlamaModel"
)
_STATE_SETTING = re.compile(r"(mamba|ssm|linear_conv|linear_attn)_\w+|conv_L_cache|conv_kernel")
_STATE_LAYER = re.compile(r"linear|mamba|conv|recurrent|hybrid")
_LAYER_LISTS = ("layer_types", "layers_block_type", "block_types")
# The others drop or skip tokens by what the rest of the prompt holds, or by its length.
_CAUSAL_SPARSITY = ("dsa", "deepseek_v4", "minimax_m3")


def check_model(llm_args: Any, hf_config: Any) -> None:
    fields = _overridden(hf.as_mapping(hf_config), getattr(llm_args, "model_kwargs", None) or {})
    check_causal(fields)
    # The engine builds the first one.
    for architecture in (fields.get("architectures") or [])[:1]:
        if not _GENERATES.fullmatch(str(architecture)):
            raise _refusal(f"{quote(architecture)} is not known to be a causal language model")
    if fields.get("is_encoder_decoder"):
        raise _refusal("this model's KV depends on an encoder's input")
    if any(map(_keeps_a_state, hf.language_sections(fields))):
        raise _refusal("this model has layers that keep a state, which no chunk of KV holds")
    if "STAR" in str(getattr(llm_args, "attn_backend", "")).upper():
        raise _refusal("attn_backend is star attention, which cuts the prompt up by its length")
    sparsity = getattr(llm_args, "sparse_attention_config", None)
    algorithm = getattr(sparsity, "algorithm", None)
    if sparsity is not None and algorithm not in _CAUSAL_SPARSITY:
        raise _refusal(f"sparse_attention_config is {quote(algorithm)}, which may look ahead")


def _overridden(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(fields)
    for name, value in overrides.items():
        is_section = isinstance(value, Mapping) and isinstance(fields.get(name), Mapping)
        merged[name] = _overridden(fields[name], value) if is_section else value
    return merged


def _keeps_a_state(section: Mapping[str, Any]) -> bool:
    if layers := next(filter(None, map(section.get, _LAYER_LISTS)), None):
        return any(_STATE_LAYER.search(str(layer)) for layer in layers)
    return any(value and _STATE_SETTING.fullmatch(str(name)) for name, value in section.items())


def _refusal(cause: str) -> ConfigError:
    return ConfigError(
        f"{cause}, so a prefix's KV cannot be reused; serve it without a KV cache connector",
        reason="refused_setting",
    )
