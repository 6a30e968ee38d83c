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


def base_weights(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The weights under the names that they have without PEFT, and none of a LoRA's."""
    children = dict(module.named_children())
    if inner := next((name for name in _WRAPPED if name in children), None):
        yield from base_weights(children[inner], path)
        return
    for name, tensor in module.named_parameters(recurse=False):
        yield path + name, tensor
    for name, tensor in module.named_buffers(recurse=False):
        yield path + name, tensor
    for name, child in children.items():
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
