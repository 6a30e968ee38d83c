"""Runs a whole vLLM engine on a CPU: `python generate.py JOB.json`, which gains the answers."""

import json
import os
import sys
import time
from pathlib import Path

os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_OMP_THREADS_BIND="nobind")
sys.path.insert(0, str(Path(__file__).parents[3]))  # this tree, whichever is installed

from PIL import Image
from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig
from vllm.lora.request import LoRARequest

_QUESTION = (
    "<|im_start|>User:<image>What colour is this image? Answer with one word, the plain name of "
    "the colour, and say nothing else at all about what the image shows or seems to show."
    "<end_of_utterance>\nAssistant:"
)


class Blind:
    """The negative control: a producer that claims media and adapters, and binds neither."""

    name = "blind"
    covers = ("mm", "lora")

    def extra_keys(self, request):
        return []


def let_stock_lmcache_load():
    """Its connector brings numba in early, and the CPU worker's scan of all modules trips on it."""
    from llvmlite.binding import ffi

    find = type(ffi.lib).__getattr__
    type(ffi.lib).__getattr__ = lambda lib, name: {} if name == "__dict__" else find(lib, name)


def keep_experts_off_triton():
    """With LoRAs on, vLLM runs experts on Triton, which a CPU lacks. No LoRA here changes them."""
    from vllm.model_executor.layers.fused_moe import layer

    make = layer.FusedMoEConfig
    layer.FusedMoEConfig = lambda **settings: make(**settings | {"is_lora_enabled": False})


def forget(engine):
    """Empty vLLM's own cache, so that a hit is the connector's. Stores hold blocks for a while."""
    for _ in range(100):
        if engine.reset_prefix_cache():
            return
        engine.llm_engine.step()
        time.sleep(0.05)
    raise AssertionError("some blocks are never freed")


def main(job_file):
    job = json.loads(job_file.read_text())
    if job["transfer"]["kv_connector"] == "LMCacheMPConnector":
        let_stock_lmcache_load()
    if "lora_target_modules" in job["engine"]:
        keep_experts_off_triton()
    engine = LLM(
        enforce_eager=True,
        max_model_len=1024,
        kv_cache_memory_bytes=128 << 20,
        kv_transfer_config=KVTransferConfig(kv_role="kv_both", **job["transfer"]),
        **{"dtype": "bfloat16", "block_size": 32, "enable_prefix_caching": False} | job["engine"],
    )
    sampling = SamplingParams(temperature=0, max_tokens=4, logprobs=5)
    job["answers"] = []
    for ask in job["asks"]:
        prompt = {"prompt": ask.get("text", _QUESTION)}
        if "tokens" in ask:
            prompt = {"prompt_token_ids": ask["tokens"], "cache_salt": ask.get("salt")}
        if job["engine"].get("enable_prefix_caching"):
            forget(engine)
        if "colour" in ask:
            prompt["multi_modal_data"] = {"image": Image.new("RGB", (64, 64), ask["colour"])}
        lora = LoRARequest(*ask["lora"]) if ask.get("lora") else None
        [done] = engine.generate(prompt, sampling, lora_request=lora, use_tqdm=False)
        best = done.outputs[0].logprobs[0]
        job["answers"].append(
            {
                "text": done.outputs[0].text.strip(" .").lower(),
                "tokens": list(done.outputs[0].token_ids),
                "hit": done.num_cached_tokens,
                "logprobs": {token: entry.logprob for token, entry in best.items()},
            }
        )
    job_file.write_text(json.dumps(job))
    engine.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
