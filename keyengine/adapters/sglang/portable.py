"""What the portable namespace covers of an SGLang server's own entries."""

import os
from typing import Any

from keyengine.adapters.common.config_file import find_folder
from keyengine.adapters.common.namespace import NamespaceBuilder
from keyengine.adapters.common.portable import describe
from keyengine.adapters.sglang.attention import text_config

NO_VERSION = "default"  # SGLang's weight_version where the operator gives none


def make_portable(builder: NamespaceBuilder, model_config: Any, weight_version: object) -> None:
    source = model_config.model_path
    folder = None if os.path.isfile(source) else find_folder(source, model_config.revision)
    shared = describe(model_config.hf_config, folder, model_config.model_override_args or {})
    builder.add_to_namespace(own_window=_may_ignore_window(model_config))
    is_as_published = shared.is_checkpoints(model_config.quantization)
    covered = {
        "overrides": True,
        "weight_version": weight_version == NO_VERSION,
        **dict.fromkeys(("rope", "other_rope", "context_length"), not shared.has_own_rope),
        **dict.fromkeys(
            ("quantization", "quantization_config", "other_quantization"), is_as_published
        ),
    }
    builder.make_portable("sglang", shared, filter(covered.get, covered))


def _may_ignore_window(model_config: Any) -> bool:
    """SGLang runs Mistral and Phi-3 as Llama, which attends to every token.

    It checks that a model's layers have the window only where the config mixes two kinds of layer.
    """
    text = text_config(model_config)
    window = getattr(text, "sliding_window", None)
    if not window or getattr(text, "use_sliding_window", True) is False:
        return False
    is_reached = not isinstance(window, int) or window < model_config.context_len
    return is_reached and not getattr(model_config, "is_hybrid_swa", False)
