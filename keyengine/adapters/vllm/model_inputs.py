"""What a few models compute from, of settings that other models leave to the front end."""

import os
from pathlib import Path
from typing import Any

from keyengine.adapters.common.revision import cached_file, content_digest
from keyengine.adapters.common.spelling import those_set
from keyengine.adapters.vllm.rope import longest_prompt
from keyengine.errors import ConfigError, quote

_TUNING = "attn_temperature_tuning"
_TUNED_ABOVE = 32768


def model_input_entries(model: Any) -> dict[str, Any]:
    return those_set(untuned_attention=_is_untuned_llama4(model), tokenizer=_other_tokenizer(model))


def _is_untuned_llama4(model: Any) -> bool:
    """Llama 4 scales the queries of late positions, unless vLLM decides that prompts are short."""
    text = model.hf_text_config
    if getattr(text, "model_type", None) != "llama4_text":
        return False
    longest = longest_prompt(model)
    if longest < text.floor_scale:  # the scale is 1 up to there
        return False
    generation = {**model.try_get_generation_config(), **model.override_generation_config}
    return not generation.get(_TUNING, longest > _TUNED_ABOVE)


def _other_tokenizer(model: Any) -> str | None:
    """The digest of a tokenizer that the model computes from, unless it is the checkpoint's."""
    source = getattr(model, "tokenizer", model.model)
    if getattr(model.hf_text_config, "engram_layer_ids", None) and source != model.model:
        # The n-gram tables are indexed by each token's text. vLLM ignores tokenizer_revision here.
        file = _find_file(source, "tokenizer.json", model.revision)
        if file is None:
            raise ConfigError(
                f"this model computes its KV from the tokenizer, and {quote(source)} has no "
                "tokenizer.json on this host; give --tokenizer a folder that holds one",
                reason="refused_setting",
            )
        return _digest_unless_own(file, model)
    if model.multimodal_config is not None and hasattr(model, "tokenizer_revision"):
        # Mistral's tokenizer says how to resize an image, and how to transform audio.
        file = _find_file(source, "tekken.json", model.tokenizer_revision)
        return None if file is None else _digest_unless_own(file, model)
    return None


def _digest_unless_own(file: Path, model: Any) -> str | None:
    own = _find_file(model.model, file.name, model.revision)
    if own == file:
        return None
    digest = content_digest(file)
    return None if own and content_digest(own) == digest else digest


def _find_file(source: str, name: str, revision: str | None) -> Path | None:
    if not os.path.exists(source):
        return cached_file(source, name, getattr(revision, "resolved", None) or revision)
    file = Path(source, name) if os.path.isdir(source) else Path(source)
    return file if file.name == name and file.is_file() else None
