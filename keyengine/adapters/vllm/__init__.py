"""vLLM's requests and configuration, in keyengine's terms. Importing this does not import vLLM."""

from keyengine.adapters.vllm.adapter import VLLMAdapter
from keyengine.adapters.vllm.gateway import PublishedConfig, from_render
from keyengine.adapters.vllm.namespace import to_config
from keyengine.adapters.vllm.request_keys import RequestKeys
from keyengine.adapters.vllm.requests import to_request

__all__ = [
    "PublishedConfig",
    "RequestKeys",
    "VLLMAdapter",
    "from_render",
    "to_config",
    "to_request",
]
