"""Keeps a LoRA apart where engines make different things of the same files.

A LoRA's bare digest stands for what PEFT computes. A server passes over what it does not
implement, often without a word, so only a LoRA that uses nothing of the kind keeps that digest.
"""

import json
import re
from collections.abc import Callable, Collection
from pathlib import Path

from keyengine.adapters.common.lora_files import LoRAFiles
from keyengine.errors import IdentityError, RequestError
from keyengine.request.content import lora_files

# Both safetensors and torch.save put the tensors' names first, as plain text.
_NAMES_BYTES = 100_000_000  # the most that a safetensors header may have
_EMBEDDING_TENSOR = re.compile(rb"lora_embedding_[AB]|embed_tokens\.lora_")
# Every server applies these, or the saved tensors show them, or they bear on training alone.
_ANY_VALUE = frozenset(
    {
        *("auto_mapping", "base_model_name_or_path", "eva_config", "exclude_modules"),
        *("inference_mode", "layers_pattern", "layers_to_transform", "lora_alpha", "lora_dropout"),
        *("megatron_core", "peft_version", "qalora_group_size", "r", "revision", "target_modules"),
        "task_type",
    }
)
# Other ways to start a LoRA change the base model's weights when PEFT loads it.
_PLAIN_VALUES = {
    "bias": ("none",),
    "init_lora_weights": (True, "eva", "gaussian", "orthogonal"),
    "peft_type": ("LORA",),
}


class LoRADialect:
    """How one engine applies LoRAs. It applies `implemented` options as PEFT does."""

    def __init__(self, engine: str, implemented: Collection[str] = ()) -> None:
        self._engine = engine
        self._known = _ANY_VALUE.union(implemented)
        self._marks: dict[str, str] = {}  # by digest, since the files may be deleted once loaded

    def mark(self, folder: str | Path) -> str:
        """What follows the digest of the LoRA in `folder`: nothing, or the engine's name."""
        return "" if self._is_plain(Path(folder)) else f":{self._engine}"

    def mark_of(self, digest: str, find: Callable[[], str | Path]) -> str:
        """As `mark`. `find` gives the folder that has `digest`."""
        if digest not in self._marks:
            folder = Path(find())
            mark = self.mark(folder)
            if LoRAFiles.now(folder).digest() != digest:
                raise IdentityError(
                    f"the LoRA at {str(folder)!r} changed while it was read",
                    reason="adapter_changed",
                )
            self._marks[digest] = mark
        return self._marks[digest]

    def _is_plain(self, folder: Path) -> bool:
        try:
            config_file, *weight_files = lora_files(folder)
            options = dict(json.loads(config_file.read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise _unreadable(folder, error) from None
        for name, value in options.items():
            if value and name not in self._known and value not in _PLAIN_VALUES.get(name, ()):
                return False
        adds_tokens = any(file.name.startswith("new_embeddings") for file in weight_files)
        return not adds_tokens and not holds_embedding_weights(folder)


def holds_embedding_weights(folder: str | Path) -> bool:
    try:
        return any(map(_names_embedding_weights, lora_files(folder)))
    except OSError as error:
        raise _unreadable(folder, error) from None


def _names_embedding_weights(path: Path) -> bool:
    with path.open("rb") as stream:
        return _EMBEDDING_TENSOR.search(stream.read(_NAMES_BYTES)) is not None


def _unreadable(folder: str | Path, error: Exception) -> RequestError:
    return RequestError(
        f"cannot read the LoRA at {str(folder)!r}: {error}", reason="adapter_unreadable"
    )
