"""The subclass of vLLM's scheduler. It changes no decision, only the names of blocks."""

import logging
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from keyengine.adapters.vllm.log_format import log_as_vllm_does
from keyengine.adapters.vllm.loras import reloads
from keyengine.adapters.vllm.reuse import refuse_unless_reusable
from keyengine.adapters.vllm.scheduler.connectors import Connectors
from keyengine.adapters.vllm.scheduler.hasher import BlockHasher
from keyengine.adapters.vllm.scheduler.naming import BlockNaming
from keyengine.adapters.vllm.shared import collecting_states
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError

_logger = logging.getLogger("keyengine")


class KeyedScheduler(Scheduler):
    """For `--scheduler-cls`: vLLM's scheduler, with keyengine's digests as its block hashes."""

    def __new__(cls, vllm_config: Any, kv_cache_config: Any, *args: Any, **kwargs: Any) -> Any:
        log_as_vllm_does()
        if not _needs_keys(vllm_config, kv_cache_config):
            if cls is not KeyedScheduler:
                raise ConfigError(
                    f"{cls.__name__} is a KeyedScheduler, and this engine has no block hashes that "
                    "keyengine could make; give --scheduler-cls a class without that base"
                )
            return _stock_class(vllm_config)(vllm_config, kv_cache_config, *args, **kwargs)
        # vLLM picks its asynchronous scheduler only if no class is given.
        is_async = vllm_config.scheduler_config.async_scheduling
        return object.__new__(_asynchronous(cls) if is_async else cls)

    def __init__(self, vllm_config: Any, kv_cache_config: Any, *args: Any, **kwargs: Any) -> None:
        with collecting_states() as of_connectors:
            super().__init__(vllm_config, kv_cache_config, *args, **kwargs)
        self._hashers: dict[str, BlockHasher] = {}
        try:
            self._connectors = Connectors(self.connector, len(of_connectors))
            self._naming = BlockNaming(
                vllm_config,
                kv_cache_config,
                self.kv_cache_manager.block_pool.hash_block_size,
                self._connectors,
                next(iter(of_connectors), None),
            )
        except BaseException:
            super().shutdown()  # a connector's threads would keep the process alive
            raise
        self._weights = self._naming.shared.weights
        self._core = self._naming.shared.core
        self._follow_loads()
        self._precede_allocations()
        if not hasattr(Scheduler, "_get_local_prefix_cache_hit"):
            self._precede_lookups()

    @property
    def key_engine(self) -> KeyEngine:
        """The engine whose digests are the block hashes, for the weights that were last named."""
        return self._naming.engine

    @property
    def bypasses(self) -> dict[str, int]:
        """How many requests went uncached, by reason."""
        return self._naming.shared.bypasses.counts

    def set_weight_version(self, version: str | None) -> None:
        """As `VLLMAdapter.set_weight_version`."""
        self._weights.set_version(version)

    def add_request(self, request: Any) -> None:
        # A further part of a streaming request comes under the id of the first.
        if request.request_id not in self.requests:
            self._core.stop_stock_hashing()
            self._hashers[request.request_id] = BlockHasher(request, self._naming)
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        with self._weights.one_step():
            output = super().schedule(*args, **kwargs)
        if self._follows_reloads:
            self._note_reloads(output)
        return output

    def shutdown(self) -> None:
        super().shutdown()
        self._naming.close()

    def _get_local_prefix_cache_hit(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._before_lookup(request)
        return super()._get_local_prefix_cache_hit(request, *args, **kwargs)

    def _update_request_as_session(self, session: Any, update: Any) -> Any:
        with self._hashers[session.request_id].taking_part():
            return super()._update_request_as_session(session, update)

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        result = super()._free_request(request, *args, **kwargs)
        self._hashers.pop(request.request_id).finish()
        return result

    def _before_lookup(self, request: Any) -> None:
        self._hashers[request.request_id].before_lookup()

    def _precede_allocations(self) -> None:
        """Each request of a step passes here, and no other: one that waits costs nothing."""
        allocate = self.kv_cache_manager.allocate_slots
        hashers = self._hashers

        def check_and_allocate(request: Any, *args: Any, **kwargs: Any) -> Any:
            hashers[request.request_id].before_step()
            return allocate(request, *args, **kwargs)

        self.kv_cache_manager.allocate_slots = check_and_allocate

    def _precede_lookups(self) -> None:
        """Before 0.32, the scheduler has no method of its own for a lookup."""
        look_up = self.kv_cache_manager.get_computed_blocks

        def rename_and_look_up(request: Any) -> Any:
            self._before_lookup(request)
            return look_up(request)

        self.kv_cache_manager.get_computed_blocks = rename_and_look_up

    def _follow_loads(self) -> None:
        options = self.lora_config
        # vLLM keeps a tower's output under a LoRA's name and path, and so across a reload.
        self._follows_reloads = not getattr(options, "enable_tower_connector_lora", False)
        self._weights.loras.name_new_files_locally()
        if options is not None and self._follows_reloads and self._core.report_loads():
            self._weights.expect_every_load(options.max_cpu_loras)

    def _note_reloads(self, output: Any) -> None:
        """A worker follows one request for each slot, so it is sure to reload only if all ask."""
        for new in output.scheduled_new_reqs:
            lora = new.lora_request
            if lora is not None and reloads(lora):
                batch = (self.requests[name].lora_request for name in output.num_scheduled_tokens)
                peers = [peer for peer in batch if peer and peer.lora_int_id == lora.lora_int_id]
                if all(reloads(peer) and peer.lora_path == lora.lora_path for peer in peers):
                    self._weights.loras.will_load(lora)


def _asynchronous(cls: type) -> type:
    if issubclass(cls, AsyncScheduler):
        return cls
    return type(f"Async{cls.__name__}", (cls, AsyncScheduler), {})


def _needs_keys(vllm_config: Any, kv_cache_config: Any) -> bool:
    """Raises if a connector would share KV that no key can name."""
    has_connector = vllm_config.kv_transfer_config is not None
    if not (has_connector or vllm_config.cache_config.enable_prefix_caching):
        return False
    try:
        refuse_unless_reusable(vllm_config, kv_cache_config)
    except ConfigError as error:
        if has_connector:
            raise
        _logger.warning("vLLM's own scheduler and block hashes stay in use: %s", error)
        return False
    return True


def _stock_class(vllm_config: Any) -> Any:
    """The class that vLLM would have picked."""
    is_async = vllm_config.scheduler_config.async_scheduling
    if getattr(vllm_config, "diffusion_config", None) is None:
        return AsyncScheduler if is_async else Scheduler
    from vllm.v1.core.sched import diffusion_scheduler as diffusion

    return diffusion.DiffusionAsyncScheduler if is_async else diffusion.DiffusionScheduler
