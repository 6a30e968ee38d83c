"""Writes two LoRAs with random weights for SmolVLM-256M, into the folders `a` and `b`."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

RANK = 8
LAYERS = 30
HIDDEN_SIZE = 576
VALUE_SIZE = 192


def write_lora(folder: Path, seed: int) -> None:
    folder.mkdir(exist_ok=True)
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    random = np.random.default_rng(seed)
    weights = {}
    for layer in range(LAYERS):
        module = f"base_model.model.model.text_model.layers.{layer}.self_attn.v_proj"
        for half, shape in {"A": (RANK, HIDDEN_SIZE), "B": (VALUE_SIZE, RANK)}.items():
            weights[f"{module}.lora_{half}.weight"] = random.normal(0, 0.1, shape).astype("float32")
    save_file(weights, folder / "adapter_model.safetensors")


if __name__ == "__main__":
    write_lora(Path("a"), seed=1)
    write_lora(Path("b"), seed=2)
