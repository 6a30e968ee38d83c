"""The blocks that refused requests left in vLLM's own cache, under an ordinary prompt's hash."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from keyengine.adapters.vllm.interface import VLLMRequest

_MOST_HASHES = 1 << 16


class _FirstBlock(NamedTuple):
    request: VLLMRequest
    number: int


class SuspectBlocks:
    """vLLM chains its hashes, so the first block that a request computes stands for the rest."""

    def __init__(self, vllm_config: Any) -> None:
        cache = vllm_config.cache_config
        self._is_cache_on = getattr(cache, "enable_prefix_caching", True)
        self._block_tokens: int = getattr(cache, "block_size", None) or 1
        for split in ("decode_context_parallel_size", "prefill_context_parallel_size"):
            self._block_tokens *= getattr(vllm_config.parallel_config, split, 1)
        self._hash_tokens: int = getattr(cache, "hash_block_size", None) or self._block_tokens
        self._hashes: set[bytes] = set()
        self._has_overflowed = False
        # A block has no hash until it is full.
        self._unfilled: WeakKeyDictionary[object, _FirstBlock] = WeakKeyDictionary()

    def note(self, owner: object, request: VLLMRequest, local_hit_tokens: int) -> None:
        """`request` computes KV after its hit. Call `release` with `owner` when it ends."""
        if self._is_cache_on:
            block = _FirstBlock(request, local_hit_tokens // self._hash_tokens)
            if not self._add(block):
                self._unfilled.setdefault(owner, block)

    def release(self, owner: object) -> None:
        if self._unfilled and (block := self._unfilled.pop(owner, None)):
            self._add(block)

    def are_in_hit(self, request: VLLMRequest, local_hit_tokens: int) -> bool:
        for owner, block in list(self._unfilled.items()) if self._unfilled else ():
            if self._add(block):
                del self._unfilled[owner]
        if not self._hashes:
            return False
        # vLLM does not tell a connector of the part of a hit that fills no whole block.
        count = (local_hit_tokens + self._block_tokens - 1) // self._hash_tokens
        return self._has_overflowed or not self._hashes.isdisjoint(_hashes_of(request)[:count])

    def clear(self) -> None:
        self._hashes.clear()
        self._has_overflowed = False

    def _add(self, block: _FirstBlock) -> bool:
        hashes = _hashes_of(block.request)
        if block.number >= len(hashes):
            return False
        if len(self._hashes) < _MOST_HASHES:
            self._hashes.add(hashes[block.number])
        else:
            self._has_overflowed = True
        return True


def _hashes_of(request: VLLMRequest) -> Sequence[bytes]:
    return getattr(request, "block_hashes", ())
