"""Tells apart the two things that vLLM's releases do with a LoRA for the input embeddings.

By default 0.35 skips those weights. Earlier releases always apply them.
"""

import re
from collections.abc import Callable
from pathlib import Path

from keyengine.adapters.vllm.interface import LoRARequest
from keyengine.adapters.vllm.releases import Release
from keyengine.errors import RequestError
from keyengine.request.content import lora_files

# Both safetensors and torch.save put the tensors' names first, as plain text.
_NAMES_BYTES = 100_000_000  # the most that a safetensors header may have
_TENSOR_NAME = re.compile(rb"lora_embedding_[AB]|embed_tokens\.lora_")
_SKIPS_THEM = (0, 35)
_has_them: dict[str, bool] = {}  # by digest


def always_changes_embeddings(
    lora_request: LoRARequest, digest: str, find: Callable[[], str]
) -> bool:
    """`find` gives the folder that has `digest`. A caller's stand-in is of no release."""
    if not type(lora_request).__module__.startswith("vllm.") or Release.installed() >= _SKIPS_THEM:
        return False
    if digest not in _has_them:
        _has_them[digest] = _holds_embedding_weights(find())
    return _has_them[digest]


def _holds_embedding_weights(folder: str) -> bool:
    try:
        return any(map(_names_embedding_weights, lora_files(folder)))
    except OSError as error:
        raise RequestError(
            f"cannot read the LoRA at {folder!r}: {error}", reason="adapter_unreadable"
        ) from None


def _names_embedding_weights(path: Path) -> bool:
    with path.open("rb") as stream:
        return _TENSOR_NAME.search(stream.read(_NAMES_BYTES)) is not None
