"""The engines in which a failed check is sure to reach nobody. Others refuse the option."""

import inspect
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from keyengine.adapters.lmcache.kv_groups import read_groups
from keyengine.adapters.vllm.log_format import log_as_vllm_does
from keyengine.adapters.vllm.releases import Release
from keyengine.errors import ConfigError, quote

_logger = logging.getLogger("keyengine")

# They hand over a request's KV only once it has ended, and so after its verdict.
_SEND_AT_THE_END = ("NixlConnector", "NixlPullConnector", "MooncakeConnector")
# They store nothing of a request whose KV another connector loaded.
_OURS = ("KeyEngineConnector", "KeyEngineMPConnector", "KeyEngineHybridConnector")
_RATES = ("keyengine.check_rate", "keyengine.legacy_check_rate")


def cannot_check(why: str) -> ConfigError:
    return ConfigError(
        f"this engine cannot check its hits: {why}; remove keyengine.check_rate and "
        "keyengine.legacy_check_rate",
        reason="check_rate",
    )


def admit(vllm_config: Any, kv_cache_config: Any, *, is_scheduler: bool) -> bool:
    """For an engine that asks for checks. Raises if they would be unsafe; False if it has none."""
    if any(group.keeps == "state" for group in read_groups(vllm_config, kv_cache_config)):
        if is_scheduler:
            log_as_vllm_does()
            _logger.warning(
                "no hit of this model is checked, whatever keyengine.check_rate says: its "
                "recurrent state has taken a hit's last token in, and cannot compute it again"
            )
        return False
    _refuse_unless_checkable(vllm_config)
    if is_scheduler:
        transfer = calling_scheduler().vllm_config.kv_transfer_config
        _refuse_storing_peers(transfer.kv_connector_extra_config)
    return True


def refuse_misplaced_rates() -> None:
    """A `MultiConnector` hands its members only their own options."""
    scheduler = _find_scheduler()
    options = (
        scheduler.vllm_config.kv_transfer_config.kv_connector_extra_config if scheduler else {}
    )
    if "connectors" in options and any(map(options.get, _RATES)):
        raise ConfigError(
            "keyengine.check_rate and keyengine.legacy_check_rate do nothing among a "
            "MultiConnector's own options; move them to the entry of keyengine's connector",
            reason="check_rate",
        )


def _refuse_unless_checkable(vllm_config: Any) -> None:
    if Release.installed() < (0, 32):
        raise cannot_check("vLLM can drop a step's output for one request only from 0.32 on")
    if vllm_config.cache_config.block_size == 1:
        raise cannot_check("with blocks of one token, vLLM gives the compared one no block to load")
    parallel = vllm_config.parallel_config
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise cannot_check("under an external launcher each rank would reach its own verdict")
    if parallel.prefill_context_parallel_size > 1:
        raise cannot_check("prefill context parallelism splits a block's tokens among ranks")
    text = vllm_config.model_config.hf_text_config.to_dict()
    if any(text.get(name) for name in ("index_topk", "dsa_config")):
        raise cannot_check("a sparse model's indexer packs scales among its keys")


def refuse_ragged_chunks(chunk_size: int, block_size: int) -> None:
    if chunk_size % block_size:
        raise cannot_check(
            f"whole blocks are compared, and a chunk of {chunk_size} tokens ends inside a block of "
            f"{block_size}"
        )


def calling_scheduler() -> Any:
    scheduler = _find_scheduler()
    if scheduler is None:
        raise cannot_check("its scheduler is not vLLM's Scheduler or a subclass of it")
    return scheduler


def _find_scheduler() -> Any:
    """The scheduler that is making its connector. vLLM passes a connector no reference to it."""
    from vllm.v1.core.sched.scheduler import Scheduler

    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not inspect.unwrap(Scheduler.__init__).__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def _refuse_storing_peers(options: Mapping[str, Any]) -> None:
    for name in _members(options):
        if name not in (*_SEND_AT_THE_END, *_OURS):
            raise cannot_check(f"the connector {quote(name)} may store KV before its verdict is in")


def _members(options: Mapping[str, Any]) -> Iterator[str]:
    """Of a `MultiConnector`, or of any class that takes its options."""
    for member in options.get("connectors", ()):
        if "connectors" in (nested := member.get("kv_connector_extra_config", {})):
            yield from _members(nested)
        else:
            yield member["kv_connector"]
