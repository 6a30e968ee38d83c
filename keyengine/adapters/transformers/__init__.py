"""A prefix cache for `generate` in Hugging Face transformers. See docs/transformers.md."""

from keyengine.adapters.transformers.cache import Generation, PrefixCache
from keyengine.adapters.transformers.inputs import to_request

__all__ = ["Generation", "PrefixCache", "to_request"]
