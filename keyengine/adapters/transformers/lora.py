"""Tells which LoRA a model applies at this moment."""

import hashlib
import logging
import math
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from keyengine.adapters.common.lora_watch import LoRAWatch
from keyengine.adapters.transformers import weights
from keyengine.errors import IdentityError, quote
from keyengine.request import values
from keyengine.request.content import adapter_digest
from keyengine.request.identity import LoRA

_logger = logging.getLogger("keyengine")
_Layers: TypeAlias = Mapping[str, Any]  # by path


class _Part(NamedTuple):
    digest: str
    rescaling: list[list[float]]


class LoadedLoRAs:
    """Digests LoRAs as they are in memory, and again only when one changes."""

    def __init__(self) -> None:
        self._watch = LoRAWatch()

    def check(self, model: Any) -> None:
        """Refuse PEFT layers in a state that no LoRA's digest stands for."""
        _applied(model)

    def active(self, model: Any, tokens: Sequence[int] | None) -> LoRA | None:
        """`tokens` is None for a prompt that is more than text."""
        base = weights.unwrapped(model)
        configs, layers = _applied(model)
        names = list(configs)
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
            _Part(self._digest(model, name, config, layers), _rescaling(layers, name, config))
            for name, config in configs.items()
        ]
        first, *others = parts
        if not others and not first.rescaling:
            return LoRA("+".join(names), first.digest, start)
        combined = hashlib.sha256(values.encode(["keyengine/2/adapters", parts])).hexdigest()
        return LoRA("+".join(names), combined, start)

    def _digest(self, model: Any, name: str, config: Any, layers: _Layers) -> str:
        from peft import get_peft_model_state_dict

        with_embeddings = _is_saved_with_embeddings(name, config, layers)
        tensors = get_peft_model_state_dict(
            model, adapter_name=name, save_embedding_layers=with_embeddings
        )

        def digest() -> str:
            if with_embeddings:
                _logger.warning(
                    "the LoRA %s adapts the embeddings, so its digest covers the base model's too, "
                    "as the folder does that PEFT saves by default; a folder that was saved with "
                    "save_embedding_layers=False has another digest",
                    quote(name),
                )
            return _digest_saved(model, tensors, config)

        return self._watch.follow_memory(name, (weights.stamp(tensors), config.to_dict()), digest)


def _applied(model: Any) -> tuple[dict[str, Any], _Layers]:
    """The configs of the active LoRAs by name, and all of PEFT's layers."""
    base = weights.unwrapped(model)
    configs = getattr(model, "peft_config", None) or getattr(base, "peft_config", None) or {}
    for name, config in configs.items():
        if config.peft_type != "LORA":
            raise _unsupported(f"the adapter {quote(name)} is no LoRA", "use LoRA adapters")
    layers = {
        path: layer
        for path, layer in base.named_modules()
        if isinstance(getattr(type(layer), "disable_adapters", None), property)
    }
    names = _active_names(layers.values())
    for name in names:
        if name not in configs:
            raise _unsupported(
                f"the model does not list the adapter {quote(name)} that its layers apply",
                "add adapters to the whole model, not to a part",
            )
        if not all(_follows(layer, name, configs[name]) for layer in _of(layers, name).values()):
            raise _unsupported(
                f"the layers of the LoRA {quote(name)} are not as its config says", "load it again"
            )
    return {name: configs[name] for name in names}, layers


def _of(layers: _Layers, name: str) -> _Layers:
    return {path: layer for path, layer in layers.items() if name in getattr(layer, "r", ())}


def _follows(layer: Any, name: str, config: Any) -> bool:
    """A variant, such as DoRA or an activated LoRA, is chosen once, when the layer is made."""
    import torch

    variant = layer.resolve_lora_variant(config=config)
    dropout = layer.lora_dropout[name] if name in layer.lora_dropout else torch.nn.Identity()
    is_plain = type(dropout) in (torch.nn.Identity, torch.nn.Dropout)
    return is_plain and type(layer.lora_variant.get(name)) is type(variant)


def _is_saved_with_embeddings(name: str, config: Any, layers: _Layers) -> bool:
    """PEFT's own choice for a LoRA on the embeddings. Left to choose, it may ask the hub."""
    from peft.utils.constants import EMBEDDING_LAYER_NAMES

    targets = config.target_modules or ()
    if isinstance(targets, str):
        targets = [path.rpartition(".")[2] for path in _of(layers, name)]
    adapts_embeddings = any(each in targets for each in EMBEDDING_LAYER_NAMES)
    return adapts_embeddings and config.trainable_token_indices is None


def _digest_saved(model: Any, tensors: Mapping[str, Any], config: Any) -> str:
    """What `adapter_digest` gives for the LoRA once saved, so that engines agree on it."""
    from safetensors.torch import save_file

    prefix = "base_model.model." if model is weights.unwrapped(model) else ""
    copies = {prefix + key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    with tempfile.TemporaryDirectory() as folder:
        save_file(copies, Path(folder, "adapter_model.safetensors"), {"format": "pt"})
        config.save_pretrained(folder)
        return adapter_digest(folder)


def _active_names(layers: Collection[Any]) -> list[str]:
    if any(getattr(layer, "merged_adapters", None) for layer in layers):
        raise _unsupported("an adapter is merged", "unmerge it, or call merge_and_unload")
    states = {() if layer.disable_adapters else tuple(layer.active_adapters) for layer in layers}
    if len({layer.disable_adapters for layer in layers}) > 1 or len(states - {()}) > 1:
        raise _unsupported("layers differ in their active adapters", "call set_adapter")
    return list(max(states, default=()))


def _rescaling(layers: _Layers, name: str, config: Any) -> list[list[float]]:
    """The layers whose scale is not the one that the config gives, which no saved file shows."""
    from peft.utils.other import get_pattern_key

    changed = []
    for position, (path, layer) in enumerate(_of(layers, name).items()):
        pattern = get_pattern_key(config.alpha_pattern.keys(), path)
        alpha = config.alpha_pattern.get(pattern, config.lora_alpha)
        rank = math.sqrt(layer.r[name]) if config.use_rslora else layer.r[name]
        if layer.scaling[name] != alpha / rank:
            changed.append([position, float(layer.scaling[name])])
    return changed


def _last_occurrence(tokens: Sequence[int], invocation: Sequence[int]) -> int | None:
    ids = list(tokens)
    wanted = list(invocation)
    starts = range(len(ids) - len(wanted), -1, -1)
    return next((at for at in starts if ids[at : at + len(wanted)] == wanted), None)


def _unsupported(problem: str, fix: str) -> IdentityError:
    return IdentityError(f"{problem}; {fix}", reason="adapter_unsupported")
