"""Runs a whole SGLang engine on a CPU: `python generate.py JOB.json`, which gains the answers.

SGLang spawns its scheduler, which imports this file again. So the stand-ins for CUDA are put in
place on import.
"""

import json
import sys
from pathlib import Path

import pytest
import sgl_kernel  # noqa: F401  before any model is imported
import sglang
import torch
from PIL import Image
from sglang.srt.managers.io_struct import GenerateReqInput


class NeverPinned(torch.overrides.TorchFunctionMode):
    """SGLang's LoRA layers pin host memory, which only a GPU's driver can do."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.Tensor.pin_memory:
            return arguments[0]
        options = {name: each for name, each in (options or {}).items() if name != "pin_memory"}
        return function(*arguments, **options)


if __name__ == "__mp_main__":
    from engines.sglang.server import replace_cuda

    replace_cuda(pytest.MonkeyPatch())
    NeverPinned().__enter__()


_SETTINGS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "disable_overlap_schedule": True,
    "max_total_tokens": 4096,
    "context_length": 2048,
    "enable_hierarchical_cache": True,
    "hicache_io_backend": "direct",
    "hicache_mem_layout": "layer_first",
    "hicache_storage_backend": "file",
    "hicache_storage_prefetch_policy": "wait_complete",
}


def flush(engine):
    """Waits for the pages that are still being written."""
    assert engine.loop.run_until_complete(engine.tokenizer_manager.flush_cache(60)).success


def processed(engine, tokens, images, positions):
    """The images as a caller sends them who ran the processor, with positions of their own."""
    pixels = engine.tokenizer_manager.processor.image_processor(images, return_tensors="pt")
    return dict(pixels) | {
        "format": "processor_output",
        "input_ids": torch.tensor([tokens]),
        "mrope_positions": torch.tensor([positions] * 3),
        "mrope_position_delta": torch.tensor([[positions[-1] + 1 - len(positions)]]),
    }


def answer(engine, ask):
    """Only the storage backend can give a hit, since the engine's own cache is emptied first."""
    flush(engine)
    images = [Image.new("RGB", (168, 168), colour) for colour in ask.pop("colours", ())]
    if "positions" in ask:
        images = [processed(engine, ask["input_ids"], images, ask.pop("positions"))]
    request = GenerateReqInput(
        sampling_params={"temperature": 0, "max_new_tokens": 1},
        image_data=images or None,
        return_logprob=True,
        top_logprobs_num=1000,
        **ask,
    )
    done = engine.loop.run_until_complete(anext(engine.tokenizer_manager.generate_request(request)))
    about = done["meta_info"]
    return {
        "hit": about["cached_tokens"],
        "length": about["prompt_tokens"],
        "logprobs": {token: logprob for logprob, token, _ in about["output_top_logprobs"][0]},
    }


def main(job_file):
    job = json.loads(job_file.read_text())
    backend = json.dumps({"prefetch_threshold": 1, "file_storage_path": job["store"]})
    settings = _SETTINGS | {"hicache_storage_backend_extra_config": backend} | job["engine"]
    engine = sglang.Engine(**settings)
    try:
        for name, path in job["later_loras"].items():
            assert engine.load_lora_adapter(name, path).success
        job["answers"] = {name: answer(engine, ask) for name, ask in job["asks"].items()}
        flush(engine)
    finally:
        engine.shutdown()
    job_file.write_text(json.dumps(job))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
