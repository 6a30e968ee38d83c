"""Real vLLM objects, for every supported release: `from engines.vllm.builders import ...`."""

import hashlib
import inspect
import itertools
import json
import re
from pathlib import Path

import torch
import vllm
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    KVTransferConfig,
    ModelConfig,
    SchedulerConfig,
    VllmConfig,
)
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request as VLLMRequest

RELEASE = tuple(map(int, re.findall("[0-9]+", vllm.__version__)[:2]))
HAS_EMBEDS_MASK = "prompt_is_token_ids" in inspect.signature(VLLMRequest).parameters
VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGE_TOKEN = 49190

_numbers = itertools.count(1)
torch.set_num_threads(1)


def content_id(content):
    """An identifier in the form that this release gives to hashed media."""
    return "content:" * (RELEASE >= (0, 35)) + hashlib.sha256(content.encode()).hexdigest()


def write_adapter(folder, weights):
    """A PEFT folder whose weights file holds the text `weights`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "peft_type": "LORA"}))
    (folder / "adapter_model.safetensors").write_text(weights)
    return folder


def lora_request(name, folder, slot=None):
    return LoRARequest(name, slot or next(_numbers), str(folder))


def to_feature(item, modality="image"):
    return MultiModalFeatureSpec(
        data=MultiModalKwargsItem.dummy(),
        modality=modality,
        identifier=item.legacy_identifier or item.identifier,
        mm_position=PlaceholderRange(item.offset, item.length),
        mm_hash=item.identifier,
    )


def build_request(
    request, *, lora=None, embeds=None, is_token_ids=None, max_tokens=1, modality="image", **more
):
    """The vLLM request for a keyengine `Request`.

    A digest cannot be turned back into what it names. So pass `lora` (see `lora_request`) for an
    adapter with files, and `embeds` and `is_token_ids` for embeddings. `more` goes to vLLM.
    """
    assert not request.extra, "a vLLM request has no place for plugin fields"
    assert request.prompt_embeds is None or embeds is not None, "pass the embeddings themselves"
    if lora is None and request.lora is not None:
        assert request.lora.digest is None and not request.lora.start, "pass lora="
        lora = lora_request(request.lora.name, "/no/such/adapter")
    params = {f"lmcache.tag.{name}": value for name, value in request.tags.items()}
    params |= request.request_configs
    tokens = request.tokens.tolist()
    if is_token_ids is not None:
        more["prompt_is_token_ids"] = list(is_token_ids)
    elif embeds is not None:
        assert not any(tokens), "vLLM holds 0 where an embedding stands"
        tokens = None
    sampling = SamplingParams(
        max_tokens=max_tokens,
        ignore_eos=True,
        extra_args={"kv_transfer_params": params} if params else None,
        **more.pop("sampling", {}),
    )
    return VLLMRequest(
        request_id=more.pop("request_id", None) or f"request-{next(_numbers)}",
        prompt_token_ids=tokens,
        sampling_params=sampling,
        pooling_params=None,
        prompt_embeds=embeds,
        mm_features=[to_feature(item, modality) for item in request.mm],
        lora_request=lora,
        cache_salt=request.cache_salt,
        **more,
    )


def build_config(
    model=VLM, *, options=None, transfer=None, cache=None, scheduler=None, parts=None, **of_model
):
    """A `VllmConfig` for a CPU. `options` is `kv_connector_extra_config`."""
    of_model = {"dtype": "bfloat16", "max_model_len": 2048} | of_model
    model_config = ModelConfig(model=str(model), **of_model)
    transfer = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"} | (transfer or {})
    limits = {"max_num_batched_tokens": 2048, "max_num_seqs": 64, "async_scheduling": False}
    return VllmConfig(
        model_config=model_config,
        device_config=DeviceConfig("cpu"),
        cache_config=CacheConfig(**{"block_size": 16} | (cache or {})),
        scheduler_config=SchedulerConfig(
            max_model_len=model_config.max_model_len,
            is_encoder_decoder=False,
            **limits | (scheduler or {}),
        ),
        kv_transfer_config=KVTransferConfig(**transfer, kv_connector_extra_config=options or {})
        if transfer["kv_connector"]
        else None,
        **(parts or {}),
    )
