"""A chunk's KV as a safetensors file: `N.keys` and `N.values` for each layer N, and a checksum."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import xxhash

from keyengine.errors import StoreError
from keyengine.request import values
from keyengine.request.arrays import read_array

FORMAT = 1  # part of the layout in each key, so another format misses
_CHECKSUM = "checksum"

# For each layer, its keys and its values, of shape (1, heads, tokens, head size).
KV: TypeAlias = Sequence[tuple[Any, Any]]


def encode_chunk(name: str, kv: KV, start: int, end: int) -> bytes:
    """The payload that `PrefixCache` stores under `name` for those tokens of `kv`."""
    import torch
    from safetensors.torch import save

    tensors = {
        f"{layer}.{kind}": tensor[:, :, start:end].cpu().contiguous()
        for layer, pair in enumerate(kv)
        for kind, tensor in zip(("keys", "values"), pair, strict=True)
    }
    checksum = torch.tensor(list(_checksum(name, tensors)), dtype=torch.uint8)
    return bytes(save(tensors | {_CHECKSUM: checksum}))


def decode_chunk(name: str, payload: bytes) -> KV:
    """A payload's KV. Raises `StoreError` if it is damaged, or was made for another name."""
    from safetensors import SafetensorError
    from safetensors.torch import load

    try:
        tensors = load(payload)
        is_whole = tensors.pop(_CHECKSUM).tolist() == list(_checksum(name, tensors))
    except (SafetensorError, KeyError):
        is_whole = False
    if not is_whole:
        raise StoreError(
            f"the entry {name} is damaged; it is computed and written again", reason="damaged_entry"
        )
    return [(tensors[f"{n}.keys"], tensors[f"{n}.values"]) for n in range(len(tensors) // 2)]


def kv_of(cache: Any) -> KV:
    return [(layer.keys, layer.values) for layer in cache.layers]


def restore(model: Any, loaded: Sequence[KV], token_count: int) -> Any:
    """A cache for `generate` that holds the first `token_count` tokens of these chunks."""
    import torch
    import transformers

    cache = transformers.DynamicCache(config=model.config)
    if token_count:
        for layer, pairs in enumerate(zip(*loaded, strict=True)):
            keys, values = (
                torch.cat(parts, dim=2)[:, :, :token_count].to(model.device)
                for parts in zip(*pairs, strict=True)
            )
            cache.update(keys, values, layer)
    return cache


def _checksum(name: str, tensors: Mapping[str, Any]) -> bytes:
    """It covers the name too, so a payload that was copied to another name is not served."""
    checksum = xxhash.xxh3_128(name.encode())
    for label in sorted(tensors):
        dtype, shape, data = read_array(tensors[label], label)
        checksum.update(values.encode([label, dtype, shape]))
        checksum.update(data)
    return checksum.digest()
