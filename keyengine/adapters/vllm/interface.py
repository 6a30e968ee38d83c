"""What keyengine reads of vLLM's requests. `releases` has the fields that not every release has."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol


class LoRARequest(Protocol):
    lora_name: str
    lora_int_id: int
    lora_path: str


class Placeholder(Protocol):
    offset: int
    length: int


class MediaFeature(Protocol):
    identifier: str
    mm_hash: str | None
    mm_position: Placeholder | None


class SamplingParams(Protocol):
    extra_args: Mapping[str, Any] | None


class VLLMRequest(Protocol):
    """A `vllm.v1.request.Request`."""

    request_id: str
    all_token_ids: Sequence[int]
    block_hashes: Sequence[bytes]  # for events alone: no key is made from them
    num_tokens: int
    num_prompt_tokens: int
    num_computed_tokens: int
    num_preemptions: int
    priority: int
    resumable: bool
    mm_features: Sequence[MediaFeature]
    lora_request: LoRARequest | None
    cache_salt: str | None
    prompt_embeds: Any
    sampling_params: SamplingParams | None
