"""A worker's KV tensors, as LMCache's MP client registers them.

LMCache's own code makes the views, so the bytes are those of its connector. It is written for vLLM
up to 0.34, and is handed the groups in the shape that they had there.
"""

from types import SimpleNamespace
from typing import Any, NamedTuple

from msgspec.structs import replace

from keyengine.adapters.lmcache import stock
from keyengine.adapters.lmcache.grouping import Group, Grouping
from keyengine.adapters.lmcache.kv_groups import specs_of
from keyengine.adapters.vllm.releases import Release
from keyengine.errors import ConfigError

_NO_WINDOW = -1


class Views(NamedTuple):
    """The arguments of the client's `register_kv_caches`."""

    tensors: dict[str, Any]
    groups: list[Any]
    hints: Any


def views_of(
    vllm_config: Any, kv_cache_config: Any, grouping: Grouping, kv_caches: dict[str, Any]
) -> Views:
    hints = stock.vllm_layout_hints(vllm_config)
    if grouping.is_plain:
        whole = stock.create_engine_group_infos_from_vllm(None, kv_caches, hints)
        return Views(kv_caches, whole, hints)
    pairs = zip(kv_cache_config.kv_cache_groups, grouping.groups, strict=True)
    restated = [_restate(*pair) for pair in pairs]
    # 0.5.5 edits every layer of a group by one spec.
    layers = [layer for group in restated for layer in _by_layer(group)]
    to_edit = SimpleNamespace(kv_cache_groups=layers, has_mamba_layers=grouping.has_state)
    tensors = stock.apply_kv_cache_group_edits(to_edit, kv_caches, hints)
    to_read = SimpleNamespace(kv_cache_groups=restated)
    found = stock.create_engine_group_infos_from_vllm(to_read, tensors, hints)
    groups = [_described(info, grouping.groups[info.engine_group_id]) for info in found]
    return Views(tensors, groups, hints)


def check_objects(views: Views, grouping: Grouping, *, one_for_each_part: bool) -> None:
    """LMCache parts a group whose layers differ in shape, and numbers objects by first layer."""
    parts = [info.engine_group_id for info in views.groups]
    objects = {group: at for at, members in enumerate(grouping.objects) for group in members}
    numbers = [objects.get(group, 0) for group in parts]
    if not one_for_each_part:
        numbers = list(dict.fromkeys(numbers))
    if numbers != list(range(len(grouping.objects) or 1)):
        raise ConfigError(
            f"LMCache would store this worker's KV groups in the parts {parts}, which the config "
            "does not describe; use the transfer mode lmcache_driven with a server that packs all "
            "groups, or --disable-hybrid-kv-cache-manager",
            reason="kv_groups",
        )


def check_same_memory(views: Views, kv_caches: dict[str, Any]) -> None:
    """On a CPU, `lmcache_driven` moves the registered views to shared memory, and only them."""
    for layer, view in views.tensors.items():
        if _address(view) != _address(kv_caches[layer]):
            raise _unshared(layer)


def check_states_are_dense(views: Views, grouping: Grouping) -> None:
    """On a CPU, `lmcache_driven` takes no padded pages, and vLLM pads a state to attention's."""
    for group in grouping.groups:
        for layer in group.layers if group.keeps == "state" else ():
            view = _first_tensor(views.tensors[layer])
            if view.is_cpu and not view.is_contiguous():
                raise _unshared(layer)


def _unshared(layer: str) -> ConfigError:
    return ConfigError(
        f"the MP server cannot map the memory in which vLLM computes {layer}; set "
        "lmcache.mp.mp_transfer_mode to engine_driven",
        reason="kv_groups",
    )


def _address(cache: Any) -> int:
    return int(_first_tensor(cache).untyped_storage().data_ptr())


def _first_tensor(cache: Any) -> Any:
    return cache[0] if isinstance(cache, list | tuple) else cache


class _Spec:
    """A layer's spec, with what vLLM 0.35 moved to the manager of its group."""

    mamba_cache_mode = "align"

    def __init__(self, spec: Any, group: Group) -> None:
        self._spec = spec
        self._group = group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._spec, name)

    @property
    def kind(self) -> Any:
        from vllm.v1.kv_cache_interface import KVCacheSpecKind, MLAAttentionSpec

        is_mla = isinstance(self._spec, MLAAttentionSpec)
        if self._group.keeps == "state":
            return KVCacheSpecKind.MAMBA
        if self._group.keeps == "all":
            return KVCacheSpecKind.MLA_ATTENTION if is_mla else KVCacheSpecKind.FULL_ATTENTION
        return KVCacheSpecKind.SLIDING_WINDOW_MLA if is_mla else KVCacheSpecKind.SLIDING_WINDOW


def _restate(engine_group: Any, group: Group) -> Any:
    if Release.installed() < (0, 35):
        return engine_group
    specs = {layer: _Spec(spec, group) for layer, spec in specs_of(engine_group).items()}
    whole = SimpleNamespace(kv_cache_specs=specs, block_size=group.block_size)
    return SimpleNamespace(layer_names=list(specs), kv_cache_spec=whole)


def _by_layer(restated: Any) -> list[Any]:
    is_ours = isinstance(restated, SimpleNamespace)
    specs = restated.kv_cache_spec.kv_cache_specs if is_ours else specs_of(restated)
    return [SimpleNamespace(layer_names=[name], kv_cache_spec=spec) for name, spec in specs.items()]


def _described(info: Any, group: Group) -> Any:
    window = group.window or _NO_WINDOW
    return replace(info, sw_size_tokens=window, recurrent_state=group.keeps == "state")
