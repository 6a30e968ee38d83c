"""Tells which LoRA a model applies at this moment."""

import hashlib
import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from keyengine.adapters.common.lora_watch import LoRAWatch
from keyengine.adapters.transformers import weights
from keyengine.errors import IdentityError, quote
from keyengine.request import values
from keyengine.request.content import adapter_digest
from keyengine.request.identity import LoRA


class _Part(NamedTuple):
    digest: str
    rescaling: list[list[float]]


class LoadedLoRAs:
    """Digests LoRAs as they are in memory, and again only when one changes."""

    def __init__(self) -> None:
        self._watch = LoRAWatch()

    def active(self, model: Any, tokens: Sequence[int] | None) -> LoRA | None:
        """`tokens` is None for a prompt that is more than text."""
        base = weights.unwrapped(model)
        configs = getattr(model, "peft_config", None) or getattr(base, "peft_config", None)
        if not configs:
            return None
        for name, config in configs.items():
            if config.peft_type != "LORA":
                raise _unsupported(f"the adapter {quote(name)} is no LoRA", "use LoRA adapters")
        layers = [layer for layer in base.modules() if hasattr(layer, "disable_adapters")]
        layers = [layer for layer in layers if not callable(layer.disable_adapters)]
        names = _active_names(layers)
        if not names:
            return None
        start = 0
        invocations = [configs[name].alora_invocation_tokens for name in names]
        if any(invocations):
            if tokens is None or len(names) > 1 or model is base:
                raise _unsupported(
                    "an activated LoRA has no defined start here",
                    "use it alone, on text, in a PeftModel",
                )
            found = _last_occurrence(tokens, invocations[0])
            if found is None:
                return None
            start = found
        parts = [
            _Part(self._digest(model, name, configs[name]), _rescaling(layers, name, configs[name]))
            for name in names
        ]
        first, *others = parts
        if not others and not first.rescaling:
            return LoRA("+".join(names), first.digest, start)
        combined = hashlib.sha256(values.encode(["keyengine/2/adapters", parts])).hexdigest()
        return LoRA("+".join(names), combined, start)

    def _digest(self, model: Any, name: str, config: Any) -> str:
        from peft import get_peft_model_state_dict

        tensors = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
        stamp = weights.stamp(tensors), config.to_dict()
        return self._watch.follow_memory(name, stamp, lambda: _digest_saved(model, tensors, config))


def _digest_saved(model: Any, tensors: Mapping[str, Any], config: Any) -> str:
    """What `adapter_digest` gives for the LoRA once saved, so that engines agree on it."""
    from safetensors.torch import save_file

    prefix = "base_model.model." if model is weights.unwrapped(model) else ""
    copies = {prefix + key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    with tempfile.TemporaryDirectory() as folder:
        save_file(copies, Path(folder, "adapter_model.safetensors"), {"format": "pt"})
        config.save_pretrained(folder)
        return adapter_digest(folder)


def _active_names(layers: Sequence[Any]) -> list[str]:
    if any(getattr(layer, "merged_adapters", None) for layer in layers):
        raise _unsupported("an adapter is merged", "unmerge it, or call merge_and_unload")
    states = {() if layer.disable_adapters else tuple(layer.active_adapters) for layer in layers}
    if len({layer.disable_adapters for layer in layers}) > 1 or len(states - {()}) > 1:
        raise _unsupported("layers differ in their active adapters", "call set_adapter")
    return list(max(states, default=()))


def _rescaling(layers: Sequence[Any], name: str, config: Any) -> list[list[float]]:
    """The layers whose scale was changed after loading, which no saved file shows."""
    changed = []
    for position, layer in enumerate(each for each in layers if name in getattr(each, "r", ())):
        rank = math.sqrt(layer.r[name]) if config.use_rslora else layer.r[name]
        if layer.scaling[name] != layer.lora_alpha[name] / rank:
            changed.append([position, float(layer.scaling[name])])
    return changed


def _last_occurrence(tokens: Sequence[int], invocation: Sequence[int]) -> int | None:
    ids = list(tokens)
    wanted = list(invocation)
    starts = range(len(ids) - len(wanted), -1, -1)
    return next((at for at in starts if ids[at : at + len(wanted)] == wanted), None)


def _unsupported(problem: str, fix: str) -> IdentityError:
    return IdentityError(f"{problem}; {fix}", reason="adapter_unsupported")
