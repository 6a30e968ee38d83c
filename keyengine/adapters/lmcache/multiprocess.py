"""The vLLM connector for a stock LMCache MP server.

The server hashes tokens, so each chunk is sent as tokens that spell its digest. It serves only the
model names that a worker registered, so a worker runs one of LMCache's clients for each name in
use: two in phase `dual`, and a new one after a weight update.

It is built on those clients because LMCache's own connector cannot be imported with vLLM 0.35.
They are imported late: vLLM loads this module while it reads its config, and a CPU worker fails to
start if LMCache has brought numba in by then.
"""

from dataclasses import dataclass
from typing import Any

import zmq
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata

from keyengine.adapters.common.spelling import those_set
from keyengine.adapters.common.weights_watch import with_weight_version
from keyengine.adapters.lmcache.connector import PlannedConnector, waived_names
from keyengine.adapters.lmcache.kv_groups import may_be_grouped
from keyengine.adapters.lmcache.mp_lookups import MPLookups, wire_address
from keyengine.adapters.lmcache.planner import (
    Admission,
    Planner,
    Policy,
    Transfer,
    request_of_session,
)
from keyengine.adapters.lmcache.settings import review_mp
from keyengine.adapters.vllm import VLLMAdapter
from keyengine.adapters.vllm.engine import make_engine
from keyengine.adapters.vllm.options import Options, read_weight_version
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError
from keyengine.legacy.layer_order import refuse_grouped_layers
from keyengine.legacy.lmcache_names import LMCacheScope
from keyengine.legacy.phases import PhasePolicy
from keyengine.targets.lmcache_mp import model_name


def _models_of(engine: KeyEngine) -> list[str]:
    """The model names under which the engine's phase reads. Raises if it would misread them."""
    phase = PhasePolicy.of(engine)
    if phase.is_migrating:
        refuse_grouped_layers(engine.config.legacy)
    models = [model_name(engine.scope)] if phase.uses_schema_2 else []
    if phase.reads_legacy:
        models.append(LMCacheScope.of_legacy(engine.config).model)
    return models


def _server_url(transfer_config: Any) -> str:
    option = transfer_config.get_from_extra_config
    host = option("lmcache.mp.host", "tcp://localhost")
    port = option("lmcache.mp.port", 5555)
    listed = option("lmcache.mp.server_urls", None) or f"{host}:{port}"
    urls = [url.strip() for url in (listed.split(",") if isinstance(listed, str) else listed)]
    urls = [url for url in urls if url]
    if len(urls) != 1:
        raise ConfigError(
            f"lmcache.mp.server_urls has {len(urls)} entries; give one, since several servers "
            "give different ranks' KV the same names",
            reason="lmcache_mode",
        )
    return str(urls[0] if "://" in urls[0] else f"tcp://{urls[0]}")


@dataclass
class _Metadata(KVConnectorMetadata):
    loads: list[Transfer]
    stores: list[Transfer]
    models: list[str]
    closed: list[str]  # sessions that will store nothing more
    held: dict[str, set[str]]  # requests whose blocks wait for the stores of these sessions
    has_preempted: bool


class KeyEngineMPConnector(PlannedConnector):
    """Takes the place of `LMCacheMPConnector`, and reads the same `lmcache.mp.*` options."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any = None) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        entries = review_mp(transfer.kv_connector_extra_config, waived_names(vllm_config))
        options = Options.read(vllm_config)
        self._lanes: dict[str, Any] = {}  # on the worker's side
        server = self._first = self._connect()
        self._chunk_size = server.lmcache_tokens_per_chunk
        settings = {
            "kv_cache_config": kv_cache_config,
            "legacy": {
                "path": "mp",
                "model": server.model_name,
                "layer_order": "groups" if may_be_grouped(vllm_config) else None,
            },
            "target": "lmcache-mp",
            "chunk_size": self._chunk_size,
            "world_size": server.world_size,
            "mla": False,  # the server's world size counts the copies already
            **those_set(**entries._asdict()),
        }
        try:
            if self._is_scheduler:
                self._start_scheduler(server, VLLMAdapter(vllm_config, **settings))
            else:
                version = options.weight_version_file
                engine = make_engine(vllm_config, **settings)
                self._start_worker(
                    with_weight_version(engine, version and read_weight_version(version))
                )
        except BaseException:
            self._first.shutdown()
            raise

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """The server maps the KV cache through CUDA IPC, which limits how vLLM may allocate it."""
        from vllm.config.kv_transfer import KVCacheAccess

        return KVCacheAccess.LEGACY_IPC

    def _connect(self) -> Any:
        """A client of LMCache's, under the model name that its own connector would use."""
        from lmcache.integration.vllm import vllm_multi_process_adapter as stock
        from lmcache.integration.vllm.utils import mla_only

        config = self._vllm_config
        url = _server_url(self._vllm_config.kv_transfer_config)
        parallel = config.parallel_config
        arguments = {
            "context": zmq.Context.instance(),
            "model_name": config.model_config.model,
            "vllm_block_size": self._block_size,
            "required_chunk_alignment": self._block_size,
            "extra_config": config.kv_transfer_config.kv_connector_extra_config,
            "parallel_strategy": stock.ParallelStrategy(
                mla_only=mla_only(config.model_config),
                vllm_world_size=parallel.world_size,
                vllm_worker_id=parallel.rank,
                tp_size=parallel.tensor_parallel_size,
                pp_size=parallel.pipeline_parallel_size,
                n_servers=1,
            ),
        }
        if self._is_scheduler:
            return stock.LMCacheMPSchedulerAdapter([url], **arguments)
        return stock.LMCacheMPWorkerAdapter(url, **arguments)

    def _start_scheduler(self, server: Any, adapter: VLLMAdapter) -> None:
        transfer = self._vllm_config.kv_transfer_config
        stores_decode = transfer.get_from_extra_config("lmcache.mp.save_decode_cache", False)
        policy = Policy(stores=transfer.is_kv_producer, stores_decode=stores_decode)
        self._lookups = MPLookups(server)
        self._planner = Planner(adapter, self._lookups, policy, self._block_size)
        self._server = server
        self._prefetches = transfer.get_from_extra_config("lmcache.mp.eager_prefetch", False)
        self._engine = adapter.engine
        self._models = _models_of(self._engine)
        self._finished: list[Admission] = []
        self._storing: dict[str, Admission] = {}

    def on_new_request(self, request: Any) -> None:
        if self._prefetches:
            self._planner.match(request, 0)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        answer = super().get_num_new_matched_tokens(request, num_computed_tokens)
        engine = self.adapter.engine
        if engine is not self._engine:
            self._engine = engine
            self._models = _models_of(engine)
        return answer

    def build_connector_meta(self, scheduler_output: Any) -> _Metadata:
        step = self._planner.step(scheduler_output)
        finished = self._finished
        self._finished = []
        held = {done.request_id: done.sessions for done in finished if done.has_stored}
        for admission in [*step.preempted, *(done for done in finished if not done.has_stored)]:
            self._end_sessions(admission)
        closed = [session for done in (*step.preempted, *finished) for session in done.sessions]
        has_preempted = bool(scheduler_output.preempted_req_ids)
        return _Metadata(step.loads, step.stores, self._models, closed, held, has_preempted)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        admission = self._planner.finish(request)
        if admission is None:
            return False, None
        self._finished.append(admission)
        if admission.has_stored:
            self._storing[request.request_id] = admission
        return admission.has_stored, None

    def update_connector_output(self, connector_output: Any) -> None:
        for request_id in connector_output.finished_sending or ():
            if admission := self._storing.pop(request_id, None):
                self._end_sessions(admission)

    def _end_sessions(self, admission: Admission) -> None:
        for session in admission.sessions:
            self._lookups.end_session(session)

    def _start_worker(self, engine: KeyEngine) -> None:
        self._models = _models_of(engine)
        self._filling: dict[str, set[int]] = {}  # the blocks that each load writes, by session
        self._writers: dict[str, str] = {}  # the model under which each open session has stored
        self._closing: dict[str, set[str]] = {}  # by model
        self._held: dict[str, set[str]] = {}

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._kv_caches = kv_caches
        for model in self._models:
            self._lane(model)

    def _lane(self, model: str) -> Any:
        """LMCache's worker for one model name."""
        if model not in self._lanes:
            from lmcache.integration.vllm.kv_cache_groups import create_engine_group_infos_from_vllm
            from lmcache.integration.vllm.utils import vllm_layout_hints

            lane = self._first or self._connect()
            self._first = None
            lane.model_name = model
            hints = vllm_layout_hints(self._vllm_config)
            groups = create_engine_group_infos_from_vllm(None, self._kv_caches, hints)
            lane.register_kv_caches(self._kv_caches, groups, hints)
            self._lanes[model] = lane
        return self._lanes[model]

    def handle_preemptions(self, kv_connector_metadata: Any) -> None:
        # Older releases pass the preempted ids, and call this only when there are some.
        has_preempted = (
            isinstance(kv_connector_metadata, set) or kv_connector_metadata.has_preempted
        )
        for lane in self._lanes.values():
            lane.handle_preemptions(has_preempted)

    def bind_connector_metadata(self, connector_metadata: _Metadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._models = connector_metadata.models
        for model in self._models:
            # LMCache starts it at a first transfer. A lane that only answers lookups has none,
            # and without it the server would forget the name, by timeout or at a restart.
            self._lane(model)._ensure_heartbeat_started()
        for request_id, sessions in connector_metadata.held.items():
            self._held[request_id] = sessions & self._writers.keys()
        for session in connector_metadata.closed:
            if session in self._writers:
                self._closing.setdefault(self._writers[session], set()).add(session)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        for load in self._get_connector_metadata().loads:
            lane, arguments = self._prepare(load)
            self._filling[load.session] = load.blocks_from(load.start, self._block_size)
            lane.submit_retrieve_request(*arguments)

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """All layers are stored together, after the forward pass."""

    def wait_for_save(self) -> None:
        for store in self._get_connector_metadata().stores:
            lane, arguments = self._prepare(store)
            lane.submit_store_request(*arguments)
            self._writers[store.session] = lane.model_name

    def _prepare(self, transfer: Transfer) -> tuple[Any, tuple[Any, ...]]:
        from lmcache.integration.vllm.vllm_multi_process_adapter import LoadStoreOp

        address = wire_address(transfer.keys, self._chunk_size)
        inside = transfer.start % self._chunk_size
        start = transfer.start - inside
        lane = self._lane(address.model)
        blocks = [transfer.blocks[start // self._block_size :]]
        operation = LoadStoreOp(address.tokens, blocks, start, transfer.end, inside)
        event = lane.create_recorded_event()
        return lane, (transfer.session, operation, event, address.salt, transfer.options)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        loaded: set[str] = set()
        for model, lane in list(self._lanes.items()):
            stored, retrieved = lane.get_finished(self._closing.pop(model, set()))
            failed = lane.get_block_ids_with_load_errors()
            for session in retrieved or ():
                # LMCache also blames the blocks that the first chunk shares with other requests.
                self._failed_blocks |= failed & self._filling.pop(session)
                loaded.add(request_of_session(session))
            for session in stored or ():
                self._writers.pop(session, None)
            is_idle = not lane.retrieve_futures and model not in self._writers.values()
            if model not in self._models and is_idle:
                self._lanes.pop(model).shutdown()
        sent = {
            name for name, sessions in self._held.items() if not sessions & self._writers.keys()
        }
        for request_id in sent:
            del self._held[request_id]
        return sent, loaded

    def shutdown(self) -> None:
        if self._is_scheduler:
            self._lookups.close()
            self.adapter.close()
        for lane in self._lanes.values():
            lane.shutdown()
        if self._first is not None:
            self._first.shutdown()
        self._first = None
        self._lanes = {}
