"""The models and the `generate` calls whose KV can be cut into chunks and resumed exactly."""

import copy
from collections.abc import Mapping
from typing import Any

from keyengine.adapters.common.hf_config import rope_of
from keyengine.adapters.transformers.tiles import MODEL_TYPES
from keyengine.errors import ConfigError, IdentityError, quote

# Arguments of generate that are no generation settings, and never reach the model.
_HARMLESS = (
    *("generation_config", "logits_processor", "prefix_allowed_tokens_fn"),
    *("stopping_criteria", "streamer", "tokenizer"),
)
# Each of these changes the prompt, owns the cache, or wants an output for every prompt token.
_NEEDS_A_COLD_RUN = (
    *("cache_implementation", "output_attentions", "output_hidden_states"),
    *("prefill_chunk_size", "token_healing"),
)


def check_model(model: Any) -> None:
    import transformers

    if not isinstance(model, transformers.GenerationMixin):
        raise ConfigError(f"the model is {quote(model)}; pass a transformers model that generates")
    config = model.config
    layers = transformers.DynamicCache(config=config).layers
    has_towers = config.get_text_config() is not config
    problems = {
        "is an encoder-decoder model": config.is_encoder_decoder,
        "does not attend causally": getattr(config, "is_causal", True) is False,
        "has sliding-window, recurrent or shared layers": getattr(model, "_is_stateful", False)
        or any(type(layer) is not transformers.DynamicLayer for layer in layers),
        "has a RoPE that changes with the prompt's length": rope_of(config)["rope_type"]
        in ("dynamic", "longrope"),
        "is spread over several devices": len({each.device for each in model.parameters()}) > 1,
        "is multimodal, and is neither SmolVLM nor Idefics3": has_towers
        and config.model_type not in MODEL_TYPES,
    }
    for problem, found in problems.items():
        if found:
            raise ConfigError(
                f"this {quote(config.model_type)} model {problem}, so a stored prefix would not "
                "resume it exactly; call its generate directly"
            )


def check_call(model: Any, inputs: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    import torch

    settings = copy.copy(model.generation_config)
    stated = vars(options["generation_config"]) if options.get("generation_config") else {}
    vars(settings).update({name: value for name, value in stated.items() if value is not None})
    for name, value in options.items():
        if name in vars(settings):
            setattr(settings, name, value)
        elif name not in _HARMLESS and value is not None:
            raise IdentityError(
                f"the argument {quote(name)} may change the KV, and no key covers it; leave it out",
                reason="unknown_field",
            )
    problems = {name: getattr(settings, name, None) for name in _NEEDS_A_COLD_RUN} | {
        "a search other than greedy or sampling": settings.get_generation_mode()
        not in ("greedy_search", "sample"),
        "num_return_sequences": (settings.num_return_sequences or 1) > 1,
        "use_cache=False": settings.use_cache is False,
        "a model in training mode": any(module.training for module in model.modules()),
        "autocast": torch.is_autocast_enabled(model.device.type),
        "a pad token without an attention_mask": _would_be_masked(inputs, settings),
        "inputs that are no batch of tensors": not all(
            isinstance(inputs[name], torch.Tensor) and inputs[name].ndim > 1 for name in inputs
        ),
    }
    for problem, found in problems.items():
        if found:
            raise IdentityError(
                f"a call with {problem} cannot resume from a stored prefix; call without it",
                reason="generation_mode",
            )


def _would_be_masked(inputs: Mapping[str, Any], settings: Any) -> bool:
    """Given no mask, generate hides the pad tokens, unless the pad token also ends a sequence."""
    pad = settings.pad_token_id
    ends = settings.eos_token_id
    ids = inputs.get("input_ids")
    if pad is None or ids is None or "attention_mask" in inputs:
        return False
    return pad not in (ends if isinstance(ends, list) else [ends]) and pad in ids
