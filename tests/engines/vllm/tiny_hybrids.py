"""Hybrid models with random weights, small enough for a whole engine on a CPU."""

import json

import safetensors.torch
import torch
import transformers

HIDDEN, KV_WIDTH, VOCABULARY = 256, 128, 1024
_SMALL = {
    "num_hidden_layers": 4,
    "hidden_size": HIDDEN,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 2048,
    "initializer_range": 0.08,
}
_FULL = "full_attention"
_CONFIGS = {
    "gemma3": lambda: transformers.Gemma3TextConfig(
        **_SMALL, head_dim=64, sliding_window=64, layer_types=["sliding_attention"] * 3 + [_FULL]
    ),
    "lfm2": lambda: transformers.Lfm2Config(
        **_SMALL, conv_dim=HIDDEN, block_dim=HIDDEN, layer_types=["conv", _FULL] * 2
    ),
    "granite": lambda: transformers.GraniteMoeHybridConfig(
        **_SMALL,
        layer_types=["mamba", "attention"] * 2,
        num_local_experts=0,
        num_experts_per_tok=0,
        shared_intermediate_size=512,
        mamba_n_heads=8,
        mamba_d_head=64,
        mamba_d_state=16,
        mamba_chunk_size=128,
    ),
    "qwen3-next": lambda: transformers.Qwen3NextConfig(
        **_SMALL,
        head_dim=64,
        layer_types=["linear_attention", _FULL] * 2,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        linear_key_head_dim=64,
        linear_value_head_dim=64,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=128,
        shared_expert_intermediate_size=128,
    ),
}
NAMES = list(_CONFIGS)


def write_model(name, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(_CONFIGS[name](), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return str(folder)


def write_lora(folder, seed):
    """It changes the values of layer 3, which has full attention in each of these models."""
    folder.mkdir()
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    random = torch.Generator().manual_seed(seed)
    name = "base_model.model.model.layers.3.self_attn.v_proj"
    weights = {
        f"{name}.lora_A.weight": torch.randn(8, HIDDEN, generator=random) * 0.5,
        f"{name}.lora_B.weight": torch.randn(KV_WIDTH, 8, generator=random) * 0.5,
    }
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    return [folder.name, seed, str(folder)]
