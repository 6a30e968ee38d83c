"""How a model attends: whether a prefix's KV can be reused, and what a kernel makes of it."""

from typing import Any

from keyengine.adapters.sglang.arguments import resolved
from keyengine.errors import ConfigError

_BOTH_WAYS, _CAUSAL = "both ways", "causal"
_GEMMA3_IMAGE_MASKS = {"triton": _BOTH_WAYS, "intel_xpu": "both ways within the window"}
_GEMMA4_IMAGE_MASKS = _GEMMA3_IMAGE_MASKS | {"fa4": _BOTH_WAYS}
_WIDEST_FA3_HEAD = 256  # SGLang hands a model with wider heads over to fa4
# Any other kernel is taken to leave that part of attention out, as most do without a word.
_WITH_SOFT_CAP = frozenset(
    ("aiter", "ascend", "fa3", "fa4", "flashinfer", "intel_amx", "intel_xpu", "triton", "wave")
)
_WITH_CHUNKS = frozenset(("fa3", "fa4", "intel_xpu"))
_WITH_TEMPERATURE = frozenset(("triton",))
# Nearly every kernel has these two, and so do those that are made for one model.
_WITHOUT_WINDOW = frozenset(("flex_attention", "wave"))
_WITHOUT_KV_SCALES = frozenset(("flex_attention", "torch_native", "wave"))


def text_config(model_config: Any) -> Any:
    return getattr(model_config, "hf_text_config", model_config.hf_config)


def check_config_is_causal(model_config: Any) -> None:
    text = text_config(model_config)
    # Gemma 4 says "vision": an image's tokens attend to each other, and its span covers that.
    is_only_for_images = getattr(text, "use_bidirectional_attention", None) == "vision"
    is_causal_hrm = getattr(text, "model_type", None) == "hrm_text" and not getattr(
        text, "prefix_lm", True
    )
    is_declared = getattr(model_config, "has_noncausal_attention", False)
    embedder = getattr(model_config, "embedding_model_spec", None)
    is_encoder = embedder is not None and embedder.bidirectional_attention
    if is_encoder or (is_declared and not is_only_for_images and not is_causal_hrm):
        raise _not_causal(f"the model {model_config.model_path!r}")


def check_layers_are_causal(model: Any) -> None:
    """Some models attend both ways with no word of it in their config."""
    from sglang.srt.layers.radix_attention import AttentionType, RadixAttention

    for name, layer in model.named_modules():
        if isinstance(layer, RadixAttention) and layer.attn_type is not AttentionType.DECODER:
            raise _not_causal(f"the layer {name}")


def _not_causal(what: str) -> ConfigError:
    return ConfigError(
        f"{what} attends to later tokens, so the KV of a prefix depends on what follows it; serve "
        "this model without --radix-cache-backend keyengine",
        reason="refused_setting",
    )


def image_attention(model_config: Any) -> str | None:
    """How an image's tokens attend to each other. None with the kernel that is usual for a model.

    Gemma's images attend both ways, but SGLang builds that mask only for some kernels.
    """
    kernel = _kernel("prefill")
    architectures = getattr(model_config.hf_config, "architectures", None) or ()
    if "Gemma3ForConditionalGeneration" in architectures:
        masks, usual = _GEMMA3_IMAGE_MASKS, _CAUSAL
    elif getattr(text_config(model_config), "use_bidirectional_attention", None) == "vision":
        masks, usual = _GEMMA4_IMAGE_MASKS, _BOTH_WAYS
        if kernel == "fa3" and model_config.head_dim > _WIDEST_FA3_HEAD:
            kernel = "fa4"
    else:
        return None
    mask = usual if kernel is None else masks.get(kernel, _CAUSAL)
    if mask != _CAUSAL and resolved("enable_mixed_chunk"):
        return f"{mask}, except in a mixed batch"
    return None if mask == usual else mask


def inexact_kernel(phase: str, model_config: Any, *, may_scale_kv: bool) -> str | None:
    """The kernel of "prefill" or "decode", if it leaves out a part of this model's attention."""
    kernel = _kernel(phase)
    text = text_config(model_config)
    is_grok = "Grok1ForCausalLM" in (getattr(model_config.hf_config, "architectures", None) or ())
    has_soft_cap = getattr(text, "attn_logit_softcapping", is_grok)
    has_temperature = (getattr(text, "attn_temperature_len", None) or 0) > 0
    chunk = getattr(model_config, "attention_chunk_size", None)
    has_chunks = chunk and chunk < model_config.context_len
    has_window = getattr(model_config, "sliding_window_size", None)
    left_out = (
        has_soft_cap and kernel not in _WITH_SOFT_CAP,
        has_temperature and kernel not in _WITH_TEMPERATURE,
        has_chunks and kernel not in _WITH_CHUNKS,
        has_window and kernel in _WITHOUT_WINDOW,
        may_scale_kv and kernel in _WITHOUT_KV_SCALES,
    )
    return kernel if any(left_out) else None


def _kernel(phase: str) -> str | None:
    kernel: str | None = resolved(f"{phase}_attention_backend") or resolved("attention_backend")
    return kernel
