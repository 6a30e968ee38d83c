"""What vLLM's own connectors do with block hashes."""

import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from keyengine.adapters.common.spelling import those_set
from keyengine.config import Config

_logger = logging.getLogger("keyengine")

# They move one request's blocks, or keep blocks only in this engine's memory.
_NAME_NOTHING_OUTSIDE = frozenset(
    {
        "DecodeBenchConnector",
        "ExampleHiddenStatesConnector",
        "HiSparseConnector",
        "MoRIIOConnector",
        "MooncakeConnector",
        "NixlConnector",
        "NixlPullConnector",
        "NixlPushConnector",
        "SimpleCPUOffloadConnector",
    }
)
_HASH_TOKENS_THEMSELVES = frozenset(
    {
        "ExampleConnector",
        "FlexKVConnectorV1",
        "HF3FSKVConnector",
        "LMCacheConnectorV1",
        "LMCacheConnectorV1Dynamic",
        "LMCacheMPConnector",
    }
)
_TIERS_WITH_FILE_NAMES = frozenset({"fs", "obj", "p2p"})


class Connectors:
    """A connector, or those in a `MultiConnector`. `adapters` of them have a `VLLMAdapter`."""

    def __init__(self, connector: Any, adapters: int) -> None:
        self._all = list(_leaves(connector))
        self._adapters = adapters
        for name in _HASH_TOKENS_THEMSELVES.intersection(map(_name, self._all)):
            _logger.warning(
                "%s hashes tokens itself, so KeyedScheduler cannot keep its entries apart, and a "
                "wrong hit in it spreads to vLLM's own cache",
                name,
            )

    def __bool__(self) -> bool:
        return bool(self._all)

    def unnamed_layout(self, config: Config, kv_cache_config: Any) -> dict[str, Any]:
        """What decides the bytes of a block, and is missing from some connector's names."""
        whole = _whole_layout(config, kv_cache_config)
        named = [_named_entries(connector, whole) for connector in self._all]
        # A connector that is not known here names the layout if it has an adapter.
        if named.count(None) > self._adapters:
            return whole
        known = [entries for entries in named if entries is not None]
        return {
            name: value
            for name, value in whole.items()
            if any(name not in entries for entries in known)
        }

    def forget_hashes(self, request_id: str, count: int) -> None:
        """The offloading connector keeps a copy of a request's hashes, and only ever extends it.

        The last `count` have changed. Each of its keys stands for one hash or more.
        """
        for connector in self._all:
            side = getattr(connector, "connector_scheduler", None)
            state = getattr(side, "_req_status", {}).get(request_id)
            if state is not None:
                for group in state.group_states:
                    del group.offload_keys[max(len(group.offload_keys) - count, 0) :]
                state.update_offload_keys()


def _leaves(connector: Any) -> Iterator[Any]:
    if hasattr(connector, "_connectors"):
        for child in connector._connectors:
            yield from _leaves(child)
    elif connector is not None:
        yield connector


def _name(connector: Any) -> str:
    return type(connector).__name__


def _named_entries(connector: Any, whole: Collection[str]) -> Collection[str] | None:
    """The entries of the layout that a connector's hashes can do without. None if not known."""
    name = _name(connector)
    if name in _NAME_NOTHING_OUTSIDE:
        return whole
    if name not in ("OffloadingConnector", "MooncakeStoreConnector"):
        return None
    options = connector._kv_transfer_config.kv_connector_extra_config
    if name == "OffloadingConnector":
        return _named_by_offloading(options, whole)
    names_its_split = options.get("store_tp_size") or options.get("enable_store_tp_lcm") is True
    return ("world_size",) if names_its_split else ()


def _named_by_offloading(options: Mapping[str, Any], whole: Collection[str]) -> Collection[str]:
    spec = options.get("spec_name", "CPUOffloadingSpec")
    tiers = {tier.get("type") for tier in options.get("secondary_tiers", ())}
    if spec == "CPUOffloadingSpec" or (spec == "TieringOffloadingSpec" and not tiers):
        return whole
    if spec not in ("TieringOffloadingSpec", "FSOffloadingSpec") or tiers - _TIERS_WITH_FILE_NAMES:
        return ()
    # Those names leave the split out only where the bytes do not depend on it.
    return ("world_size", "groups")


def _whole_layout(config: Config, kv_cache_config: Any) -> dict[str, Any]:
    groups = [
        [getattr(group, "kv_cache_spec", group).block_size, *group.layer_names]
        for group in kv_cache_config.kv_cache_groups
    ]
    return those_set(**config.layout, world_size=config.world_size, groups=groups)
