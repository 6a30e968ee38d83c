"""From vLLM's `LoRARequest` to the LoRA that its files hold."""

import os
from pathlib import Path

from keyengine.adapters.common.lora_files import LoRAFiles
from keyengine.adapters.common.lora_watch import LoRAWatch
from keyengine.adapters.common.revision import cached_file
from keyengine.adapters.vllm.interface import LoRARequest
from keyengine.adapters.vllm.lora_embeddings import always_changes_embeddings
from keyengine.adapters.vllm.releases import is_loaded_from_folder
from keyengine.errors import IdentityError, RequestError, quote
from keyengine.request.identity import LoRA


def lora_on_disk(lora_request: LoRARequest) -> LoRA:
    """Named by its files as they are now, which need not be what the engine has loaded."""
    folder = _find_folder(lora_request)
    digest = None if folder is None else LoRAFiles.now(folder).digest()
    return LoRA(lora_request.lora_name, _as_read(digest, lora_request))


def loaded_lora(lora_request: LoRARequest, watch: LoRAWatch) -> LoRA:
    name = lora_request.lora_name
    digest = watch.follow_files(
        lora_request.lora_int_id, lora_request.lora_path, lambda: _folder(lora_request), name
    )
    return LoRA(name, _as_read(digest, lora_request))


def _as_read(digest: str | None, lora_request: LoRARequest) -> str | None:
    if digest and always_changes_embeddings(lora_request, digest, lambda: _folder(lora_request)):
        digest += ":embeddings"
    return _as_fused(digest, lora_request)


def _as_fused(digest: str | None, lora_request: LoRARequest) -> str | None:
    """A request can say that the experts' weights are fused, and vLLM then reads them otherwise."""
    if digest is not None and getattr(lora_request, "is_3d_lora_weight", False):
        return f"{digest}:3d"
    return digest


def _folder(lora_request: LoRARequest) -> Path:
    folder = _find_folder(lora_request)
    if folder is None:
        raise RequestError(
            f"the LoRA {quote(lora_request.lora_name)} has no folder on the scheduler's host; "
            "mount it there at the path that the workers use",
            reason="adapter_unreadable",
        )
    return folder


def _find_folder(lora_request: LoRARequest) -> Path | None:
    if not is_loaded_from_folder(lora_request):
        raise IdentityError(
            f"the LoRA {quote(lora_request.lora_name)} is not loaded from its folder, so its "
            "weights cannot be digested; load it from a PEFT folder",
            reason="adapter_not_in_files",
        )
    path = os.path.expanduser(lora_request.lora_path)
    if os.path.isdir(path):
        return Path(path).absolute()
    if os.path.isabs(path):
        return None
    # vLLM takes any other path for a repository's name, and downloads it to the hub's cache.
    config_file = cached_file(path, "adapter_config.json")
    return None if config_file is None else config_file.parent
