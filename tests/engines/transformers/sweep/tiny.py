"""Shrinks any of transformers' architectures to a model that runs in a moment."""

import copy
import re
from typing import NamedTuple

import torch
import transformers

from engines.transformers.sweep.exceptions import ARGUMENTS, CHANGES

VOCABULARY = 512
MOST_PARAMETERS = 150_000_000
_FIRST_SPECIAL_ID = 400  # prompts stay below it
_DEPTH = re.compile(
    r"(num_|n_)?(hidden_|encoder_|decoder_|transformer_)?(layers?|blocks)|depth"
    r"|(encoder|decoder)_num_hidden_layers"
)
_WIDTH = (
    r"(text_|audio_|encoder_|decoder_|out_|output_)?hidden_size(_global)?"
    r"|d_model|lru_width|n_embd|emb_dim|dim"
    r"|embed(ding)?_(dim|size)|word_embed_proj_dim|(input|output)_embedding_size"
)
_HEADS = (
    r"(num_|n_|encoder_|decoder_|num_encoder_|num_decoder_)(attention_)?heads?"
    r"|num_key_value_heads|num_kv_heads|kv_n_heads"
)
# For the fields that match each pattern, the most that they may be.
_COUNTS = {
    r".*vocab_size.*|n_words": VOCABULARY,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim).*|d_ff|dff|dim_ff|d_inner|n_inner": 64,
    r"(moe_)?(num|n)_(local_|routed_|zero_)?experts|zero_expert_num": 8,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|num_selected_experts": 2,
    r"n_group|num_expert_group|topk_group": 1,
    r"base_channels|upsample_initial_channel": 64,
    r"num_filters": 2,
    r"(q|kv)_lora_rank": 16,
}
_NARROW = {
    _WIDTH: 64,
    _HEADS: 4,
    r"(qk_rope_|qk_nope_|v_)?head_dim|d_head|dim_head|d_kv|kv_channels": 16,
    r"qk_head_dim": 32,
    r"rotary_dim": 8,
}


class Recipe(NamedTuple):
    limits: dict[str, int]
    keeps_depth: bool = False


# Other fields often imply a size, so each recipe leaves another one alone.
RECIPES = {
    "narrow": Recipe(_COUNTS | _NARROW),
    "deep": Recipe(_COUNTS | _NARROW, keeps_depth=True),
    "whole heads": Recipe(_COUNTS | {_WIDTH: 256, _HEADS: 2}),
    "wide": Recipe(_COUNTS),
}


def tiny_config(kind, model_class, recipe, variant):
    """`variant` changes the fields of the language model."""
    config_class = transformers.CONFIG_MAPPING[kind]
    config = config_class(**copy.deepcopy(ARGUMENTS.get(kind, {})))
    # The causal-LM class of a multimodal type may take only the language model's section.
    text = config.get_text_config(decoder=True)
    if type(text) is model_class.config_class is not config_class:
        config = text
    fields = _shrunk(config.to_dict(), RECIPES[recipe], {})
    for path, value in CHANGES.get(config.model_type, {}).items():
        *outer, name = path.split(".")
        section = fields
        for each in outer:
            section = section[each]
        section[name] = copy.deepcopy(value)
    variant(fields)
    return type(config).from_dict(fields)


def tiny_model(model_class, config):
    """Every weight is random and large enough to matter, so that wrong KV shows in the logits."""
    with torch.device("meta"):
        size = model_class(copy.deepcopy(config)).num_parameters()
    if size > MOST_PARAMETERS:
        raise MemoryError(f"{size} parameters")
    torch.manual_seed(0)
    model = model_class(copy.deepcopy(config)).float().eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point():
                is_matrix = weight.ndim > 1 and weight.shape[-1] > 1
                spread = weight.shape[-1] ** -0.5 if is_matrix else 0.1
                weight += torch.randn_like(weight) * spread
    return model


def _shrunk(fields, recipe, special_ids):
    depth = next((fields[name] for name in fields if _is_depth(name, fields[name])), None)
    kept_layers = _layers_to_keep(fields, depth)
    result = {}
    for name, value in fields.items():
        limits = (most for pattern, most in recipe.limits.items() if re.fullmatch(pattern, name))
        limit = next(limits, None)
        if name == "per_layer_config":  # the class derives it again
            continue
        if isinstance(value, dict) and (name.endswith("config") or "model_type" in value):
            value = _shrunk(value, recipe, special_ids)
        elif re.search(r"token_(id|index)s?$|_(start|end|patch|newline)_id$", name):
            value = _small_id(value, special_ids)
        elif limit and type(value) is int:
            value = min(value, limit)
        elif _is_depth(name, value) and not recipe.keeps_depth:
            value = min(value, kept_layers)
        elif isinstance(value, list) and len(value) == depth and not recipe.keeps_depth:
            value = value[:kept_layers]
        result[name] = value
    return result


def _is_depth(name, value):
    return type(value) is int and _DEPTH.fullmatch(name)


def _layers_to_keep(fields, depth):
    """Enough for each kind of layer to appear."""
    lists = [value for name, value in fields.items() if name.endswith(("_types", "_type"))]
    kinds = [value for value in lists if isinstance(value, list) and len(value) == depth]
    return max([2, *(each.index(kind) + 1 for each in kinds for kind in each)])


def _small_id(token, special_ids):
    if isinstance(token, list):
        return [_small_id(each, special_ids) for each in token]
    if type(token) is not int or token < 10:
        return token
    return special_ids.setdefault(token, _FIRST_SPECIAL_ID + len(special_ids))
