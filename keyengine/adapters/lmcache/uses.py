"""All that the adapter uses of LMCache, by module, as 0.5.7 has it.

A call is listed with the parameters that we pass by position, then `*` and those that we pass by
keyword. Anything else is only read or assigned. A test holds this list against the adapter's code.
"""

import enum
from collections.abc import Iterator
from typing import NamedTuple


class Part(enum.Enum):
    TOKEN_DATABASE = enum.auto()
    IN_PROCESS = enum.auto()
    MP = enum.auto()
    GROUPS = enum.auto()
    LAZY_OFFLOAD = enum.auto()
    SERVER_EVENTS = enum.auto()


_CLIENT = (
    "context, model_name, vllm_block_size, parallel_strategy, extra_config, "
    "required_chunk_alignment"
)
_TRANSFER = "request_id, op, event, cache_salt, request_configs"

_USES = {
    Part.TOKEN_DATABASE: {
        "lmcache.inprocess.v1.token_database": [
            "TokenDatabase.process_tokens(tokens, hashes, offsets, mask, make_key, request_configs)"
        ],
        "lmcache.utils": [
            "CacheEngineKey(model_name, world_size, worker_id, chunk_hash, dtype, request_configs)"
        ],
        "lmcache.inprocess.v1.config": [
            "LMCacheEngineConfig.get_extra_config_value(key, default_value)",
            "LMCacheEngineConfig: chunk_size enable_blending extra_config remote_storage_plugins",
            "LMCacheEngineConfig: remote_url save_unfull_chunk use_layerwise",
        ],
        "lmcache.inprocess.v1.metadata": [
            "LMCacheMetadata: kv_dtype kv_shape model_name use_mla worker_id world_size"
        ],
    },
    Part.IN_PROCESS: {
        "lmcache": ["torch_dev"],
        "lmcache.utils": [
            "CacheEngineKey.split_layers(num_layers)",
            "CacheEngineKey: chunk_hash tags",
        ],
        "lmcache.inprocess.integration.vllm.utils": ["lmcache_get_or_create_config()"],
        "lmcache.inprocess.integration.vllm.vllm_service_factory": [
            "VllmServiceFactory(lmcache_config, vllm_config, role)",
            "VllmServiceFactory.get_or_create_metadata()",
        ],
        "lmcache.inprocess.integration.vllm.vllm_v1_adapter": [
            "LMCacheConnectorV1Impl(vllm_config, role, parent)",
            "LMCacheConnectorV1Impl.register_kv_caches(kv_caches)",
            "LMCacheConnectorV1Impl.save_kv_layer(layer_name, kv_layer, attn_metadata)",
            "LMCacheConnectorV1Impl.wait_for_save()",
            "LMCacheConnectorV1Impl: config device kv_caches lmcache_engine lookup_client",
            "LMCacheConnectorMetadata(requests)",
            "ReqMeta(*, req_id, token_ids, slot_mapping, is_last_prefill, save_spec, "
            "request_configs)",
            "SaveSpec(skip_leading_tokens, *, can_save)",
        ],
        "lmcache.inprocess.observability": [
            "LMCStatsMonitor.on_retrieve_finished(retrieve_stats, num_retrieved_tokens)",
            "LMCStatsMonitor.on_retrieve_request(num_tokens)",
            "LMCStatsMonitor.update_interval_prompt_tokens(delta)",
            "LMCStatsMonitor.update_interval_vllm_hit_tokens(delta)",
        ],
        "lmcache.inprocess.v1.cache_engine": [
            "LMCacheEngine._is_passive()",
            "LMCacheEngine.is_healthy()",
            "LMCacheEngine.lookup_unpin(lookup_id)",
            "LMCacheEngine.retrieve(tokens, mask, *, request_configs, req_id, kvcaches, "
            "slot_mapping, vllm_cached_tokens)",
            "LMCacheEngine: async_loading config event_manager gpu_connector metadata num_layers",
            "LMCacheEngine: retrieve_locations stats_monitor storage_manager token_database",
            "LMCacheEngine: kv_events_enabled use_layerwise",
        ],
        "lmcache.inprocess.v1.config": [
            "LMCacheEngineConfig: min_retrieve_tokens pre_caching_hash_algorithm priority_limit",
            "LMCacheEngineConfig: local_disk save_decode_cache",
        ],
        "lmcache.inprocess.v1.config_base": [
            "validate_and_set_config_value(config, config_key, value)"
        ],
        "lmcache.inprocess.v1.event_manager": [
            "EventManager.get_event_future(event_type, event_id)",
            "EventType: LOADING",
        ],
        "lmcache.inprocess.v1.gpu_connector.gpu_connectors": [
            "VLLMPagedMemLayerwiseGPUConnector.batched_to_gpu(starts, ends, *, sync, kvcaches, "
            "slot_mapping, vllm_cached_tokens)"
        ],
        "lmcache.inprocess.v1.lookup_client.abstract_client": [
            "LookupClientInterface.clear_lookup_status(lookup_id)",
            "LookupClientInterface.lookup(token_ids, lookup_id, request_configs)",
            "LookupClientInterface.lookup_cache(lookup_id)",
        ],
        "lmcache.inprocess.v1.lookup_client.hit_limit_lookup_client": [
            "HitLimitLookupClient: actual_lookup_client"
        ],
        "lmcache.inprocess.v1.lookup_client.lmcache_async_lookup_client": [
            "LMCacheAsyncLookupClient: token_database"
        ],
        "lmcache.inprocess.v1.lookup_client.lmcache_lookup_client": [
            "LMCacheLookupClient: token_database"
        ],
        "lmcache.inprocess.v1.storage_backend.local_cpu_backend": ["LocalCPUBackend: hot_cache"],
        "lmcache.inprocess.v1.storage_backend.local_disk_backend": ["LocalDiskBackend: dict"],
        "lmcache.inprocess.v1.storage_backend.storage_manager": [
            "StorageManager: storage_backends",
            "StorageManager.contains(key, search_range)",
            "StorageManager.layerwise_batched_get(keys, location)",
        ],
        "lmcache.v1.memory_management": [
            "MemoryObj.ref_count_down()",
            "MemoryObj.ref_count_up()",
            "MemoryObj.unpin()",
            "MemoryObj: is_pinned",
        ],
    },
    Part.MP: {
        "lmcache.integration.vllm.kv_cache_groups": [
            "create_engine_group_infos_from_vllm(kv_cache_config, kv_caches, layout_hints)"
        ],
        "lmcache.integration.vllm.utils": [
            "mla_only(model_config)",
            "vllm_layout_hints(vllm_config)",
        ],
        "lmcache.integration.vllm.vllm_multi_process_adapter": [
            "DEFAULT_MQ_TIMEOUT",
            "LoadStoreOp(token_bytes, block_ids, start, end, skip_first_n_tokens)",
            "ParallelStrategy(*, mla_only, vllm_world_size, vllm_worker_id, tp_size, pp_size, "
            "n_servers)",
            f"LMCacheMPSchedulerAdapter(server_urls, *, {_CLIENT})",
            "LMCacheMPSchedulerAdapter.check_lookup_result(request_id)",
            "LMCacheMPSchedulerAdapter.cleanup_lookup_result(request_id)",
            "LMCacheMPSchedulerAdapter.end_session(request_id)",
            "LMCacheMPSchedulerAdapter.free_lookup_locks(packed_token_ids, start, end, request_id, "
            "cache_salt)",
            "LMCacheMPSchedulerAdapter.maybe_submit_lookup_request(request_id, packed_token_ids, "
            "cache_salt, request_configs)",
            "LMCacheMPSchedulerAdapter.shutdown()",
            "LMCacheMPSchedulerAdapter: lmcache_tokens_per_chunk model_name world_size",
            f"LMCacheMPWorkerAdapter(server_url, *, {_CLIENT})",
            "LMCacheMPWorkerAdapter._ensure_heartbeat_started()",
            "LMCacheMPWorkerAdapter.create_recorded_event()",
            "LMCacheMPWorkerAdapter.get_block_ids_with_load_errors()",
            "LMCacheMPWorkerAdapter.get_finished(finished_req_ids_from_engine)",
            "LMCacheMPWorkerAdapter.handle_preemptions(need_flush_before_forward)",
            "LMCacheMPWorkerAdapter.register_kv_caches(kv_caches, engine_group_infos, "
            "layout_hints)",
            "LMCacheMPWorkerAdapter.shutdown()",
            f"LMCacheMPWorkerAdapter.submit_retrieve_request({_TRANSFER})",
            f"LMCacheMPWorkerAdapter.submit_store_request({_TRANSFER})",
            "LMCacheMPWorkerAdapter: is_healthy lmcache_tokens_per_chunk model_name",
            "LMCacheMPWorkerAdapter: retrieve_futures store_futures transfer_ctx world_size",
        ],
        "lmcache.v1.multiprocess.custom_types": [
            "IPCCacheServerKey(model_name, world_size, worker_id, token_bytes, start, end, "
            "request_id, *, num_kv_readers)"
        ],
        "lmcache.v1.multiprocess.futures": [
            "MessagingFuture.query()",
            "MessagingFuture.result(timeout)",
            "MessagingFuture.wait(timeout)",
        ],
        "lmcache.v1.multiprocess.transport.base": [
            "RequestClient.close()",
            "RequestClient.free_lookup_locks(key, tp_size)",
            "RequestClient.ping(instance_id)",
        ],
        "lmcache.v1.multiprocess.transport.factory": [
            "RequestClientFactory.create(server_url, *, context)"
        ],
    },
    Part.GROUPS: {
        "lmcache.integration.vllm.kv_cache_group_edits": [
            "apply_kv_cache_group_edits(kv_cache_config, kv_caches, layout_hints)"
        ],
        "lmcache.v1.multiprocess.group_view": [
            "EngineGroupInfo: engine_group_id recurrent_state sw_size_tokens"
        ],
        "lmcache.v1.multiprocess.transfer_context.worker_transfer": [
            "EngineDrivenTransferContext: _null_block_id"
        ],
        "lmcache.v1.platform": ["get_device_spec(device_type)"],
        "lmcache.v1.platform.base.device_spec": ["DeviceSpec.default_mp_transfer_mode()"],
    },
    Part.SERVER_EVENTS: {
        "lmcache.integration.vllm.vllm_multi_process_adapter": [
            "HeartbeatThread(req_client, health_event, interval, instance_id)",
            "HeartbeatThread.start()",
            "HeartbeatThread.stop()",
            "LMCacheMPSchedulerAdapter: req_clients",
        ],
        "lmcache.v1.multiprocess.custom_types": [
            "KVEventBatch: enabled events incarnation lost",
            "KVEventRecord: block_hashes kind medium token_ids",
        ],
        "lmcache.v1.multiprocess.futures": ["MessagingStream.close()"],
        "lmcache.v1.multiprocess.transport.base": [
            "RequestClient.subscribe_kv_events(instance_id, model_name, cursor, max_events)"
        ],
    },
    Part.LAZY_OFFLOAD: {
        "lmcache.integration.vllm.lazy_offload_policy": [
            "create_offload_policy(configs, gpu_block_pool)"
        ],
        "lmcache.integration.vllm.lazy_offload_policy.base": [
            "DrainSignals(new_blocks_allocated, est_next_step_blocks, finished_request_ids, "
            "blocked_request_ids)",
            "LazyOffloadDrain: emptied_request_ids items",
            "OffloadPolicy.add(meta, block_hashes)",
            "OffloadPolicy.drain(signals)",
            "OffloadPolicy.has_pending_request(request_id)",
            "OffloadPolicy.release_request(request_id)",
            "PendingStoreItem: metadatas",
        ],
    },
}


class Call(NamedTuple):
    positional: list[str]
    keywords: list[str]


class Use(NamedTuple):
    module: str
    name: str  # in the module
    member: str | None
    call: Call | None

    def __str__(self) -> str:
        return ".".join(filter(None, (self.module, self.name, self.member)))


def uses_of(*parts: Part) -> list[Use]:
    return [
        use
        for part in parts
        for module, lines in _USES[part].items()
        for line in lines
        for use in _read(module, line)
    ]


def _read(module: str, line: str) -> Iterator[Use]:
    name, has_attributes, attributes = line.partition(": ")
    if has_attributes:
        yield from (Use(module, name, member, None) for member in attributes.split())
        return
    path, is_called, parameters = line.removesuffix(")").replace(",", " ").partition("(")
    name, _, member = path.partition(".")
    positional, _, keywords = parameters.partition("*")
    call = Call(positional.split(), keywords.split()) if is_called else None
    yield Use(module, name, member or None, call)
