"""Requests for the adapters that need no engine.

TensorRT-LLM cannot be imported without a GPU, so `trtllm_request` stands in for its `LlmRequest`,
with the names that its published bindings have.
"""

import struct
from types import SimpleNamespace

import msgspec


def write_adapter(folder, weights):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.safetensors").write_bytes(weights)
    return str(folder)


def llm_request(tokens, **fields):
    return SimpleNamespace(request_id=1, get_tokens=lambda beam: list(tokens), **fields)


def hash_words(identifier):
    """A digest of 64 hex digits, cut up as TensorRT-LLM cuts it."""
    return list(struct.unpack(">8i", bytes.fromhex(identifier)))


def trtllm_request(request):
    """An `LlmRequest` for a keyengine `Request`, and the keyword arguments that `to_request` needs.

    TensorRT-LLM holds a media id of 64 hex digits, and neither tags nor embeddings.
    """
    built = llm_request(
        request.tokens,
        multimodal_hashes=[hash_words(item.identifier) for item in request.mm] or None,
        multimodal_positions=[item.offset for item in request.mm] or None,
        multimodal_lengths=[item.length for item in request.mm] or None,
        lora_task_id=request.lora and 7,
        cache_salt=request.cache_salt,
    )
    return built, {"adapters": {7: request.lora}} if request.lora else {}


def sdk_request(request):
    """A keyengine `Request` as the plain mapping that a caller of the SDK would write."""
    return {
        "tokens": request.tokens.tolist(),
        "mm": msgspec.to_builtins(request.mm),
        "lora": msgspec.to_builtins(request.lora),
        "cache_salt": request.cache_salt,
        "prompt_embeds": request.prompt_embeds,
        "tags": dict(request.tags),
    }
