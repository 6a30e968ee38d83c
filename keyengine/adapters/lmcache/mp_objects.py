"""The objects that an MP server makes of a chunk with several KV groups, and their names.

| transfer mode                                  | objects of a chunk                     |
| `engine_driven`                                | one for each group                     |
| `lmcache_driven`                               | one, which packs all groups            |
| `lmcache_driven`, `--separate-object-groups`   | one for each kind and length of window |

All are numbered from 0 under the same name, so the layout must say which is meant.
"""

import hashlib
import os
from collections.abc import Sequence
from typing import Any

from keyengine.adapters.common.spelling import those_set
from keyengine.adapters.lmcache import stock, trials
from keyengine.adapters.lmcache.grouping import Group, Grouping, is_plain
from keyengine.adapters.lmcache.kv_groups import specs_of
from keyengine.adapters.lmcache.uses import Part
from keyengine.adapters.vllm.options import Options
from keyengine.adapters.vllm.releases import Release
from keyengine.errors import ConfigError
from keyengine.legacy.layer_order import GROUPING

SEPARATE_FLAG = "--separate-object-groups"
ENGINE_DRIVEN = "engine_driven"


def transfer_mode(vllm_config: Any) -> str:
    """As LMCache's worker resolves it: the option, then the variable, then the device."""
    option = vllm_config.kv_transfer_config.get_from_extra_config
    stated = option("lmcache.mp.mp_transfer_mode", os.environ.get("LMCACHE_MP_TRANSFER_MODE"))
    mode = str(stated or "auto").lower()
    if mode != "auto":
        return mode
    device_type = vllm_config.device_config.device_type
    if not stock.release().asks_device_for_transfer_mode:
        return "lmcache_driven" if device_type == "cuda" else ENGINE_DRIVEN
    device = stock.get_device_spec(device_type)
    return ENGINE_DRIVEN if device is None else str(device.default_mp_transfer_mode().value)


def grouping_of(vllm_config: Any, groups: tuple[Group, ...], chunk_size: int) -> Grouping:
    """Raises if the server would have to store a state that vLLM does not keep."""
    if is_plain(groups):
        return Grouping(groups, chunk_size)
    trials.require(Part.GROUPS)
    objects: tuple[tuple[int, ...], ...] = ()
    if transfer_mode(vllm_config) == ENGINE_DRIVEN:
        if len(groups) > 1 and not stock.release().drives_groups_from_the_engine:
            raise stock.release().lacks(
                f"the transfer mode {ENGINE_DRIVEN} for several KV groups",
                "set lmcache.mp.mp_transfer_mode to lmcache_driven, try "
                "--disable-hybrid-kv-cache-manager for a sliding window",
            )
        if len(groups) > 1:
            objects = tuple((number,) for number in range(len(groups)))
    elif Options.read(vllm_config).separate_object_groups:
        objects = by_window(groups, chunk_size)
    speculates = vllm_config.speculative_config is not None
    grouping = Grouping(groups, chunk_size, objects, speculates)
    if grouping.has_state and not objects:
        _refuse_long_steps(vllm_config.scheduler_config, groups)
    return grouping


def by_window(groups: Sequence[Group], chunk_size: int) -> tuple[tuple[int, ...], ...]:
    objects: dict[tuple[bool, int], list[int]] = {}
    for number, group in enumerate(groups):
        chunks = -(-(group.window or 0) // chunk_size)
        objects.setdefault((group.keeps == "state", chunks), []).append(number)
    return tuple(map(tuple, objects.values()))


def _refuse_long_steps(scheduling: Any, groups: Sequence[Group]) -> None:
    block_size = min(group.block_size for group in groups if group.keeps == "state")
    limits = (scheduling.max_num_batched_tokens, scheduling.long_prefill_token_threshold)
    if min(filter(None, limits)) >= 2 * block_size:
        raise ConfigError(
            "the MP server packs a recurrent state into every chunk, and vLLM keeps one only where "
            f"a step ends; set --long-prefill-token-threshold to {block_size}, or start the server "
            f"with {SEPARATE_FLAG} and set keyengine.separate_object_groups. Entries that "
            "LMCache's own connector stored with longer steps may lack their state: use phase "
            "'native', and migrate without --log",
            reason="kv_groups",
        )


def settings_of(vllm_config: Any, kv_cache_config: Any, grouping: Grouping) -> dict[str, Any]:
    """What the groups decide of the keyengine config. Nothing, for one that keeps every token."""
    if grouping.is_plain:
        return {}
    description = those_set(
        keeps=",".join(str(group.keeps) for group in grouping.groups),
        block_sizes=[group.block_size for group in grouping.groups],
        transfer_mode=transfer_mode(vllm_config),
        objects=",".join("+".join(map(str, members)) for members in grouping.objects),
        layers=_arrangement(vllm_config, kv_cache_config),
        kernel=grouping.has_state and _kernel_choice(vllm_config),
    )
    return {
        "layout": {GROUPING: description},
        "kv_groups": len(grouping.objects) or 1,
        **those_set(kv_group_keeps=grouping.kept_by_objects()),
    }


def _arrangement(vllm_config: Any, kv_cache_config: Any) -> str:
    """Which layers each group has, in what order, and how large their pages are."""
    if vllm_config.parallel_config.pipeline_parallel_size > 1:
        # Each process sees the layers of one stage, and all must give one name.
        return f"as in vLLM {_release_name()}"
    specs = [specs_of(group) for group in kv_cache_config.kv_cache_groups]
    pages = [(list(layers), next(iter(layers.values())).page_size_bytes) for layers in specs]
    order = [list(tensor.layers) for tensor in kv_cache_config.kv_cache_tensors]
    return hashlib.sha256(repr((pages, order)).encode()).hexdigest()[:16]


def _kernel_choice(vllm_config: Any) -> str | None:
    """Beside a state, attention's pages are copied in the smaller blocks of its kernel.

    Only the workers know the kernel, so this names what picks it. A CPU's is in the layout already.
    """
    from vllm.platforms import current_platform

    if vllm_config.device_config.device_type == "cpu":
        return None
    backend = vllm_config.attention_config.backend
    capability = current_platform.get_device_capability()
    generation = capability and capability.major
    name = "auto" if backend is None else backend.name
    return f"{name}, device generation {generation}, vLLM {_release_name()}"


def _release_name() -> str:
    return ".".join(map(str, Release.installed()))
