"""The RoPE of a vLLM engine, with the one choice that its checkpoint leaves open.

For LongRoPE vLLM picks the long or the short factors once, from the longest prompt that it allows.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from keyengine.adapters.common.hf_config import as_mapping, rope_as_stated, rope_types

_LONGROPE = {"longrope", "su"}
_THRESHOLD = "original_max_position_embeddings"


def rope_entries(model: Any) -> dict[str, Any]:
    text = model.hf_text_config
    rope = rope_as_stated(text)
    if rope.get("rope_type") == "longrope":
        threshold = rope.get(_THRESHOLD) or getattr(text, _THRESHOLD, 0)
        return {"rope": rope | {"uses_long_factors": longest_prompt(model) > threshold}}
    whole = getattr(model, "hf_config", None)
    if hasattr(whole, "to_dict") and rope_types(whole) & _LONGROPE:
        # It is in a section that vLLM does not take for the text config, or in one kind of layer.
        longest = longest_prompt(model)
        thresholds = sorted(set(_thresholds(as_mapping(whole))))
        choices = [longest > threshold for threshold in thresholds]
        return {"rope": rope, "inner_long_factors": choices or longest}
    return {"rope": rope}


def longest_prompt(model: Any) -> int:
    if getattr(model, "original_max_model_len", None) == -1:
        # The limit is fitted to memory only after the workers have picked.
        return int(model.get_and_verify_max_len(-1))
    return int(model.max_model_len)


def _thresholds(section: Mapping[str, Any]) -> Iterator[int]:
    for name, value in section.items():
        if name == _THRESHOLD and value:
            yield value
        elif isinstance(value, Mapping) or hasattr(value, "to_dict"):
            yield from _thresholds(as_mapping(value))
