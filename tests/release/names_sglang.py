"""The SGLang adapter's names for ordinary server settings, on its real configs and requests."""

import json

import torch
from sglang.srt import runtime_context
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.mem_cache.allocator import TokenToKVPoolAllocator
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, ReqToTokenPool
from sglang.srt.server_args import ServerArgs, set_global_server_args_for_scheduler

from engines.sglang.builders import engine_request
from keyengine import KeyEngine
from keyengine.adapters.sglang import to_config, to_request
from release import names

PAGE, SIZE = 8, 64
VLM, DRAFT = "org/vlm", "org/draft"
CASES = {
    "defaults": {},
    "fp8 KV": {"kv_cache_dtype": "fp8_e4m3", "pool_dtype": torch.float8_e4m3fn},
    "multimodal": {"model": VLM, "mm_process_config": {"image": {"max_pixels": 4096}}},
    "scaled rope": {"overrides": {"rope_parameters": names.YARN | {"rope_theta": 10000.0}}},
    "host layout and weight version": {"hicache_mem_layout": "layer_first", "weight_version": "7"},
    "eagle draft": {
        "speculative_algorithm": "EAGLE",
        "speculative_draft_model_path": DRAFT,
        "speculative_draft_model_revision": names.COMMIT,
    },
}


def _config(model=names.MODEL, overrides=None, pool_dtype=torch.bfloat16, **arguments):
    args = ServerArgs(model_path="dummy", device="cpu", page_size=PAGE, **arguments)
    set_global_server_args_for_scheduler(args)
    with runtime_context.get_parallel().override(tp_rank=0, tp_size=1, pp_rank=0, pp_size=1):
        pool = MHATokenToKVPool(SIZE, PAGE, pool_dtype, 1, 16, 1, "cpu", False)
        allocator = TokenToKVPoolAllocator(SIZE, pool_dtype, "cpu", pool, False)
        rows = ReqToTokenPool(1, SIZE, "cpu", False)
        is_eagle = "speculative_algorithm" in arguments
        params = CacheInitParams(False, rows, allocator, PAGE, is_eagle=is_eagle)
        model_config = ModelConfig(model, model_override_args=json.dumps(overrides or {}))
        return to_config(model_config, params)


def observe(case):
    with names.hub_cache({names.MODEL: names.LLAMA, VLM: names.LLAVA, DRAFT: names.LLAMA}):
        engine = KeyEngine(_config(**CASES[case]))
    found = {}
    for kind, request in names.requests(PAGE).items():
        req, options = engine_request(request)
        found[kind] = engine.stored_names(engine.keys(to_request(req, **options)))
    return names.pin(engine.config, found)


def record():
    return {case: observe(case) for case in CASES}
