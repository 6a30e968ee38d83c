"""What the two connectors share: vLLM's calls to the scheduler's side, and start-up checks."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from keyengine.adapters.lmcache.planner import Planner
from keyengine.adapters.vllm import VLLMAdapter
from keyengine.errors import ConfigError

_WHOLE_PREFIX = {"FullAttentionManager", "FullAttentionSpec", "MLAAttentionSpec"}


class PlannedConnector(KVConnectorBase_V1):
    _planner: Planner

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any = None) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _refuse_partial_kv(kv_cache_config)
        if getattr(vllm_config.parallel_config, "decode_context_parallel_size", 1) > 1:
            raise ConfigError(
                "the connector cannot move KV that decode context parallelism splits; set "
                "--decode-context-parallel-size to 1",
                reason="kv_groups",
            )
        self._block_size: int = vllm_config.cache_config.block_size
        self._failed_blocks: set[int] = set()  # the worker's side adds to it

    @property
    def adapter(self) -> VLLMAdapter:
        """On the scheduler's side: the namespace, the bypass counts and the weight-update hook."""
        return self._planner.adapter

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        groups = blocks.get_block_ids()
        self._planner.allocated(request, groups[0] if groups else [], num_external_tokens)

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed = self._failed_blocks
        self._failed_blocks = set()
        return failed

    def reset_cache(self) -> bool | None:
        """Nothing is deleted: other engines share the store, and new weights get new keys."""
        if hasattr(self, "_planner"):
            self.adapter.prefix_cache_was_reset()
        return None


def _refuse_partial_kv(kv_cache_config: Any) -> None:
    """A chunk is stored from the request's blocks, so all of them must hold its KV."""
    groups = getattr(kv_cache_config, "kv_cache_groups", ())
    kinds = set()
    for group in groups:
        if hasattr(group, "manager_cls"):
            kinds.add(group.manager_cls.__name__)
        else:
            layers = getattr(group.kv_cache_spec, "kv_cache_specs", {"": group.kv_cache_spec})
            kinds |= {type(spec).__name__ for spec in layers.values()}
    if len(groups) > 1 or kinds - _WHOLE_PREFIX:
        raise ConfigError(
            f"this model's KV cache has {len(groups)} group(s) of {', '.join(sorted(kinds))}, and "
            "the connector needs one group that keeps every token; for a sliding window try "
            "--disable-hybrid-kv-cache-manager or --disable-sliding-window",
            reason="kv_groups",
        )


def unsupported(setting: str, why: str) -> ConfigError:
    return ConfigError(
        f"LMCache's {setting} is not supported: {why}; turn it off", reason="lmcache_mode"
    )
