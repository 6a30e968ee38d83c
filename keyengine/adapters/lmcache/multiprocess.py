"""The vLLM connector for a stock LMCache MP server.

The server hashes tokens, so each chunk is sent as tokens that spell its digest. The connector is
built on LMCache's clients, and not on its connector, which cannot be imported with vLLM 0.35.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import SupportsHMA

from keyengine.adapters.common.spelling import those_set
from keyengine.adapters.common.weights_watch import with_weight_version
from keyengine.adapters.lmcache import mp_objects, trials
from keyengine.adapters.lmcache.admission import Admission
from keyengine.adapters.lmcache.check_probes import Probe, without_readings
from keyengine.adapters.lmcache.connector import PlannedConnector, waived_names
from keyengine.adapters.lmcache.figures import mp_figures
from keyengine.adapters.lmcache.grouping import alignment_of
from keyengine.adapters.lmcache.kv_groups import may_be_grouped, read_groups
from keyengine.adapters.lmcache.mp_lanes import Lanes
from keyengine.adapters.lmcache.mp_lazy import LazyStores, check_lazy_offload
from keyengine.adapters.lmcache.mp_lookups import LookupsOnAll, MPLookups
from keyengine.adapters.lmcache.mp_pins import Pins
from keyengine.adapters.lmcache.mp_probe import check_packing
from keyengine.adapters.lmcache.mp_servers import LAZY_OFFLOAD, Servers
from keyengine.adapters.lmcache.mp_tier import MPTier, Server
from keyengine.adapters.lmcache.mp_views import (
    Views,
    check_objects,
    check_same_memory,
    check_states_are_dense,
    views_of,
)
from keyengine.adapters.lmcache.mp_worker import MPWorker, Orders
from keyengine.adapters.lmcache.settings import review_mp
from keyengine.adapters.lmcache.transfers import Policy, Transfer
from keyengine.adapters.lmcache.uses import Part
from keyengine.adapters.vllm import VLLMAdapter
from keyengine.adapters.vllm.engine import make_engine
from keyengine.adapters.vllm.options import Options, read_weight_version
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError
from keyengine.legacy.layer_order import check_layer_order
from keyengine.legacy.lmcache_names import LMCacheScope
from keyengine.legacy.phases import PhasePolicy
from keyengine.targets.lmcache_mp import model_name


def _models_of(engine: KeyEngine) -> list[str]:
    """The model names under which the engine's phase reads. Raises if it would misread them."""
    phase = PhasePolicy.of(engine)
    if phase.is_migrating:
        check_layer_order(engine.config)
    models = [model_name(engine.scope)] if phase.uses_schema_2 else []
    if phase.reads_legacy:
        models.append(LMCacheScope.of_legacy(engine.config).model)
    return models


class KeyEngineMPConnector(PlannedConnector):
    """Takes the place of `LMCacheMPConnector`, and reads the same `lmcache.mp.*` options."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any = None) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._option = vllm_config.kv_transfer_config.get_from_extra_config
        options = vllm_config.kv_transfer_config.kv_connector_extra_config
        waived = waived_names(vllm_config)
        trial = trials.admit_connector(vllm_config, kv_cache_config, waived, Part.MP)
        self._entries = review_mp(options, waived)
        self._entries.layout.update(trial)
        self._groups = read_groups(vllm_config, kv_cache_config)
        if self._option(LAZY_OFFLOAD, False):
            check_lazy_offload(vllm_config)
        self._servers = Servers(vllm_config, alignment_of(self._groups))
        with ExitStack() as undo:
            if self._is_scheduler:
                self._start_scheduler(undo)
            else:
                self._start_worker(undo)
            self._at_shutdown = undo.pop_all()

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """The server maps the KV cache through CUDA IPC, which limits how vLLM may allocate it."""
        from vllm.config.kv_transfer import KVCacheAccess

        return KVCacheAccess.LEGACY_IPC

    def shutdown(self) -> None:
        self._at_shutdown.close()

    @property
    def _is_engine_driven(self) -> bool:
        return mp_objects.transfer_mode(self._vllm_config) == mp_objects.ENGINE_DRIVEN

    def _settings(self, client: Any) -> dict[str, Any]:
        """What LMCache decides of the keyengine config. It is that of the first server."""
        config = self._vllm_config
        chunk_size = client.lmcache_tokens_per_chunk
        self._grouping = mp_objects.grouping_of(config, self._groups, chunk_size)
        grouped = mp_objects.settings_of(config, self._caches, self._grouping)
        layout = self._entries.layout | self._servers.layout | grouped.pop("layout", {})
        is_grouped = not self._grouping.is_plain or may_be_grouped(config)
        return {
            "kv_cache_config": self._caches,
            "legacy": {
                "path": "mp",
                "model": client.model_name,
                "layer_order": "groups" if is_grouped else None,
            },
            "target": "lmcache-mp",
            "chunk_size": chunk_size,
            "world_size": client.world_size,
            "mla": False,  # the server's world size counts the copies already
            **grouped,
            **those_set(namespace=self._entries.namespace, layout=layout),
        }

    def _start_scheduler(self, undo: ExitStack) -> None:
        servers = self._servers
        clients: list[Any] = []
        self._clients = clients
        for number in range(len(servers.urls)):
            clients.append(servers.lookup_client(number))
            undo.callback(clients[-1].shutdown)
        if len(sizes := {client.lmcache_tokens_per_chunk for client in clients}) > 1:
            raise ConfigError(
                f"the MP servers have the chunk sizes {sorted(sizes)}; give all one --chunk-size",
                reason="lmcache_mode",
            )
        adapter = VLLMAdapter(self._vllm_config, **self._settings(clients[0]))
        undo.callback(adapter.close)
        self._engine = adapter.engine
        self._models = _models_of(self._engine)
        config = self._engine.config
        for suffix, further in servers.further_configs(config).items():
            adapter.shared.publish(further, suffix)
        self._lookups = LookupsOnAll(
            [MPLookups(client, servers.names_on(config, at)) for at, client in enumerate(clients)],
            hits_can_be_cut=not self._grouping.objects,
        )
        undo.callback(self._lookups.close)
        policy = Policy(
            stores=self._vllm_config.kv_transfer_config.is_kv_producer,
            stores_decode=self._option("lmcache.mp.save_decode_cache", False),
        )
        self._tier = self._start_tier(adapter, undo) if self._publishes_events else None
        self._start_planner(adapter, self._lookups, policy, self._grouping, self._tier)
        self._prefetches = self._option("lmcache.mp.eager_prefetch", False)
        self._finished: list[Admission] = []
        self._storing: dict[str, Admission] = {}
        self._closed: list[str] = []
        self._checked: set[str] = set()  # sessions of stores that waited for a verdict
        self._pins: Pins | None = None
        self._lazy: LazyStores | None = None

    def _start_tier(self, adapter: VLLMAdapter, undo: ExitStack) -> MPTier:
        servers = [
            Server(client.req_clients[url], self._servers.names_on(adapter.engine.config, at))
            for at, (url, client) in enumerate(zip(self._servers.urls, self._clients, strict=True))
        ]
        blocks = self._block_events(self._grouping)
        tier = MPTier(adapter, blocks, servers, _models_of, is_engine_driven=self._is_engine_driven)
        undo.callback(tier.close)
        return tier

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        super().bind_gpu_block_pool(gpu_block_pool)
        self._pins = Pins(gpu_block_pool, self._grouping, self._reporting_ranks)
        if self._option(LAZY_OFFLOAD, False):
            options = self._vllm_config.kv_transfer_config.kv_connector_extra_config
            self._lazy = LazyStores(options, gpu_block_pool, self._grouping)

    def on_new_request(self, request: Any) -> None:
        if self._prefetches:
            self._planner.match(request, 0)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        answer = super().get_num_new_matched_tokens(request, num_computed_tokens)
        engine = self.adapter.shared.weights.last_engine
        if engine is not self._engine:
            self._engine = engine
            self._models = _models_of(engine)
        return answer

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        step = self._planner.step(scheduler_output)
        held = {}
        closed: list[str] = []
        for admission in step.preempted:
            closed += admission.sessions
            self._end_sessions(admission)
        for admission in self._finished:
            closed += admission.sessions
            if admission.has_stored:
                held[admission.request_id] = admission.sessions
            else:
                self._end_sessions(admission)
        self._finished = []
        stores, tickets = self._stores_now(step.stores, closed, scheduler_output)
        probes = () if self._checks is None else self._add_checks(stores, tickets)
        if self._tier is not None:
            self._tier.sent(stores)
        closed += self._closed
        self._closed = []
        return Orders(
            loads=step.loads,
            stores=stores,
            tickets=tickets,
            failed_loads=step.failed_loads,
            models=self._models,
            objects=self._grouping.objects,
            closed=closed,
            held=held,
            has_preempted=bool(scheduler_output.preempted_req_ids),
            probes=probes,
        )

    def _add_checks(self, stores: list[Transfer], tickets: list[int | None]) -> Sequence[Probe]:
        assert self._checks is not None and self._pins is not None
        added = self._checks.take_check_step()
        stores += added.stores
        tickets += map(self._pins.pin, added.stores)
        self._checked.update(store.session for store in added.stores)
        return added.probes

    def _stores_now(
        self, planned: list[Transfer], closed: list[str], output: Any
    ) -> tuple[list[Transfer], list[int | None]]:
        """The stores of this step, and for each a ticket if its blocks need a pin."""
        lazy = self._lazy
        if lazy is None and self._grouping.is_plain:
            return planned, [None] * len(planned)
        assert self._pins is not None  # vLLM binds its pool before the first step
        if lazy is not None:
            lazy.close(closed)
            planned = [store for store in planned if not lazy.defer(store)] + lazy.due(output)
        return planned, list(map(self._pins.pin, planned))

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        admission = self._planner.finish(request)
        figures = mp_figures(request, admission)
        if admission is None:
            return False, figures
        self._finished.append(admission)
        if admission.has_stored:
            self._storing[request.request_id] = admission
        return admission.has_stored, figures

    def update_connector_output(self, connector_output: Any) -> None:
        for request_id in connector_output.finished_sending or ():
            if admission := self._storing.pop(request_id, None):
                self._end_sessions(admission)
        if self._pins and (receipts := without_readings(connector_output)):
            for store in self._pins.release(receipts.tickets):
                was_deferred = self._lazy is not None and self._lazy.take_back(store)
                if was_deferred or store.session in self._checked:
                    self._checked.discard(store.session)
                    self._lookups.end_session(store.session)
                    self._closed.append(store.session)

    def has_pending_block_frees(self) -> bool:
        """So vLLM waits for our pins, and preempts nobody for them."""
        return self._is_scheduler and self._pins is not None and self._pins.expects_release

    def has_pending_push_work(self) -> bool:
        """Keeps an idle engine stepping."""
        tier = self._tier if self._is_scheduler else None
        awaits_report = tier is not None and tier.awaits_report
        return self.has_pending_block_frees() or awaits_report or self._has_checked_stores

    def _end_sessions(self, admission: Admission) -> None:
        for session in admission.sessions:
            self._lookups.end_session(session)

    def _start_worker(self, undo: ExitStack) -> None:
        servers = self._servers
        client = servers.transfer_client()
        try:
            engine = make_engine(self._vllm_config, **self._settings(client))
            version = Options.read(self._vllm_config).weight_version_file
            self._engine = with_weight_version(engine, version and read_weight_version(version))
            self._models = _models_of(self._engine)
        except BaseException:
            client.shutdown()
            raise
        names = servers.names_on(engine.config, servers.own_number)
        lanes = Lanes(servers, client, names, self._grouping)
        undo.callback(lanes.close)
        self._worker = MPWorker(lanes, self._grouping)
        self._failed_requests: set[str] = set()

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._start_prober(kv_caches)
        views = views_of(self._vllm_config, self._caches, self._grouping, kv_caches)
        if not self._grouping.is_plain:
            self._check_server(views)
        self._worker.register(views, self._models)
        check_same_memory(views, kv_caches)

    def _check_server(self, views: Views) -> None:
        check_objects(views, self._grouping, one_for_each_part=self._is_engine_driven)
        if self._is_engine_driven:
            return
        check_states_are_dense(views, self._grouping)
        if self._servers.is_first_on_its_server:
            check_packing(self._servers, views, self._grouping, str(self._engine.scope.layout))

    def handle_preemptions(self, kv_connector_metadata: Any) -> None:
        # Older releases pass the preempted ids, and call this only when there are some.
        is_older = isinstance(kv_connector_metadata, set)
        self._worker.flush_stores(is_older or kv_connector_metadata.has_preempted)

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.take(connector_metadata)
        if self._prober is not None:
            self._prober.copy(connector_metadata.probes)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.load(self._get_connector_metadata())

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """All layers are stored together, after the forward pass."""

    def wait_for_save(self) -> None:
        self._worker.store(self._get_connector_metadata())

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        finished = self._worker.finished()
        # vLLM can tell what is left of a failed load only for one group that keeps every token.
        if self._grouping.is_plain:
            self._failed_blocks |= finished.failed_blocks
        else:
            self._failed_requests |= finished.failed
        return finished.sent, finished.loaded

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = super().get_transfer_results(finished_req_ids)
        results.failed_recving |= self._failed_requests
        self._failed_requests = set()
        return results

    def build_connector_worker_meta(self) -> Any:
        receipts = self._worker.receipts()
        return receipts if self._prober is None else self._prober.report(receipts)


class KeyEngineHybridConnector(KeyEngineMPConnector, SupportsHMA):
    """`KeyEngineMPConnector` for windowed or recurrent models, with vLLM's hybrid KV manager on."""

    def request_finished_all_groups(
        self, request: Any, block_ids: Any
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished(request, block_ids)
