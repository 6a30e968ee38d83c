"""TensorRT-LLM's `LlmRequest`, as its KV cache connectors receive it. See docs/tensorrt-llm.md.

Written from its published source, and not run against TensorRT-LLM, which needs a GPU.
"""

from keyengine.adapters.trtllm.carrier import CarrierRequests
from keyengine.adapters.trtllm.requests import to_request
from keyengine.adapters.trtllm.settings import to_config

__all__ = ["CarrierRequests", "to_config", "to_request"]
