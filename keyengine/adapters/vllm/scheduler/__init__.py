"""keyengine's digests as vLLM's block hashes. Importing this imports vLLM."""

from keyengine.adapters.vllm.scheduler.keyed import KeyedScheduler

__all__ = ["KeyedScheduler"]
