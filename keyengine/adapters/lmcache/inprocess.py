"""The vLLM connector for LMCache's in-process path.

LMCache's own services, lookup socket and stores run unchanged. Only the token databases at the
two ends of the socket are replaced, by ones that hash nothing.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata

from keyengine.adapters.common.spelling import those_set
from keyengine.adapters.lmcache import stock, trials
from keyengine.adapters.lmcache.check_probes import Probe, without_readings
from keyengine.adapters.lmcache.check_support import refuse_ragged_chunks
from keyengine.adapters.lmcache.connector import PlannedConnector, waived_names
from keyengine.adapters.lmcache.figures import in_process_figures
from keyengine.adapters.lmcache.grouping import Grouping
from keyengine.adapters.lmcache.inprocess_loads import Loader, slots_of
from keyengine.adapters.lmcache.inprocess_lookups import InProcessLookups
from keyengine.adapters.lmcache.inprocess_tier import InProcessTier, Moves, watch_back_ends
from keyengine.adapters.lmcache.kv_groups import refuse_partial_kv
from keyengine.adapters.lmcache.settings import (
    PREFIX,
    refuse_shared_stages,
    respells_slashes,
    review_in_process,
    unsupported,
)
from keyengine.adapters.lmcache.tier import Changes
from keyengine.adapters.lmcache.token_database import ChainDatabase, blank_tokens, settings_of
from keyengine.adapters.lmcache.transfers import Policy, Transfer
from keyengine.adapters.lmcache.uses import Part
from keyengine.adapters.vllm import VLLMAdapter
from keyengine.errors import ConfigError
from keyengine.legacy.phases import PhasePolicy
from keyengine.targets.lmcache_inprocess import address_of


@dataclass
class _Metadata(KVConnectorMetadata):
    loads: list[Transfer]
    stores: list[Transfer]
    unpins: list[str]
    probes: Sequence[Probe] = ()
    # Layerwise stores are made as the layers run, and a checked hit's may come in an idle step.
    stores_without_layers: bool = False


class KeyEngineConnector(PlannedConnector):
    """Takes the place of `LMCacheConnectorV1`, and reads the same LMCache configuration."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any = None) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        parts = (Part.TOKEN_DATABASE, Part.IN_PROCESS)
        waived = waived_names(vllm_config)
        trial = trials.admit_connector(vllm_config, kv_cache_config, waived, *parts)
        refuse_partial_kv(vllm_config, kv_cache_config)
        config = _resolved_config(vllm_config)
        settings = _checked_settings(vllm_config, config, trial)
        if self._checks_hits:
            refuse_ragged_chunks(config.chunk_size, self._block_size)
        if self._is_scheduler:
            adapter = VLLMAdapter(vllm_config, kv_cache_config=kv_cache_config, **settings)
            self._lmcache = stock.LMCacheConnectorV1Impl(vllm_config, role, self)
            _check_started(self._lmcache.lookup_client)
            self._lookups = InProcessLookups(self._lmcache)
            policy = _policy(vllm_config.kv_transfer_config, config, PhasePolicy.of(adapter.engine))
            grouping = Grouping.plain(self._block_size, config.chunk_size)
            tier = self._start_tier(adapter, grouping) if self._publishes_events else None
            self._start_planner(adapter, self._lookups, policy, grouping, tier)
        else:
            self._lmcache = stock.LMCacheConnectorV1Impl(vllm_config, role, self)
            engine = _check_started(self._lmcache.lmcache_engine)
            engine.token_database = ChainDatabase(config, engine.metadata)
            engine.kv_events_enabled = False  # nobody would collect them, and they hold no tokens
            self._changes = Changes()
            self._loader = Loader(self._lmcache, self._block_size)
            self._loads: list[Transfer] = []
            self._loaded: set[str] = set()
            self._stores_without_layers = False

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        """Layerwise transfers wait between layers, which a whole-model graph cannot hold."""
        stated = extra_config.get("use_layerwise") or extra_config.get("lmcache.use_layerwise")
        return bool(stated or stock.lmcache_get_or_create_config().use_layerwise)

    def _start_tier(self, adapter: VLLMAdapter, grouping: Grouping) -> InProcessTier:
        copies = 1 if adapter.engine.config.mla else self._reporting_ranks
        return InProcessTier(adapter, self._block_events(grouping), copies)

    def build_connector_meta(self, scheduler_output: Any) -> _Metadata:
        step = self._planner.step(scheduler_output)
        metadata = _Metadata(step.loads, step.stores, self._lookups.take_unpins())
        if self._checks is not None:
            # A worker stores within the step, and so before any later one can refill the blocks.
            added = self._checks.take_check_step()
            metadata.probes = added.probes
            metadata.stores += added.stores
            is_idle = not scheduler_output.total_num_scheduled_tokens
            metadata.stores_without_layers = is_idle and bool(added.stores)
        return metadata

    def has_pending_push_work(self) -> bool:
        """Keeps an idle engine stepping until its pins are gone, and its stores are made."""
        return self._is_scheduler and (self._lookups.has_work or self._has_checked_stores)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        admission = self._planner.finish(request)
        return False, in_process_figures(request, admission, self._lmcache.config)

    def update_connector_output(self, connector_output: Any) -> None:
        tier = self._planner.tier
        if tier is not None and (moves := without_readings(connector_output)):
            for placed, copies in moves.gained:
                tier.changes.add(placed, copies)

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._start_prober(kv_caches)
        self._lmcache.register_kv_caches(kv_caches)
        if self._publishes_events:
            watch_back_ends(self._lmcache.lmcache_engine, self._changes)

    def build_connector_worker_meta(self) -> Any:
        gained = self._changes.take()
        moves = Moves(list(gained.items())) if gained else None
        return moves if self._prober is None else self._prober.report(moves)

    def bind_connector_metadata(self, connector_metadata: _Metadata) -> None:
        for session in connector_metadata.unpins:
            self._lmcache.lmcache_engine.lookup_unpin(session)
        self._loads += connector_metadata.loads
        if self._prober is not None:
            self._prober.copy(connector_metadata.probes)
            self._stores_without_layers = connector_metadata.stores_without_layers
        stores = [self._to_stock(store) for store in connector_metadata.stores]
        super().bind_connector_metadata(stock.LMCacheConnectorMetadata(stores))

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        for load in self._loads:
            self._failed_blocks |= load.blocks_from(self._loader.load(load), self._block_size)
            self._loaded.add(load.request_id)
        self._loads = []

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        self._lmcache.save_kv_layer(layer_name, kv_layer, attn_metadata, **kwargs)

    def wait_for_save(self) -> None:
        if self._stores_without_layers:
            for name, layer in self._lmcache.kv_caches.items():
                self._lmcache.save_kv_layer(name, layer, None)
        self._lmcache.wait_for_save()

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str] | None]:
        loaded = self._loaded
        self._loaded = set()
        return None, loaded or None

    def shutdown(self) -> None:
        # LMCache's own shutdown closes sockets that other threads wait on, so vLLM never calls it.
        if self._is_scheduler:
            self.adapter.close()

    def _to_stock(self, store: Transfer) -> Any:
        return stock.ReqMeta(
            req_id=f"{store.session}.store",
            token_ids=blank_tokens(address_of(store.keys), store.end),
            slot_mapping=slots_of(store, self._block_size),
            is_last_prefill=True,  # the planner has cut the range already
            save_spec=stock.SaveSpec(store.start, can_save=True),
            request_configs=store.options,
        )


def _resolved_config(vllm_config: Any) -> Any:
    """LMCache's config as its connector will see it."""
    config = stock.lmcache_get_or_create_config()
    for name, value in vllm_config.kv_transfer_config.kv_connector_extra_config.items():
        if name.startswith(PREFIX):
            stock.validate_and_set_config_value(config, name.removeprefix(PREFIX), value)
    return config


def _checked_settings(vllm_config: Any, config: Any, trial: dict[str, str]) -> dict[str, Any]:
    """What LMCache decides of the keyengine config. It refuses before any service starts."""
    option = vllm_config.kv_transfer_config.get_from_extra_config
    if option("use_native", False):
        raise unsupported("use_native", "it selects vLLM's own copy of the connector")
    entries = review_in_process(config, waived_names(vllm_config))
    entries.layout.update(trial)
    metadata = stock.VllmServiceFactory(config, vllm_config, "scheduler").get_or_create_metadata()
    refuse_shared_stages(config, metadata, vllm_config.parallel_config.pipeline_parallel_size)
    settings = settings_of(config, metadata) | those_set(**entries._asdict())
    if option("discard_partial_chunks", False):
        settings["partial_chunks"] = False
    settings["legacy"] = {
        "path": "inprocess",
        "model": metadata.model_name,
        "algorithm": config.pre_caching_hash_algorithm,
        "pythonhashseed": os.environ.get("PYTHONHASHSEED") or None,
    }
    return settings


def _policy(transfer_config: Any, config: Any, phase: PhasePolicy) -> Policy:
    option = transfer_config.get_from_extra_config
    return Policy(
        stores=transfer_config.is_kv_producer and not os.environ.get("LMCACHE_FORCE_SKIP_SAVE"),
        stores_decode=config.save_decode_cache,
        priority_limit=config.priority_limit,
        least_load=config.min_retrieve_tokens,
        most_load=int(option("lmcache.max_tokens_per_load", 0)),
        skips_last=int(option("skip_last_n_tokens", 0)),
        flattens_tags=phase.reads_legacy and respells_slashes(config),
    )


def _check_started(service: Any) -> Any:
    if service is None:
        raise ConfigError(
            "LMCache did not start, and its log says why. Its in-process path needs an "
            "accelerator; on a CPU use KeyEngineMPConnector",
            reason="lmcache_start",
        )
    return service
