"""What SGLang makes of a LoRA's folder: the files that it reads, and the weights that it applies.

A LoRA keeps its `adapter_digest` unless either differs from what PEFT would do.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from keyengine.adapters.common.portable_lora import LoRADialect
from keyengine.adapters.common.revision import content_digest
from keyengine.errors import ConfigError, RequestError
from keyengine.request.content import adapter_digest, lora_files

_PREFERRED_SUFFIXES = (".safetensors", ".bin", ".pt")
_EXPERT_MODULES = {"gate_up_proj", "down_proj"}
_DIALECT = LoRADialect("sglang")


def portable_digest(load_config: Any, folder: str) -> str:
    return folder_digest(load_config, folder) + _DIALECT.mark(folder)


def folder_digest(load_config: Any, folder: str) -> str:
    digest = adapter_digest(folder)
    try:
        read = _files_read(load_config, folder)
        if read == _usual_files(folder):
            return digest
        return _amended(digest, {path.name: content_digest(path) for path in read})
    except (ConfigError, KeyError, OSError, RuntimeError, ValueError) as error:
        raise RequestError(
            f"cannot tell which files of {folder!r} SGLang reads: {error}",
            reason="adapter_unreadable",
        ) from None


def _files_read(load_config: Any, folder: str) -> set[Path]:
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.model_loader.loader import DefaultModelLoader

    loader = DefaultModelLoader(load_config or LoadConfig())
    _, files, _ = loader._prepare_weights(folder, None, fall_back_to_pt=True, verify_checksum=False)
    return set(map(Path, files))


def _usual_files(folder: str) -> set[Path]:
    digested = lora_files(folder)
    by_suffix = ({path for path in digested if path.suffix == each} for each in _PREFERRED_SUFFIXES)
    return next(filter(None, by_suffix), set())


class AppliedWeights:
    """A server applies a LoRA only in its own target modules, and skips the other weights.

    It infers the modules once the launch's LoRAs have loaded, so they are read at first use.
    """

    def __init__(self) -> None:
        self._managers: dict[str, Any] = {}
        self._skipped: dict[str, list[str] | None] = {}

    def note(self, manager: Any, lora_id: str) -> None:
        self._managers[lora_id] = manager
        self._skipped.pop(lora_id, None)

    def digest(self, lora_id: str, whole: str) -> str | None:
        """The digest of what is applied of a LoRA. None where that is not certain."""
        if lora_id in self._managers:
            self._skipped[lora_id] = _skipped_weights(self._managers.pop(lora_id), lora_id)
        skipped = self._skipped.get(lora_id, [])
        if skipped is None:
            return None
        return _amended(whole, skipped) if skipped else whole


def _skipped_weights(manager: Any, lora_id: str) -> list[str] | None:
    lora = manager.loras.get(lora_id)
    if lora is None:
        return None
    names = [name for layer in getattr(lora, "layers", ()) for name in layer.weights]
    names += [name for name in lora.embedding_layers if "lm_head" not in name]
    skipped = {
        name for name in names if not any(module in name for module in manager.target_modules)
    }
    # With one of the two, it depends on the kernels whether the experts get their LoRA.
    has_experts = any(".experts." in name for name in names if name not in skipped)
    if has_experts and not _EXPERT_MODULES.issubset(manager.target_modules):
        return None
    return sorted(skipped)


def _amended(digest: str, difference: object) -> str:
    preimage = json.dumps(["keyengine/2/sglang-lora", digest, difference], sort_keys=True)
    return hashlib.sha256(preimage.encode()).hexdigest()
