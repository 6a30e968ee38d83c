"""LoRAs for SmolLM2-135M, with random weights."""

import json

import torch
from safetensors.torch import save_file

RANK = 8
ATTENTION = {
    "self_attn.q_proj": (576, 576),
    "self_attn.k_proj": (576, 192),
    "self_attn.v_proj": (576, 192),
}
WITH_MLP = ATTENTION | {"mlp.down_proj": (1536, 576)}


def write_weights(file, seed, modules=ATTENTION, layers=30):
    random = torch.Generator().manual_seed(seed)
    weights = {}
    for layer in range(layers):
        for module, (inputs, outputs) in modules.items():
            name = f"base_model.model.model.layers.{layer}.{module}"
            weights[f"{name}.lora_A.weight"] = torch.randn(RANK, inputs, generator=random) * 0.1
            weights[f"{name}.lora_B.weight"] = torch.randn(outputs, RANK, generator=random) * 0.1
    save_file(weights, file)


def write_lora(folder, seed, modules=ATTENTION, targets=None, layers=30):
    folder.mkdir(exist_ok=True)
    targets = targets or [module.partition(".")[2] for module in modules]
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    write_weights(folder / "adapter_model.safetensors", seed, modules, layers)
    return str(folder)
