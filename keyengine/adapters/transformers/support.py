"""The models and the `generate` calls whose KV can be cut into chunks and resumed exactly."""

import copy
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from keyengine.adapters.common import hf_config as hf
from keyengine.adapters.common.census import Census, Kind
from keyengine.adapters.transformers.tiles import MODEL_TYPES
from keyengine.errors import ConfigError, IdentityError, quote

# Each of these changes the prompt, owns the cache, or wants an output for every prompt token.
_NEEDS_A_COLD_RUN = (
    *("cache_implementation", "is_assistant", "output_attentions", "output_hidden_states"),
    *("prefill_chunk_size", "token_healing"),
)


def check_model(model: Any) -> None:
    """Refuse what shows only in a long prompt or with media, where the self-test does not look."""
    import transformers

    if not isinstance(model, transformers.GenerationMixin):
        raise ConfigError(f"the model is {quote(model)}; pass a transformers model that generates")
    config = model.config
    if config.is_encoder_decoder:
        raise unsupported(model, "is an encoder-decoder model")
    try:
        layers = transformers.DynamicCache(config=config).layers
        has_towers = config.get_text_config() is not config
    except Exception as error:
        raise unsupported(model, f"has layers that no DynamicCache fits ({error!r})") from error
    problems = {
        "does not attend causally": getattr(config, "is_causal", True) is False,
        "has sliding-window, recurrent or shared layers": getattr(model, "_is_stateful", False)
        or any(type(layer) is not transformers.DynamicLayer for layer in layers),
        "has a RoPE that changes with the prompt's length": hf.rope_types(config)
        & hf.LENGTH_DEPENDENT_ROPES,
        "is spread over several devices": len({each.device for each in model.parameters()}) > 1,
        "is multimodal, and is neither SmolVLM nor Idefics3": has_towers
        and config.model_type not in MODEL_TYPES,
    }
    for problem, found in problems.items():
        if found:
            raise unsupported(model, problem)


def unsupported(model: Any, problem: str) -> ConfigError:
    return ConfigError(
        f"this {quote(model.config.model_type)} model {problem}, so a stored prefix would not "
        "resume it exactly; call its generate directly"
    )


def cache_argument(model: Any) -> str:
    """transformers renamed this argument during 5.x."""
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    return "cache" if is_renamed else "past_key_values"


def reduced_precision(model: Any) -> str | None:
    """The format to which torch may round a float32 model's matrix products, if it is set to."""
    import torch

    if model.dtype != torch.float32:
        return None
    backend = torch.backends.cuda if model.device.type == "cuda" else torch.backends.mkldnn
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    if precision is None:  # before torch 2.9
        precision = {"high": "tf32", "medium": "bf16"}.get(torch.get_float32_matmul_precision())
    return None if precision in ("none", "ieee") else precision


def check_call(
    model: Any, inputs: Mapping[str, Any], options: Mapping[str, Any], waived: Collection[str]
) -> None:
    import torch
    import transformers

    stated = vars(options["generation_config"]) if options.get("generation_config") else {}
    stated = {name: value for name, value in stated.items() if value is not None}
    settings = copy.copy(model.generation_config)
    vars(settings).update(stated)
    vars(settings).update({name: options[name] for name in options.keys() & vars(settings).keys()})
    # A checkpoint may add entries of its own to the model's defaults. generate reads none of them.
    fields = vars(transformers.GenerationConfig())
    defaults = {name: getattr(model.generation_config, name, None) for name in fields}
    added = vars(model.generation_config).keys() - fields.keys()
    known = {name: value for name, value in stated.items() if name not in added}
    _check_names(defaults | known | dict(options), waived)
    marks = inputs.get("mm_token_type_ids")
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
        "tokens that mm_token_type_ids marks as media": isinstance(marks, torch.Tensor)
        and model.config.model_type not in MODEL_TYPES
        and marks.any(),
    }
    for problem, found in problems.items():
        if found:
            raise IdentityError(
                f"a call with {problem} cannot resume from a stored prefix; call without it",
                reason="generation_mode",
            )


def _check_names(arguments: Mapping[str, Any], waived: Collection[str]) -> None:
    present = [name for name, value in arguments.items() if value is not None]
    try:
        Census.of("transformers").check_request(Kind.REQUEST, present, waived)
    except IdentityError as error:
        # Callers count refused and unlisted arguments alike, under this reason.
        raise IdentityError(str(error), reason="unknown_field") from None


def _would_be_masked(inputs: Mapping[str, Any], settings: Any) -> bool:
    """Given no mask, generate hides the pad tokens, unless the pad token also ends a sequence."""
    pad = settings.pad_token_id
    ends = settings.eos_token_id
    ids = inputs.get("input_ids")
    if pad is None or ids is None or "attention_mask" in inputs:
        return False
    return pad not in (ends if isinstance(ends, list) else [ends]) and pad in ids
