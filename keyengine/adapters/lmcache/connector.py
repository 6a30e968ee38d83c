"""What the two connectors share.

Both load while the request waits. vLLM runs it, and offers its blocks to others, only once every
rank has reported its load. So no KV is ever computed on a load that failed.
"""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole

from keyengine.adapters.lmcache.planner import Planner
from keyengine.adapters.vllm import VLLMAdapter
from keyengine.adapters.vllm.options import Options
from keyengine.config import read_settings


class PlannedConnector(KVConnectorBase_V1):
    _planner: Planner  # on the scheduler's side

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any = None) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._is_scheduler = role == KVConnectorRole.SCHEDULER
        self._block_size: int = vllm_config.cache_config.block_size
        self._failed_blocks: set[int] = set()  # the worker's side adds to it

    @property
    def adapter(self) -> VLLMAdapter:
        """On the scheduler's side: the namespace, the bypass counts and the weight-update hook."""
        return self._planner.adapter

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._planner.match(request, num_computed_tokens)
        return tokens, tokens != 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._planner.allocated(request, blocks.get_block_ids(), num_external_tokens)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its load is whole."""

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed = self._failed_blocks
        self._failed_blocks = set()
        return failed

    def reset_cache(self) -> bool | None:
        """Nothing is deleted: other engines share the store, and new weights get new keys."""
        if self._is_scheduler:
            self.adapter.prefix_cache_was_reset()
        return None


def waived_names(vllm_config: Any) -> list[str]:
    """The config's `waive`, before the config is built. Building it refuses a malformed one."""
    source = Options.read(vllm_config).config
    names = None if source is None else read_settings(source).get("waive")
    return list(names) if isinstance(names, list | tuple) else []
