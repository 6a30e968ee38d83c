"""The vLLM connector for LMCache's in-process path.

LMCache's own services, lookup socket and worker side run unchanged. Only the token databases at
the two ends of the socket are replaced, by ones that hash nothing.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from lmcache.inprocess.integration.vllm import vllm_v1_adapter as stock
from lmcache.inprocess.integration.vllm.utils import lmcache_get_or_create_config
from lmcache.inprocess.integration.vllm.vllm_service_factory import VllmServiceFactory
from lmcache.inprocess.v1.config_base import validate_and_set_config_value
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorRole

from keyengine.adapters.lmcache.connector import PlannedConnector, unsupported
from keyengine.adapters.lmcache.planner import Planner, Policy, Transfer, request_of_session
from keyengine.adapters.lmcache.token_database import (
    ChainDatabase,
    KeyedTokens,
    for_lookup_socket,
    refuse_blending,
    settings_of,
)
from keyengine.adapters.vllm import VLLMAdapter
from keyengine.errors import ConfigError
from keyengine.key import KeyChain, end_of
from keyengine.targets.lmcache_inprocess import InProcessAddress, address_of

_UNSUPPORTED = {
    "enable_chunk_statistics": "it hashes tokens by itself",
    "enable_controller": "its messages hold 64-bit hashes",
    "enable_hidden_state_cache": "it hashes tokens by itself",
    "enable_kv_events": "its events hold 64-bit hashes",
    "enable_p2p": "its messages hold 64-bit hashes",
    "enable_pd": "it sends KV to one receiver, outside the cache",
    "enable_scheduler_bypass_lookup": "it runs a second engine that hashes tokens by itself",
    "external_lookup_client": "it hashes tokens by itself",
}


@dataclass
class _Metadata(KVConnectorMetadata):
    loads: list[Transfer]
    stores: list[Transfer]
    unpins: list[str]


class _ChunkNumbers:
    """Stands in for the lookup client's database. The real hashes go in `request_configs`."""

    @staticmethod
    def process_tokens(tokens: KeyedTokens, **_: Any) -> Iterator[tuple[int, int, int]]:
        return ((start, end, number) for number, (start, end) in enumerate(tokens.chain.spans))


class _Lookups:
    def __init__(self, lmcache: Any) -> None:
        self._lmcache = lmcache
        self.unpins: list[str] = []

    def poll(self, session: str, keys: KeyChain, options: dict[str, Any]) -> int | None:
        # LMCache's management API can close or replace the client at any time.
        client = inner = self._lmcache.lookup_client
        if client is None:
            return 0
        hit: int | None = client.lookup_cache(session)
        if hit == -1:
            while hasattr(inner, "actual_lookup_client"):
                inner = inner.actual_lookup_client
            inner.token_database = _ChunkNumbers
            chain = address_of(keys)
            tokens = _blank_tokens(chain, end_of(chain.spans))
            hit = client.lookup(tokens, session, for_lookup_socket(chain))
        return hit

    def settle(self, session: str, keys: KeyChain, unlock: int | None, loads: bool) -> None:
        client = self._lmcache.lookup_client
        if client is None:
            return
        if unlock is None and hasattr(client, "cancel_lookup"):
            client.cancel_lookup(session)
            return
        client.clear_lookup_status(session)
        if not loads:
            self.unpins.append(session)


class KeyEngineConnector(PlannedConnector):
    """Takes the place of `LMCacheConnectorV1`, and reads the same LMCache configuration."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any = None) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        config = _checked_config(vllm_config)
        if role == KVConnectorRole.SCHEDULER:
            adapter = _make_adapter(vllm_config, config)
            self._lmcache = stock.LMCacheConnectorV1Impl(vllm_config, role, self)
            _check_started(self._lmcache.lookup_client)
            self._lookups = _Lookups(self._lmcache)
            policy = _policy(vllm_config.kv_transfer_config, config)
            self._planner = Planner(adapter, self._lookups, policy, self._block_size)
        else:
            self._lmcache = stock.LMCacheConnectorV1Impl(vllm_config, role, self)
            engine = _check_started(self._lmcache.lmcache_engine)
            engine.token_database = ChainDatabase(config, engine.metadata)
            self._stores: list[tuple[Transfer, Any]] = []
            self._spoiled: set[str] = set()

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        """Layerwise transfers wait between layers, which a whole-model graph cannot hold."""
        stated = extra_config.get("use_layerwise") or extra_config.get("lmcache.use_layerwise")
        return bool(stated or lmcache_get_or_create_config().use_layerwise)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        return self._planner.match(request, num_computed_tokens), False

    def build_connector_meta(self, scheduler_output: Any) -> _Metadata:
        step = self._planner.step(scheduler_output)
        unpins = self._lookups.unpins
        self._lookups.unpins = []
        return _Metadata(step.loads, step.stores, unpins)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self._planner.finish(request)
        return False, None

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._lmcache.register_kv_caches(kv_caches)

    def bind_connector_metadata(self, connector_metadata: _Metadata) -> None:
        lmcache = self._lmcache
        for session in connector_metadata.unpins:
            lmcache.lmcache_engine.lookup_unpin(session)
        # LMCache resets these in start_load_kv, which vLLM may call after the forward pass.
        lmcache.current_layer = 0
        lmcache.layerwise_retrievers = []
        self._loads = [self._to_stock(load, loads=True) for load in connector_metadata.loads]
        self._stores = [(s, self._to_stock(s, loads=False)) for s in connector_metadata.stores]
        self._bind_unspoiled()

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if not self._loads:
            return
        # LMCache skips its loads, silently, if the context has no attention metadata.
        self._lmcache.start_load_kv(SimpleNamespace(attn_metadata=True), **kwargs)
        failed = self._lmcache.get_block_ids_with_load_errors()
        if failed:
            # The forward pass runs on the gap all the same, and what it computes must not be kept.
            self._failed_blocks |= failed
            for load in self._loads:
                if failed.intersection((load.slot_mapping // self._block_size).tolist()):
                    self._spoiled.add(request_of_session(load.req_id))
            self._spoiled |= {s.request_id for s, _ in self._stores if failed & set(s.blocks)}
            self._bind_unspoiled()

    def wait_for_layer_load(self, layer_name: str) -> None:
        self._lmcache.wait_for_layer_load(layer_name)

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        self._lmcache.save_kv_layer(layer_name, kv_layer, attn_metadata, **kwargs)

    def wait_for_save(self) -> None:
        self._lmcache.wait_for_save()

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, None]:
        self._spoiled -= finished_req_ids
        return None, None

    def shutdown(self) -> None:
        # LMCache's own shutdown closes sockets that other threads wait on, so vLLM never calls it.
        if self.role == KVConnectorRole.SCHEDULER:
            self.adapter.close()

    def _bind_unspoiled(self) -> None:
        stores = [meta for store, meta in self._stores if store.request_id not in self._spoiled]
        super().bind_connector_metadata(stock.LMCacheConnectorMetadata(self._loads + stores))

    def _to_stock(self, transfer: Transfer, *, loads: bool) -> Any:
        size = self._block_size
        start = transfer.start
        end = transfer.end
        slots = torch.tensor(transfer.blocks)[:, None] * size + torch.arange(size)
        return stock.ReqMeta(
            req_id=transfer.session if loads else f"{transfer.session}.store",
            token_ids=_blank_tokens(address_of(transfer.keys), end),
            slot_mapping=slots.flatten()[:end],
            is_last_prefill=True,  # the planner has cut the range already
            save_spec=stock.SaveSpec(end if loads else start, can_save=not loads),
            load_spec=stock.LoadSpec(start, end, can_load=True) if loads else None,
            request_configs=transfer.options,
        )


def _blank_tokens(chain: InProcessAddress, count: int) -> KeyedTokens:
    """With the keys given, LMCache reads only the length of the tokens."""
    return KeyedTokens(bytes(count), chain)


def _checked_config(vllm_config: Any) -> Any:
    """LMCache's config as its connector will see it, checked before any service starts."""
    config = lmcache_get_or_create_config()
    extra = vllm_config.kv_transfer_config.kv_connector_extra_config
    for name, value in extra.items():
        if name.startswith("lmcache."):
            validate_and_set_config_value(config, name.removeprefix("lmcache."), value)
    refuse_blending(config)
    for setting, why in _UNSUPPORTED.items():
        if getattr(config, setting):
            raise unsupported(setting, why)
    if extra.get("use_native"):
        raise unsupported("use_native", "it selects vLLM's own copy of the connector")
    return config


def _make_adapter(vllm_config: Any, config: Any) -> VLLMAdapter:
    metadata = VllmServiceFactory(config, vllm_config, "scheduler").get_or_create_metadata()
    fixed = settings_of(config, metadata)
    if vllm_config.kv_transfer_config.get_from_extra_config("discard_partial_chunks", False):
        fixed["partial_chunks"] = False
    legacy = {
        "path": "inprocess",
        "model": metadata.model_name,
        "algorithm": config.pre_caching_hash_algorithm,
        "pythonhashseed": os.environ.get("PYTHONHASHSEED") or None,
    }
    return VLLMAdapter(vllm_config, legacy=legacy, **fixed)


def _policy(transfer_config: Any, config: Any) -> Policy:
    option = transfer_config.get_from_extra_config
    return Policy(
        stores=transfer_config.is_kv_producer and not os.environ.get("LMCACHE_FORCE_SKIP_SAVE"),
        stores_decode=config.save_decode_cache,
        priority_limit=config.priority_limit,
        least_load=config.min_retrieve_tokens,
        most_load=int(option("lmcache.max_tokens_per_load", 0)),
        skips_last=int(option("skip_last_n_tokens", 0)),
    )


def _check_started(service: Any) -> Any:
    if service is None:
        raise ConfigError(
            "LMCache did not start, and its log says why. Its in-process path needs an "
            "accelerator; on a CPU use KeyEngineMPConnector",
            reason="lmcache_start",
        )
    return service
