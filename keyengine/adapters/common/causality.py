"""Signs in a Hugging Face config that a prefix's KV depends on what follows it."""

from collections.abc import Iterator, Mapping
from typing import Any

from keyengine.adapters.common import hf_config as hf
from keyengine.errors import ConfigError

# These attend both ways over the prompt, and no setting says so.
_TWO_WAY_TYPES = ("paligemma", "xlnet")


def check_causal(hf_config: Any) -> None:
    for section in hf.language_sections(hf_config):
        if sign := next(_two_way_signs(section), None):
            raise ConfigError(
                f"this model attends both ways ({sign}), so a prefix's KV depends on what follows "
                "and cannot be reused; serve it without a KV cache connector",
                reason="refused_setting",
            )


def _two_way_signs(section: Mapping[str, Any]) -> Iterator[str]:
    if section.get("model_type") in _TWO_WAY_TYPES:
        yield f"model_type is {section['model_type']!r}"
    # Attention within one image is sound, since each of its chunks is keyed by all of it.
    if section.get("use_bidirectional_attention") not in (None, False, "vision"):
        yield "use_bidirectional_attention is set"
    attention = section.get("attn_config")  # where MPT has it
    if section.get("prefix_lm") or (isinstance(attention, Mapping) and attention.get("prefix_lm")):
        yield "prefix_lm is set"
    for name in ("is_causal", "causal"):
        if section.get(name) is False:
            yield f"{name} is false"
    # Older configs have is_decoder = false whatever the model; token types mark BERT's family.
    if section.get("type_vocab_size") and not section.get("is_decoder"):
        yield "it is an encoder"
