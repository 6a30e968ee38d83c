"""How a vLLM engine stores KV: its format, and the order of its bytes.

A worker rewrites its own config as it loads the model, and the scheduler's may stay as it was. So
each value here is the result, found in a way that gives both processes the same.
"""

import os
from typing import Any

from keyengine.adapters.common.spelling import those_set
from keyengine.adapters.vllm.kv_specs import layer_specs, mla_formats
from keyengine.adapters.vllm.releases import Release
from keyengine.adapters.vllm.settings import Departures
from keyengine.errors import ConfigError

_UNQUANTIZED = ("auto", "float16", "bfloat16")
_PLAIN_CPU_KERNELS = ("vec", "vec16")
# These put a block's keys before its values, where the others put each key beside its value.
_TWO_PLANES = {"B12X", "ROCM_SEGMENTED_ATTN"}


class Storage:
    def __init__(self, vllm_config: Any, kv_cache_config: Any, departures: Departures) -> None:
        from vllm.platforms import current_platform
        from vllm.utils.torch_utils import get_kv_cache_torch_dtype

        self._config = vllm_config
        self._model = vllm_config.model_config
        self._cache = vllm_config.cache_config
        self._platform = current_platform
        self._departures = departures
        self._specs = layer_specs(kv_cache_config)
        self._mla_formats = mla_formats(kv_cache_config)
        self._format = self._resolve_format()
        self.is_quantized = self._format not in _UNQUANTIZED
        self.dtype = str(get_kv_cache_torch_dtype(self._format, self._model.dtype))

    def namespace(self) -> dict[str, Any]:
        calculates_scales = getattr(self._cache, "calculate_kv_scales", False)
        if calculates_scales and self.is_quantized and not self._checkpoint_quantizes_kv():
            raise ConfigError(
                "with --calculate-kv-scales each engine measures scales of its own, and they are "
                "not stored with the KV; remove the flag, or use a checkpoint that has scales",
                reason="refused_setting",
            )
        has_fp8 = "fp8" in self._format or self._is_sparse()  # a sparse indexer's keys are fp8
        return those_set(
            dtype=str(self._model.dtype) != self.dtype and str(self._model.dtype),
            kv_format=self.is_quantized and {"fp8": "fp8_e4m3"}.get(self._format, self._format),
            kv_format_skips=getattr(self._cache, "kv_cache_dtype_skip_layers", None),
            kv_scales_calculated=calculates_scales and not self.is_quantized,
            fp8_encoding=has_fp8 and self._has_fnuz_fp8() and "fnuz",
            state_dtypes=self._has_state() and self._state_dtypes(),
            state_options=self._has_state() and self._departures.behind("namespace.state_options"),
        )

    def layout(self) -> dict[str, Any]:
        parallel = self._config.parallel_config
        device = self._config.device_config.device_type
        split = {
            "pipeline": parallel.pipeline_parallel_size,
            "decode_context": getattr(parallel, "decode_context_parallel_size", 1),
            "prefill_context": getattr(parallel, "prefill_context_parallel_size", 1),
            "interleave": getattr(parallel, "cp_kv_cache_interleave_size", 1),
        }
        conv_state = self._departures.variables.get("VLLM_SSM_CONV_STATE_LAYOUT")
        return those_set(
            device=device,
            kv_layout=self._axes(),
            # A CPU block has no token axis, so its size decides the order of the bytes.
            block_size=device == "cpu" and self._cache.block_size,
            cpu_kernel=device == "cpu" and self._packing_cpu_kernel(),
            packed_keys=self._rocm_packs_keys(),
            interleaved_values=self._rocm_packs_keys() and self._fuses_kv_writes(),
            two_planes=not _TWO_PLANES.isdisjoint(self._named_backends()),
            tiled_blocks=device != "cpu" and self._is_tiled() and self._block_sizes(),
            device_generation=self._varies_by_device() and self._device_generation(),
            no_mla=self._is_mla_model() and not self._uses_mla(),
            sparse_kernel=self._unresolved_sparse_kernel(),
            conv_state=self._has_state() and conv_state != "SD" and conv_state,
            parallel={name: size for name, size in split.items() if size > 1},
            layer_partition=split["pipeline"] > 1 and os.environ.get("VLLM_PP_LAYER_PARTITION"),
        )

    def _resolve_format(self) -> str:
        stated = str(self._cache.cache_dtype)
        if quantized := self._mla_formats.difference(_UNQUANTIZED):
            # A draft or an indexer may have plain fp8 beside the model's packed format.
            return max(quantized, key=lambda name: (name.endswith("_mla"), name == stated, name))
        is_open = stated == "auto" or not Release.installed().stated_kv_format_wins
        return "fp8" if is_open and self._checkpoint_quantizes_kv() else stated

    def _checkpoint_quantizes_kv(self) -> bool:
        quantization = getattr(self._config, "quant_config", None)
        has_scheme = getattr(quantization, "kv_cache_scheme", None) is not None
        return has_scheme and not self._uses_mla()

    def _has_fnuz_fp8(self) -> bool:
        """Some AMD GPUs give the same bits other values, and ROCm calls its devices "cuda" too."""
        return bool(self._platform.is_fp8_fnuz() or "fnuz" in str(self._platform.fp8_dtype()))

    def _is_mla_model(self) -> bool:
        return bool(getattr(self._model, "is_deepseek_mla", False))

    def _uses_mla(self) -> bool:
        """A worker may turn MLA off in its own environment."""
        if self._specs:
            return bool(self._mla_formats)
        return bool(getattr(self._model, "use_mla", False))

    def _is_sparse(self) -> bool:
        text = self._model.hf_text_config
        return any(getattr(text, name, None) for name in ("index_topk", "dsa_config"))

    def _unresolved_sparse_kernel(self) -> str | None:
        """With no specs to show which format the kernel picked, name what picks the kernel."""
        if self._specs or not self._is_sparse() or self._format.endswith("_mla"):
            return None
        capability = self._platform.get_device_capability()
        generation = capability and capability.major
        if not self.is_quantized and generation != 12:  # only SM120 packs a format that is "auto"
            return None
        return f"{self._backend() or 'auto'}, device generation {generation}"

    def _backend(self) -> str | None:
        backend = self._departures.settings.get("attention_config.backend")
        return None if backend is None else str(backend.name)

    def _named_backends(self) -> set[str]:
        """The draft's layers are stored with the target's, so its back end counts too."""
        settings = self._departures.settings
        backends = [
            settings.get("attention_config.backend"),
            *settings.get("attention_config.backend_per_kind", {}).values(),
            getattr(self._config.speculative_config, "attention_backend", None),
        ]
        return {backend.name for backend in backends if backend is not None}

    def _is_tiled(self) -> bool:
        """Whether a token's bytes are spread over its block, whose size then orders them."""
        if self._varies_by_device() or self._rocm_packs_keys():
            return True
        if "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT" in self._departures.variables:
            return True
        # The sparse indexer tiles its keys, and only on ROCm has it a choice of sizes.
        is_size_chosen = getattr(self._cache, "user_specified_block_size", False)
        return bool(is_size_chosen and self._is_sparse() and self._platform.is_rocm())

    def _block_sizes(self) -> list[int]:
        sizes = {spec.block_size for spec in self._specs if hasattr(spec, "num_kv_heads")}
        return sorted(sizes or {self._cache.block_size})

    def _varies_by_device(self) -> bool:
        """Whether one name of a format stands for other bytes on another generation of GPU."""
        if self._format.startswith("turboquant"):
            return bool(self._platform.is_rocm())
        model_type = getattr(getattr(self._model, "hf_config", None), "model_type", None)
        return self._format.startswith("nvfp4") or model_type == "deepseek_v41"

    def _device_generation(self) -> str | None:
        capability = self._platform.get_device_capability()
        if capability is None:
            return None
        if self._platform.is_rocm():  # an MI300 and an MI355 have one major number
            return f"gfx{capability.major}.{capability.minor}"
        return f"sm{capability.major}"

    def _fuses_kv_writes(self) -> bool:
        passes = getattr(getattr(self._config, "compilation_config", None), "pass_config", None)
        return bool(getattr(passes, "fuse_qk_norm_rope_kvcache", False))

    def _rocm_packs_keys(self) -> bool:
        if "ROCM_ATTN" in self._named_backends():
            return True
        if self._backend() or not self._platform.is_rocm() or self._uses_mla():
            return False
        is_asked_for = "attention_config.use_prefill_decode_attention" in self._departures.settings
        return is_asked_for or Release.installed().rocm_packs_keys_by_default

    def _packing_cpu_kernel(self) -> str | None:
        """vLLM picks it by the host's instructions, and each but the plain ones tiles a block."""
        if not hasattr(self._model, "get_head_size"):
            return None
        from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

        head_size = self._model.get_head_size()
        try:
            kernel = str(_get_attn_isa(self._model.dtype, self._cache.block_size, head_size))
        except AttributeError as error:
            if error.name != "_is_amx_tile_supported":
                raise
            return None  # vLLM 0.18 on a later torch can schedule, but runs no attention on a CPU
        return None if kernel in _PLAIN_CPU_KERNELS else kernel

    def _axes(self) -> str | None:
        """Before 0.32 the result is not in the config."""
        stated = self._departures.variables.get("VLLM_KV_CACHE_LAYOUT")
        return getattr(self._cache, "kv_cache_layout", None if stated == "NHD" else stated)

    def _has_state(self) -> bool:
        kinds = ("is_hybrid", "is_attention_free")
        return any(getattr(self._model, kind, False) for kind in kinds)

    def _state_dtypes(self) -> dict[str, str]:
        """Those that are not what the checkpoint asks for."""
        text = self._model.hf_text_config
        own = str(self._model.dtype).removeprefix("torch.")
        conv = self._cache.mamba_cache_dtype.replace("auto", own)
        ssm = self._cache.mamba_ssm_cache_dtype.replace("auto", conv)
        stated = (
            getattr(text, name, None) for name in ("mamba_ssm_dtype", "mamba_ssm_cache_dtype")
        )
        asked = next(filter(None, stated), own)
        return those_set(conv=conv != own and conv, ssm=ssm != asked and ssm)
