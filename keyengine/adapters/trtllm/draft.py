"""What speculative decoding adds to the KV: a draft model's layers, which see later tokens."""

from typing import Any

from keyengine.adapters.common import hf_config as hf
from keyengine.adapters.common.revision import draft_weights

# Releases differ in which of these they have.
_SOURCES = ("speculative_model", "speculative_model_dir")


def draft_entry(llm_args: Any) -> list[str | None]:
    """The method and its weights. Those in the model's own checkpoint have its revision."""
    speculation = getattr(llm_args, "speculative_config", None)
    if not (method := _method(speculation)):
        return []
    sources = [getattr(speculation, name, None) for name in _SOURCES]
    own = str(llm_args.model)
    return [method, *(draft_weights(s) if s and str(s) != own else None for s in sources)]


def lookahead(llm_args: Any, hf_config: Any) -> int:
    """How many later tokens go into the KV at one position."""
    speculation = getattr(llm_args, "speculative_config", None)
    method = _method(speculation)
    if method.startswith("mtp"):
        return _mtp_depth(speculation, hf_config)
    has_weights = any(getattr(speculation, name, None) for name in _SOURCES)
    return int(method.startswith("eagle") or has_weights)


def _method(speculation: Any) -> str:
    return str(getattr(speculation, "decoding_type", "")).lower()


def _mtp_depth(speculation: Any, hf_config: Any) -> int:
    """Each of several MTP layers reads one token further. A single one is run again instead."""
    sections = hf.language_sections(hf_config)
    trained = max(section.get("num_nextn_predict_layers") or 1 for section in sections)
    if trained == 1 and not getattr(speculation, "use_mtp_vanilla", False):
        return 1
    asked = (getattr(speculation, n, None) for n in ("max_draft_len", "num_nextn_predict_layers"))
    return int(next(filter(None, asked), trained))
