"""Where vLLM's releases differ."""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from keyengine.adapters.vllm.interface import LoRARequest, VLLMRequest


class Release(NamedTuple):
    major: int
    minor: int

    @classmethod
    def installed(cls) -> Self:
        from vllm import __version__

        return cls._named(__version__)

    @classmethod
    @functools.cache
    def _named(cls, version: str) -> Self:
        major, minor, *_ = re.findall("[0-9]+", version)
        return cls(int(major), int(minor))

    @property
    def marks_client_uuids(self) -> bool:
        """Earlier releases pass a client's uuid on as if it were a content hash."""
        return self >= (0, 35)

    @property
    def prefix_cache_knows_lora_paths(self) -> bool:
        """Earlier releases file a LoRA's KV under its name alone."""
        return self >= (0, 32)

    @property
    def stated_kv_format_wins(self) -> bool:
        """Earlier releases store fp8 whenever the checkpoint has KV scales."""
        return self >= (0, 32)

    @property
    def merges_transfer_params(self) -> bool:
        """In earlier releases the engine stops if two connectors both answer with parameters."""
        return self >= (0, 32)

    @property
    def stats_need_a_worker(self) -> bool:
        """Earlier releases ask a connector's scheduler side only when its worker has answered."""
        return self < (0, 32)

    @property
    def rocm_packs_keys_by_default(self) -> bool:
        """Later releases keep ROCm's own attention kernel away from connectors."""
        return (0, 18) < self < (0, 32)


def hash_lookahead(vllm_config: Any) -> int:
    """The tokens after a block that its hash waits for. Before 0.33, vLLM cuts hits short."""
    return int(getattr(vllm_config, "num_hash_lookahead_tokens", 0))


def tokens_of(request: VLLMRequest) -> Sequence[int]:
    # Where it exists this is an int32 array, which is read with no object for each token.
    tokens: Sequence[int] | None = getattr(request, "prefill_token_ids", None)
    return request.all_token_ids[:] if tokens is None else tokens


def token_mask_of(request: VLLMRequest) -> Any:
    """Which positions of an embedding prompt are tokens. Before 0.32, none can be."""
    return getattr(request, "prompt_is_token_ids", None)


def is_loaded_from_folder(lora_request: LoRARequest) -> bool:
    tensors = getattr(lora_request, "_lora_tensors", None)
    return not tensors and not getattr(lora_request, "tensorizer_config_dict", None)
