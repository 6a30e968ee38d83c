"""Names the weights that are in memory, whatever file they came from."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from keyengine.request import values
from keyengine.request.arrays import read_array

_SAMPLES = 16
# PEFT keeps the module that it wraps under one of these names.
_WRAPPED = ("base_layer", "original_module", "token_adapter")


def unwrapped(model: Any) -> Any:
    """The transformers model inside a `PeftModel`."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def without_peft(module: Any) -> Any:
    """The module that a PEFT layer wraps, or else `module` itself."""
    inner = next((name for name in _WRAPPED if module._modules.get(name) is not None), None)
    is_wrapper = inner is not None and type(module).__module__.startswith("peft.")
    return without_peft(module._modules[inner]) if is_wrapper else module


def base_weights(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The weights under the names that they have without PEFT, and none of a LoRA's."""
    module = without_peft(module)
    for name, tensor in module.named_parameters(recurse=False):
        yield path + name, tensor
    for name, tensor in module.named_buffers(recurse=False):
        yield path + name, tensor
    for name, child in module.named_children():
        yield from base_weights(child, f"{path}{name}.")


def stamp(tensors: Mapping[str, Any]) -> list[object]:
    """A quick value that changes when the tensors do.

    torch counts in-place writes, except those made through `.data`. A few sampled elements show
    these too, if they are dense, as those of a merged LoRA are.
    """
    marks: list[object] = []
    for name, tensor in tensors.items():
        flat = tensor.detach().reshape(-1)
        sample = flat[:: max(1, len(flat) // _SAMPLES) | 1]
        writes = None if tensor.is_inference() else tensor._version
        marks.append((name, tensor.data_ptr(), writes, bytes(read_array(sample, name).data)))
    return marks


def digest(tensors: Mapping[str, Any]) -> str:
    described = {}
    for name, tensor in tensors.items():
        dtype, shape, data = read_array(tensor, f"the weight {name}")
        described[name] = [dtype, shape, hashlib.sha256(data).digest()]
    return hashlib.sha256(values.encode(["keyengine/2/weights", described])).hexdigest()
