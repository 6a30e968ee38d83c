"""Tells apart the two things that vLLM's releases do with a LoRA for the input embeddings.

By default 0.35 skips those weights. Earlier releases always apply them.
"""

from collections.abc import Callable

from keyengine.adapters.common.portable_lora import holds_embedding_weights
from keyengine.adapters.vllm.interface import LoRARequest
from keyengine.adapters.vllm.releases import Release

_SKIPS_THEM = (0, 35)
_has_them: dict[str, bool] = {}  # by digest


def always_changes_embeddings(
    lora_request: LoRARequest, digest: str, find: Callable[[], str]
) -> bool:
    """`find` gives the folder that has `digest`. A caller's stand-in is of no release."""
    if not type(lora_request).__module__.startswith("vllm.") or Release.installed() >= _SKIPS_THEM:
        return False
    if digest not in _has_them:
        _has_them[digest] = holds_embedding_weights(find())
    return _has_them[digest]
