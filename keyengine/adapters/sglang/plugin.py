"""The SGLang plugin. It does nothing unless the server has `--radix-cache-backend keyengine`."""

import logging
import os
import pkgutil
import weakref
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

from keyengine.adapters.common.lora_watch import LoRAWatch
from keyengine.adapters.common.namespace import is_portable
from keyengine.adapters.sglang.attention import check_layers_are_causal
from keyengine.adapters.sglang.loras import AppliedWeights, folder_digest, portable_digest
from keyengine.adapters.sglang.namer import Namer
from keyengine.adapters.sglang.settings import to_config
from keyengine.config import read_settings
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError

BACKEND = "keyengine"
CONFIG_VARIABLE = "KEYENGINE_CONFIG"
_RELEASE = "1.0."
# Room for the pages of requests that still wait, beside twice those that the device holds.
_WAITING_PAGES = 65_536

_LORA_LOADER = "sglang.srt.lora.lora_manager.LoRAManager.load_lora_weights"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_WEIGHT_UPDATES = [
    f"{_UPDATER}.{method}"
    for method in (
        *(f"update_weights_from_{source}" for source in ("disk", "distributed", "ipc", "tensor")),
        *("begin_weight_update", "end_weight_update", "plugin_weight_update"),
    )
]
_WEIGHT_CHECK = f"{_UPDATER}.check_weights"
_MEMORY_RELEASE = f"{_UPDATER}.release_memory_occupation"

_logger = logging.getLogger("keyengine")
# LoRAs that are given at launch load before the cache exists.
_loras = LoRAWatch()
_applied = AppliedWeights()
_namers: weakref.WeakSet[Namer] = weakref.WeakSet()


def register() -> None:
    """The entry point that SGLang calls in each of its processes."""
    from sglang.srt.mem_cache import registry
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    if registry.get_radix_cache_factory(BACKEND) is not None:
        return
    registry.register_radix_cache_backend(BACKEND, _create_cache)
    HookRegistry.register(_LORA_LOADER, _load_lora, HookType.AROUND)
    HookRegistry.register(f"{_LORA_LOADER}_from_tensors", _note_tensors, HookType.BEFORE)
    for target in _WEIGHT_UPDATES:
        HookRegistry.register(target, _before_weight_update, HookType.BEFORE)
    HookRegistry.register(_WEIGHT_CHECK, _before_weight_check, HookType.BEFORE)
    HookRegistry.register(_MEMORY_RELEASE, _before_memory_release, HookType.BEFORE)


def _create_cache(context: Any) -> Any:
    from sglang.srt.mem_cache.registry import create_unified_radix_cache

    _check_server(context)
    from keyengine.adapters.sglang.radix_cache import KeyedRadixCache

    params = context.params
    engine = KeyEngine(to_config(context.model_config, params, _settings()))
    device_pages = params.token_to_kv_pool_allocator.size // params.page_size
    namer = Namer(engine, _loras, _applied, capacity=2 * device_pages + _WAITING_PAGES)
    cache = create_unified_radix_cache(context, cache_class=KeyedRadixCache)
    cache.name_pages_with(namer)
    _namers.add(namer)
    _logger.info("HiCache pages are stored under the namespace %s", engine.namespace_id)
    return cache


def _settings() -> dict[str, Any]:
    return read_settings(os.environ.get(CONFIG_VARIABLE) or {})


def _check_server(context: Any) -> None:
    from sglang.srt.runtime_context import get_memory

    version = metadata.version("sglang")
    memory = get_memory()
    if not version.startswith(_RELEASE):
        raise ConfigError(f"SGLang is at {version}, and keyengine's plugin is for {_RELEASE}x")
    if runner := getattr(context.tp_worker, "model_runner", None):
        check_layers_are_causal(runner.model)
    if context.disable_radix_cache and not context.server_args.disable_radix_cache:
        raise ConfigError(
            "SGLang turned its radix cache off for this model or these settings, so it reuses no "
            "prefix; drop --radix-cache-backend keyengine"
        )
    problems = {
        "add --enable-hierarchical-cache": not context.enable_hierarchical_cache,
        "drop --disable-radix-cache": context.disable_radix_cache,
        "drop pipeline parallelism": context.params.pp_size > 1,
        "drop --enable-lmcache": memory.enable_lmcache,
        "drop --enable-flexkv": memory.enable_flexkv,
        "drop --enable-unified-cache-external-linker": memory.enable_unified_cache_external_linker,
    }
    for fix, found in problems.items():
        if found:
            raise ConfigError(f"keyengine names the pages of HiCache's storage backends; {fix}")
    # SGLang only logs a hook that it could not apply.
    for target in (_LORA_LOADER, *_WEIGHT_UPDATES, _WEIGHT_CHECK, _MEMORY_RELEASE):
        if not hasattr(pkgutil.resolve_name(target), "__wrapped__"):
            raise ConfigError(
                f"the hook on {target} is not in place, so new weights would go unnoticed; let "
                "SGLang load the plugin 'keyengine'"
            )


def _load_lora(load: Callable[..., Any], manager: Any, lora_ref: Any) -> Any:
    from sglang.srt.runtime_context import get_memory

    if get_memory().radix_cache_backend != BACKEND:
        return load(manager, lora_ref)
    # The file may have been edited since the cache read it.
    portable = [namer.engine.config.portable for namer in _namers] or [is_portable(_settings())]
    digest = partial(portable_digest if any(portable) else folder_digest, manager.load_config)
    with _loras.loading(lora_ref.lora_id, lora_ref.lora_path, digest):
        result = load(manager, lora_ref)
    _applied.note(manager, lora_ref.lora_id)
    return result


def _note_tensors(manager: Any, lora_ref: Any, *arguments: Any, **options: Any) -> None:
    _loras.distrust(lora_ref.lora_id)


def _before_weight_update(*arguments: Any, **options: Any) -> None:
    for namer in _namers:
        namer.before_weight_update()


def _before_weight_check(updater: Any, recv_req: Any) -> None:
    if recv_req.action == "reset_tensors":  # it fills the weights with random numbers
        _before_weight_update()


def _before_memory_release(updater: Any, recv_req: Any) -> None:
    """Weights that are released without a backup come back as whatever the memory holds."""
    from sglang.srt.runtime_context import get_exec

    features = get_exec().features
    releases_weights = not recv_req.tags or "weights" in recv_req.tags
    if releases_weights and features.enable_memory_saver and not features.enable_weights_cpu_backup:
        _before_weight_update()
