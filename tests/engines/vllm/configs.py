"""Checkpoints and engine configs for the tests of the namespace."""

import copy
import dataclasses
import functools
import json
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from vllm.config import ParallelConfig, SpeculativeConfig

from engines.vllm.builders import LLM, build_config
from keyengine import KeyEngine
from keyengine.adapters.vllm import to_config

NAMED = {"model": "org/llm", "revision": "v1"}
DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "hidden_size": 64,
    "vocab_size": 1000,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 4096,
    "kv_lora_rank": 512,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "short_factor": [1.0] * 32,
    "long_factor": [2.0] * 32,
    "original_max_position_embeddings": 1024,
}


def namespace(model=LLM, settings=None, **how):
    return KeyEngine(to_config(build_config(model, **how), settings)).namespace_id


def checkpoint(folder, weight=0.0, **changes):
    folder.mkdir(exist_ok=True)
    settings = json.loads(Path(hf_hub_download(LLM, "config.json")).read_text())
    (folder / "config.json").write_text(json.dumps(settings | changes))
    save_file({"weight": torch.full([4], weight)}, folder / "model.safetensors")
    return folder


def write_model(folder, settings):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def speculating(target=LLM, **how):
    config = build_config(target)
    config.speculative_config = SpeculativeConfig(
        target_model_config=config.model_config,
        target_parallel_config=ParallelConfig(),
        **{"num_speculative_tokens": 2} | how,
    )
    return config


@functools.cache
def built_once(model):
    """Not to be changed: see `changed`."""
    return build_config(model)


def changed(config, **settings):
    """A copy with other values at those dotted paths, even ones that a CPU cannot start with."""
    config = copy.copy(config)
    for path, value in settings.items():
        *sections, name = path.split(".")
        holder = config
        for section in sections:
            inner = copy.copy(getattr(holder, section))
            object.__setattr__(holder, section, inner)
            holder = inner
        object.__setattr__(holder, name, value)
    return config


def has_setting(config, path):
    *sections, name = path.split(".")
    holder = functools.reduce(getattr, sections, config)
    return name in {field.name for field in dataclasses.fields(holder)}


def ids_of(config, settings=None, **how):
    """What two engines must agree on to share a cache."""
    resolved = to_config(config, settings, **how)
    return KeyEngine(resolved).namespace_id, json.dumps(resolved.layout, sort_keys=True)
