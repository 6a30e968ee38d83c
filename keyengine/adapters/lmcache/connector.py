"""What the two connectors share.

Both load while the request waits. vLLM runs it, and offers its blocks to others, only once every
rank has reported its load. So no KV is ever computed on a load that failed.
"""

from contextlib import suppress
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole

from keyengine.adapters.lmcache import check_support
from keyengine.adapters.lmcache.check_planner import CheckingPlanner
from keyengine.adapters.lmcache.check_probes import Prober
from keyengine.adapters.lmcache.grouping import Grouping
from keyengine.adapters.lmcache.kv_groups import read_groups
from keyengine.adapters.lmcache.planner import Planner
from keyengine.adapters.lmcache.tier import Tier
from keyengine.adapters.lmcache.transfers import Lookups, Policy
from keyengine.adapters.vllm import VLLMAdapter
from keyengine.adapters.vllm.block_events import BlockEvents, publishes_events
from keyengine.adapters.vllm.metrics import Series, Stats
from keyengine.adapters.vllm.options import ChecksHits, Options
from keyengine.adapters.vllm.releases import Release
from keyengine.config import read_settings


class PlannedConnector(KVConnectorBase_V1, ChecksHits):
    _planner: Planner  # on the scheduler's side

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any = None) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._is_scheduler = role == KVConnectorRole.SCHEDULER
        self._block_size: int = vllm_config.cache_config.block_size
        self._caches = kv_cache_config
        self._publishes_events = publishes_events(vllm_config)
        self._failed_blocks: set[int] = set()  # the worker's side adds to it
        self._sends_empty_stats = Release.installed().stats_need_a_worker
        if self._is_scheduler:
            check_support.refuse_misplaced_rates()
        self._checks_hits = Options.read(vllm_config).checks_hits and check_support.admit(
            vllm_config, kv_cache_config, is_scheduler=self._is_scheduler
        )
        self._checks: CheckingPlanner | None = None  # the planner, if it is one of those
        self._prober: Prober | None = None

    @property
    def adapter(self) -> VLLMAdapter:
        """On the scheduler's side: the namespace, the bypass counts and the weight-update hook."""
        return self._planner.adapter

    def _start_planner(
        self,
        adapter: VLLMAdapter,
        lookups: Lookups,
        policy: Policy,
        grouping: Grouping,
        tier: Tier | None,
    ) -> None:
        parts = (adapter, lookups, policy, grouping, tier)
        if self._checks_hits:
            scheduler = check_support.calling_scheduler()
            self._checks = CheckingPlanner(*parts, scheduler=scheduler, ranks=self._reporting_ranks)
        self._planner = self._checks or Planner(*parts)

    def _start_prober(self, kv_caches: dict[str, Any]) -> None:
        if self._checks_hits:
            groups = read_groups(self._vllm_config, self._caches)
            self._prober = Prober(self._vllm_config, groups, self._caches.num_blocks, kv_caches)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._planner.match(request, num_computed_tokens)
        return tokens, tokens != 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        tables = blocks.get_block_ids() if num_external_tokens else ()
        self._planner.allocated(request, tables, num_external_tokens)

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

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._planner.bind(gpu_block_pool)

    def take_events(self) -> list[Any]:
        tier = self._planner.tier if self._is_scheduler else None
        return [] if tier is None else tier.take_events()

    @property
    def _has_checked_stores(self) -> bool:
        return self._checks is not None and self._checks.has_stores

    @property
    def _reporting_ranks(self) -> int:
        parallel = self._vllm_config.parallel_config
        # Under an external launcher each rank has a scheduler of its own.
        is_alone = parallel.distributed_executor_backend == "external_launcher"
        return 1 if is_alone else int(parallel.world_size)

    def _block_events(self, grouping: Grouping) -> BlockEvents:
        """Routers follow the group that keeps every token."""
        keeps = [group.keeps for group in grouping.groups]
        number = keeps.index("all") if "all" in keeps else 0
        block_size = grouping.groups[number].block_size
        return BlockEvents(self._vllm_config, self._caches, number, block_size)

    def get_kv_connector_stats(self) -> Stats | None:
        if self._is_scheduler:
            return self._planner.tally.take()
        return Stats() if self._sends_empty_stats else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> Series:
        # `MultiConnector` finds the class that reads our statistics only by a registered name.
        with suppress(ValueError):  # it has one already
            KVConnectorFactory.register_connector(cls.__name__, cls.__module__, cls.__name__)
        return Series(*args, **kwargs)


def waived_names(vllm_config: Any) -> list[str]:
    """The config's `waive`, before the config is built. Building it refuses a malformed one."""
    source = Options.read(vllm_config).config
    names = None if source is None else read_settings(source).get("waive")
    return list(names) if isinstance(names, list | tuple) else []
