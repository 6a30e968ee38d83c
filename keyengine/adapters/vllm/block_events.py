"""The events that vLLM would publish for a request's blocks, for a tier that is not its own.

A scratch copy of vLLM's block pool writes them, so they have the fields of the installed release.
"""

from array import array
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace
from vllm.distributed.kv_events import BlockRemoved
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from keyengine.adapters.vllm.interface import VLLMRequest
from keyengine.adapters.vllm.releases import Release, hash_lookahead

_ONE_FOR_EACH_BLOCK = ("block_hashes", "extra_keys", "lookahead_token_ids")


def publishes_events(vllm_config: Any) -> bool:
    events = vllm_config.kv_events_config
    return events is not None and bool(events.enable_kv_cache_events)


class BlockEvents:
    """For the KV group number `group`, whose blocks have `block_size` tokens."""

    def __init__(self, vllm_config: Any, kv_cache_config: Any, group: int, block_size: int) -> None:
        self.block_size = block_size
        self._group = group
        self._hash_block_size = block_size
        lookahead = hash_lookahead(vllm_config)
        self._pool_options = {"num_hash_lookahead_tokens": lookahead} if lookahead else {}
        self._group_fields = _kind_of(kv_cache_config, group)

    def follow(self, pool: Any, when_cleared: Callable[[], None]) -> None:
        """`pool` is the engine's own. vLLM tells a connector of a reset only on request."""
        self._hash_block_size = pool.hash_block_size
        reset = pool.reset_prefix_cache

        def reset_and_tell() -> bool:
            is_cleared: bool = reset()
            if is_cleared:
                when_cleared()
            return is_cleared

        pool.reset_prefix_cache = reset_and_tell

    def prefix_hash(self, request: VLLMRequest, blocks: int) -> bytes | None:
        """vLLM's name for the request's first `blocks` blocks, if it has one yet."""
        count = blocks * self.block_size // self._hash_block_size
        hashes = request.block_hashes
        return hashes[count - 1] if 0 < count <= len(hashes) else None

    def stored(self, request: VLLMRequest, first: int, end: int) -> Any:
        """A `BlockStored` for the blocks [first, end), to be cut by `part_of`."""
        pool = BlockPool(
            1, True, self._hash_block_size, enable_kv_cache_events=True, **self._pool_options
        )
        blocks = [None] * first + [KVCacheBlock(number) for number in range(first, end)]
        pool.cache_full_blocks(request, blocks, first, end, self.block_size, self._group)
        [event] = pool.take_events()
        # It is kept for as long as the tier holds the blocks, and a list takes ten times the room.
        return replace(event, token_ids=array("i", event.token_ids), **self._group_fields)

    def removed(self, block_hashes: list[Any], medium: str) -> Any:
        group = {"group_idx": self._group} if "group_idx" in BlockRemoved.__struct_fields__ else {}
        return BlockRemoved(block_hashes=block_hashes, medium=medium, **group)


def part_of(event: Any, first: int, end: int | None = None) -> Any:
    """The event for its blocks [first, end)."""
    end = len(event.block_hashes) if end is None else end
    fields = {
        name: values[first:end]
        for name in _ONE_FOR_EACH_BLOCK
        if (values := getattr(event, name, None))
    }
    if first:
        fields["parent_block_hash"] = event.block_hashes[first - 1]
    tokens = event.token_ids[first * event.block_size : end * event.block_size]
    return replace(event, token_ids=tokens, **fields)


def to_publish(event: Any, medium: str) -> Any:
    return replace(event, token_ids=event.token_ids.tolist(), medium=medium)


def _kind_of(kv_cache_config: Any, group: int) -> dict[str, Any]:
    """Routers tell attention from recurrent state by these fields, which 0.32 added."""
    if Release.installed() < (0, 32) or kv_cache_config is None:
        return {}
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.events import (
        get_offloading_event_group_spec,
    )

    return dict(get_offloading_event_group_spec(kv_cache_config.kv_cache_groups[group])._asdict())
