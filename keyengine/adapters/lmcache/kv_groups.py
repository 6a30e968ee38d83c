"""vLLM's KV cache groups: what each keeps, and which of them a connector can move.

LMCache's own reader takes every group of vLLM 0.35 for full attention, so it is not asked.
"""

from dataclasses import fields
from typing import Any

from keyengine.adapters.lmcache.grouping import Group, Kept, is_plain
from keyengine.adapters.vllm.releases import Release
from keyengine.errors import ConfigError

_FULL = {"FullAttentionManager", "FullAttentionSpec", "MLAAttentionSpec"}
_WINDOWED = {"SlidingWindowManager", "SlidingWindowSpec", "SlidingWindowMLASpec"}
_RECURRENT = {"MambaManager", "MambaSpec"}
# With these a window is not all that a hit needs, or is not cached at all.
_ODD_WINDOWS = ("extra_retained_tokens", "bounded_replay", "rebuilt_by_replay")
_UNGROUP = "for a sliding window try --disable-hybrid-kv-cache-manager or --disable-sliding-window"


def read_groups(vllm_config: Any, kv_cache_config: Any) -> tuple[Group, ...]:
    """Raises if the MP connector cannot move one of them."""
    if vllm_config.parallel_config.decode_context_parallel_size > 1:
        raise ConfigError(
            "the connector cannot move KV that decode context parallelism splits; set "
            "--decode-context-parallel-size to 1",
            reason="kv_groups",
        )
    plain = (Group("all", vllm_config.cache_config.block_size),)
    groups = tuple(map(_read_group, kv_cache_config.kv_cache_groups if kv_cache_config else ()))
    if not groups or is_plain(groups):
        return plain
    if Release.installed() < (0, 32):
        raise _refusal("vLLM shows a connector the blocks of such groups only from 0.32 on")
    if not all(group.enable_kv_transfer for group in kv_cache_config.kv_cache_groups):
        raise _refusal("vLLM keeps one of its groups from connectors")
    return groups


def refuse_partial_kv(vllm_config: Any, kv_cache_config: Any) -> None:
    """The in-process path stores a chunk from one list of blocks, so all must hold its KV."""
    if not is_plain(read_groups(vllm_config, kv_cache_config)):
        raise _refusal(
            "LMCache's in-process path needs one group that keeps every token, and only "
            "KeyEngineHybridConnector takes others"
        )


def specs_of(group: Any) -> dict[str, Any]:
    """By layer. Before 0.35 a group has one spec, which may hold those of its layers."""
    if Release.installed() >= (0, 35):
        return dict(group.kv_cache_specs)
    from vllm.v1.kv_cache_interface import UniformTypeKVCacheSpecs

    if isinstance(spec := group.kv_cache_spec, UniformTypeKVCacheSpecs):
        return dict(spec.kv_cache_specs)
    return dict.fromkeys(group.layer_names, spec)


def _read_group(group: Any) -> Group:
    layers = tuple(group.layer_names)
    if Release.installed() >= (0, 35):
        kept = _kept(group.manager_cls.__name__, group.manager_config.params)
        return Group(kept, group.block_size, layers)
    specs = specs_of(group).values() or [group.kv_cache_spec]
    [kept, *others] = {_kept(type(spec).__name__, spec) for spec in specs}
    if others:
        raise _refusal("the layers of one group keep different tokens")
    return Group(kept, group.kv_cache_spec.block_size, layers)


def _kept(kind: str, settings: Any) -> Kept:
    if kind in _FULL:
        return "all"
    if kind in _WINDOWED:
        if odd := _oddities(settings):
            raise _refusal(f"its window has {odd[0]}, so the window alone does not restore it")
        return int(settings.sliding_window)
    if kind not in _RECURRENT:
        raise _refusal(f"it has a group of {kind}, which neither keeps every token nor a window")
    if not _keeps_states(settings):
        raise ConfigError(
            "vLLM keeps this model's recurrent state at the ends of blocks only for its own prefix "
            "cache; set --enable-prefix-caching and, before vLLM 0.35, --mamba-cache-mode align",
            reason="kv_groups",
        )
    return "state"


def _oddities(window: Any) -> list[str]:
    """From 0.35 on these are a manager's parameters, and one that we do not know counts too."""
    stated = [field.name for field in fields(window) if getattr(window, field.name)]
    if Release.installed() >= (0, 35):
        return [name for name in stated if name != "sliding_window"]
    return [name for name in stated if name in _ODD_WINDOWS]


def _keeps_states(settings: Any) -> bool:
    if Release.installed() >= (0, 35):
        return bool(settings.enable_prefix_caching)
    return bool(settings.mamba_cache_mode == "align")


def _refusal(why: str) -> ConfigError:
    return ConfigError(
        f"the connector cannot move this model's KV cache: {why}; {_UNGROUP}", reason="kv_groups"
    )


def may_be_grouped(vllm_config: Any) -> bool:
    """Whether vLLM's hybrid KV manager would split these layers, were it on.

    While it is off vLLM has merged the groups, so the models' configs must tell.
    """
    speculation = vllm_config.speculative_config
    models = [vllm_config.model_config, speculation and speculation.draft_model_config]
    return any(_has_partial_layers(model.hf_text_config.to_dict()) for model in models if model)


def _has_partial_layers(settings: dict[str, Any]) -> bool:
    if kinds := settings.get("layer_types"):
        return len(set(kinds)) > 1 or "sliding_attention" in kinds
    return bool(settings.get("sliding_window") or settings.get("attention_chunk_size"))
