"""How a model attends: whether a prefix's KV can be reused, and what a kernel does to images."""

from typing import Any

from keyengine.adapters.sglang.arguments import resolved
from keyengine.errors import ConfigError

_BOTH_WAYS, _CAUSAL = "both ways", "causal"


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

    Gemma's images attend both ways, but SGLang builds that mask only for Triton.
    """
    backend = resolved("prefill_attention_backend") or resolved("attention_backend")
    architectures = getattr(model_config.hf_config, "architectures", None) or ()
    if "Gemma3ForConditionalGeneration" in architectures and backend == "triton":
        return _BOTH_WAYS
    mode = getattr(text_config(model_config), "use_bidirectional_attention", None)
    return _CAUSAL if mode == "vision" and backend not in (None, "triton") else None
