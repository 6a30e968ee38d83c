"""The vLLM adapter's names for ordinary engine configs, on real `VllmConfig`s and requests."""

import contextlib
from unittest import mock

import torch
from vllm.config import LoRAConfig, ParallelConfig, SpeculativeConfig

from engines.vllm.builders import build_config, build_request, content_id, lora_request
from keyengine.adapters.vllm import VLLMAdapter
from release import names

VLM, DRAFT = "org/vlm", "org/draft"
_IDEFICS = {
    "architectures": ["Idefics3ForConditionalGeneration"],
    "model_type": "idefics3",
    "image_token_id": names.IMAGE_TOKEN,
    "pad_token_id": 0,
    "text_config": names.LLAMA,
}
_HUB = {names.MODEL: names.LLAMA, VLM: _IDEFICS, DRAFT: names.LLAMA | {"num_hidden_layers": 1}}


def _with_draft(method):
    config = build_config(names.MODEL)
    config.speculative_config = SpeculativeConfig(
        target_model_config=config.model_config,
        target_parallel_config=ParallelConfig(),
        num_speculative_tokens=2,
        method=method,
        model=DRAFT,
    )
    return config


def _on_a_gpu():
    config = build_config(names.MODEL)
    config.device_config.device_type = "cuda"  # this machine cannot be configured with it
    return config


def _from_a_folder():
    files = {"config.json": names.LLAMA, "model.safetensors": "weights"}
    return build_config(names.write_files("checkpoint", files))


def _built(model=names.MODEL, **how):
    return lambda: build_config(model, **how)


def _with_part(name, kind, model=names.MODEL, **settings):
    return lambda: build_config(model, parts={name: kind(**settings)})


_with_lora = _with_part("lora_config", LoRAConfig, VLM)
_tensor_parallel = _with_part(
    "parallel_config", ParallelConfig, tensor_parallel_size=2, distributed_executor_backend="mp"
)
# The config, and the target.
CASES = {
    "defaults": (_built(), "native"),
    "defaults on a GPU": (_on_a_gpu, "native"),
    "float16": (_built(dtype="float16"), "native"),
    "local checkpoint": (_from_a_folder, "native"),
    "fp8 KV": (_built(cache={"cache_dtype": "fp8"}), "native"),
    "processor options": (_built(VLM, mm_processor_kwargs={"do_resize": False}), "native"),
    "scaled rope": (_built(hf_overrides={"rope_parameters": names.YARN}), "native"),
    "hf_overrides": (_built(hf_overrides={"rms_norm_eps": 0.001}), "native"),
    "eagle draft": (lambda: _with_draft("eagle"), "native"),
    **{
        f"{name}, {target}": (build, target)
        for name, build in (("LoRA and media", _with_lora), ("tensor parallel", _tensor_parallel))
        for target in ("native", "lmcache-inprocess", "lmcache-mp")
    },
}


@contextlib.contextmanager
def fixed_host():
    """The CPU decides vLLM's attention kernel, and with it the order of the bytes in a block."""
    features = {"_is_amx_tile_supported": lambda: False, "_is_avx512_supported": lambda: True}
    with names.scratch_folder(), names.hub_cache(_HUB), mock.patch.multiple(torch.cpu, **features):
        yield


def observe(case):
    build, target = CASES[case]
    with fixed_host():
        lora = lora_request("sql", names.write_lora("sql"))
        config = build()
        with contextlib.closing(VLLMAdapter(config, target=target)) as adapter:
            engine = adapter.engine
            requests = names.requests(engine.config.chunk_size, content_id("cat"))
            if config.lora_config is None:
                del requests["LoRA"]
            if config.model_config.multimodal_config is None:
                del requests["image"]
            found = {}
            for kind, request in requests.items():
                built = build_request(request, lora=request.lora and lora)
                [keys] = adapter.track(built).start().writes
                found[kind] = engine.stored_names(keys, all_shards=True)
    return names.pin(engine.config, found)


def record():
    return {case: observe(case) for case in CASES}
