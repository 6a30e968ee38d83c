"""What the rig builds differently for each of vLLM's releases."""

import contextlib
from unittest import mock

import torch
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.structured_output import StructuredOutputManager

from engines.vllm.builders import RELEASE


def one_kv_group(layers, blocks, block_size, head_size, window=None):
    shape = {"block_size": block_size, "num_kv_heads": 1, "head_size": head_size}
    shape["dtype"] = torch.bfloat16
    windowed = {} if window is None else {"sliding_window": window}
    if RELEASE >= (0, 35):
        manager = managers.SlidingWindowManager if windowed else managers.FullAttentionManager
        layer = manager.layer_config(interface.AttentionSpec(**shape), **windowed)
        group = interface.KVCacheGroup.from_layers(dict.fromkeys(layers, layer))
    else:
        spec = interface.SlidingWindowSpec if windowed else interface.FullAttentionSpec
        group = interface.KVCacheGroupSpec(list(layers), spec(**shape, **windowed))
    return interface.KVCacheConfig(blocks, [], [group])


def resolve_kv_layout(config):
    """As a worker does once it knows its attention back end."""
    if RELEASE >= (0, 32):
        config.cache_config.kv_cache_layout = "LBHNC"
    else:
        from vllm.v1.attention.backends.utils import set_kv_cache_layout

        set_kv_cache_layout("HND")


def new_scheduler(config, caches, block_size):
    hash_block_size = [block_size] if RELEASE >= (0, 20) else []
    with _media_budget_without_a_processor():
        return config.scheduler_config.get_scheduler_cls()(
            config, caches, StructuredOutputManager(config), block_size, *hash_block_size
        )


def _media_budget_without_a_processor():
    """The transformers of vLLM 0.20 has no image processor for the model without torchvision."""
    if RELEASE != (0, 20):
        return contextlib.nullcontext()
    measure = "vllm.multimodal.encoder_budget.get_mm_max_toks_per_item"
    return mock.patch(measure, return_value={"image": 64})


def runner_output(request_ids, sampled, transfers=None):
    fields = {"sampled_token_ids": sampled, "kv_connector_output": transfers}
    if RELEASE < (0, 34):
        fields["req_id_to_index"] = {name: index for index, name in enumerate(request_ids)}
    return ModelRunnerOutput(request_ids, **fields)


def post_forward(driver, plan):
    return driver.post_forward(plan.finished_req_ids if RELEASE >= (0, 32) else plan)
