"""The server arguments that depart from SGLang's defaults, spelled so that equal ones are equal."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from keyengine.adapters.common.revision import content_digest, draft_weights, fingerprint

# These read the weights that the model's name stands for, and keep them as they are.
_PLAIN_LOAD_FORMATS = frozenset(
    {
        *("auto", "fastsafetensors", "gguf", "instanttensor", "layered", "mistral", "npcache"),
        *("presharded", "pt", "remote", "remote_instance", "runai_streamer", "safetensors"),
        "sharded_state",
    }
)
_LOADER_TUNING = frozenset(
    {
        *("concurrency", "distributed", "enable_gds", "enable_multithread_load"),
        *("hash_num_threads", "max_file_bytes", "max_inflight_bytes", "memory_limit"),
        *("num_threads", "verify_on_load", "presharded_path", "draft_presharded_path"),
    }
)
# SGLang fills these in by the GPU, or by arguments that are in no key. Each counts by its result,
# unless that is the usual one.
_USUAL_RESULTS: dict[str, object] = {
    "disable_hybrid_swa_memory": False,
    "dsv4_attn_backend": "flashmla",
    "enable_decoder_swa_bounded_replay": True,
    "mamba_ssm_dtype": None,
    "prefill_kv_cache_dequant_dtype": "nvfp4",
}


def resolved(name: str) -> Any:
    """The argument after SGLang has filled in what the operator left open."""
    from sglang.srt.arg_groups.overrides import resolution_result
    from sglang.srt.runtime_context import get_server_args

    return resolution_result(get_server_args(), name)


def departing_arguments() -> dict[str, object]:
    """Those that the operator set, and those in which SGLang made an unusual choice."""
    from sglang.srt.runtime_context import get_server_args

    arguments = get_server_args()
    departing = {name: value for name, value in vars(arguments).items() if _is_added(name, value)}
    for field in msgspec.structs.fields(arguments):
        has_factory = field.default_factory is not msgspec.NODEFAULT
        default = field.default_factory() if has_factory else field.default
        if getattr(arguments, field.name) == default and field.name not in _USUAL_RESULTS:
            continue
        value = resolved(field.name)
        if value in (default, _USUAL_RESULTS.get(field.name, default)):
            continue
        if field.name in _SPELLINGS:
            value = _SPELLINGS[field.name](value) if value else None
            if not value:
                continue
        departing[field.name] = value
    return departing


def _is_added(name: str, value: object) -> bool:
    """A plugin's attribute. SGLang's own bookkeeping is private."""
    return not name.startswith("_") and value is not None


def unless_plain(load_format: str) -> str | None:
    return None if load_format in _PLAIN_LOAD_FORMATS else load_format


def _table(text: Any) -> Any:
    return json.loads(text) if isinstance(text, str) else text


def _content(path: str) -> str:
    return content_digest(Path(path.strip()))


def _config_file(path: str) -> str:
    """A relative path names a file of the checkpoint, which its revision covers."""
    return _content(path) if Path(path.strip()).is_absolute() else path


def _loader_choices(text: Any) -> dict[str, Any]:
    return {name: value for name, value in _table(text).items() if name not in _LOADER_TUNING}


def _lora_targets(names: Any) -> list[str] | None:
    from sglang.srt.lora.lora_config import get_normalized_target_modules

    return None if "all" in names else sorted(get_normalized_target_modules(names))


# Each gives something false for a value that changes nothing.
_SPELLINGS: dict[str, Callable[[Any], object]] = {
    "decrypted_config_file": _config_file,
    "decrypted_draft_config_file": _config_file,
    "hisparse_config": lambda text: _table(text).get("top_k"),
    # A folder of experts can hold hundreds of gigabytes.
    "kt_weight_path": lambda path: fingerprint(Path(path)),
    "lora_target_modules": _lora_targets,
    "model_impl": lambda name: name != "sglang" and name,  # which is what "auto" prefers
    "model_loader_extra_config": _loader_choices,
    "modelopt_checkpoint_restore_path": _content,
    "rl_quant_profile": _content,
    "speculative_draft_load_format": unless_plain,
    "training_free_loop": _table,
    "uno_lora_path": draft_weights,
}
