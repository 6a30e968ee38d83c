"""The names under which `PrefixCache` stores a small real model's KV."""

import torch
import transformers

from engines.transformers.builders import text_inputs, tiny_llm
from keyengine.adapters.transformers import PrefixCache
from keyengine.stores import open_store
from release import names

SETTINGS = {"chunk_size": 8}


def _filled(model):
    """Small fractions that each dtype holds exactly, in the computed buffers too."""
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if tensor.is_floating_point():
                steps = (torch.arange(tensor.numel()) * 7 + sum(name.encode())) % 31
                tensor.copy_((steps - 15).reshape(tensor.shape) / 64)
    return model.eval()


def _with_lora():
    import peft

    config = peft.LoraConfig(r=4, target_modules=["k_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(tiny_llm(), config)


def _vlm():
    """An image of 8 by 8 pixels fills four tokens."""
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 8,
        "patch_size": 2,
    }
    config = transformers.Idefics3Config(
        vision_config=vision,
        text_config=tiny_llm().config.to_dict(),
        image_token_id=names.IMAGE_TOKEN,
        pad_token_id=0,
        scale_factor=2,
    )
    return transformers.Idefics3ForConditionalGeneration(config)


# The model, and what the caller states.
CASES = {
    "defaults": (tiny_llm, {}),
    "bfloat16": (lambda: tiny_llm().to(torch.bfloat16), {}),
    "stated revision": (tiny_llm, {"model": names.MODEL, "revision": "v1"}),
    "scaled rope": (lambda: tiny_llm(rope_parameters={"rope_type": "linear", "factor": 2.0}), {}),
    "LoRA": (_with_lora, {}),
    "multimodal": (_vlm, {}),
}


def observe(case):
    build, stated = CASES[case]
    model, requests = _filled(build()), names.requests(SETTINGS["chunk_size"])
    text = text_inputs(requests["text"].tokens)
    calls = {"text": text, "salted": text | {"cache_salt": "acme"}}
    if hasattr(model.config, "vision_config"):
        pixels = torch.arange(192.0).reshape(1, 1, 3, 8, 8) / 256
        calls["image"] = text_inputs(requests["image"].tokens) | {"pixel_values": pixels}
    found = {}
    for kind, inputs in calls.items():
        with names.scratch_folder() as folder, open_store(folder) as store:
            cache = PrefixCache(model, store, SETTINGS | stated)
            assert cache.generate(inputs, max_new_tokens=1, do_sample=False).bypass is None
            found[kind] = sorted(entry.name for entry, _ in store.scan())
    return names.pin(cache.engine.config, found)


def record():
    return {case: observe(case) for case in CASES}
