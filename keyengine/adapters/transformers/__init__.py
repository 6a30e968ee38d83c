"""A prefix cache for `generate` in Hugging Face transformers. See docs/transformers.md."""

from keyengine.adapters.transformers.cache import Generation, PrefixCache
from keyengine.adapters.transformers.chunks import decode_chunk, encode_chunk
from keyengine.adapters.transformers.inputs import to_request
from keyengine.adapters.transformers.settings import CHUNK_LAYOUT

__all__ = [
    "CHUNK_LAYOUT",
    "Generation",
    "PrefixCache",
    "decode_chunk",
    "encode_chunk",
    "to_request",
]
