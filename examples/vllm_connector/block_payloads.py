"""Two ways to store a block of vLLM's KV. Each has its own layout, and so its own names."""

import safetensors.torch
import torch

from keyengine.adapters.transformers import CHUNK_LAYOUT, decode_chunk, encode_chunk


class RawBlocks:
    """A block as it lies in memory, which only an engine with the same layout can read."""

    layout = None

    def dump(self, name, blocks):
        """`blocks` maps each layer's name to its part of the block."""
        copies = {layer: block.contiguous().clone() for layer, block in blocks.items()}
        return safetensors.torch.save(copies)

    def load(self, name, payload, blocks):
        for layer, values in safetensors.torch.load(payload).items():
            blocks[layer].copy_(values)


class TransformersChunks:
    """A block as `PrefixCache` stores a chunk: each layer's keys and values, head by head."""

    layout = CHUNK_LAYOUT

    @staticmethod
    def fit(config, model_config):
        """Whether it can read the blocks of an engine with this keyengine config."""
        # Any further entry tells of a kernel or a split that orders the bytes otherwise.
        is_plain = config.layout.keys() <= {"device", "kv_layout", "block_size"}
        is_quantized = config.kv_dtype != str(model_config.dtype).removeprefix("torch.")
        has_other_layers = model_config.use_mla or "draft" in config.namespace
        is_on_cpu = config.layout["device"] == "cpu"
        return is_on_cpu and is_plain and not (is_quantized or has_other_layers)

    def dump(self, name, blocks):
        kv = _keys_and_values(blocks)
        keys, _ = kv[0]
        return encode_chunk(name, kv, 0, keys.shape[2])

    def load(self, name, payload, blocks):
        for ours, stored in zip(_keys_and_values(blocks), decode_chunk(name, payload), strict=True):
            for view, values in zip(ours, stored, strict=True):
                view.copy_(values)


def _keys_and_values(blocks):
    """For each layer in the model's order, two views of shape (1, heads, tokens, head size)."""
    views = []
    for layer in sorted(blocks, key=_number):
        heads, tokens, _ = blocks[layer].shape
        # The CPU's plain kernels keep a head's keys first, transposed, and then its values.
        keys, values = torch.unbind(blocks[layer].view(1, heads, 2, -1), dim=2)
        views.append((keys.unflatten(2, (-1, tokens)).mT, values.unflatten(2, (tokens, -1))))
    return views


def _number(layer):
    return [int(part) for part in layer.split(".") if part.isdigit()]
