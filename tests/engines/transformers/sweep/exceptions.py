"""What some architectures need besides a recipe, by model type."""


def _within(section, changes):
    return {f"{section}.{name}": value for name, value in changes.items()}


_HEAD = {"head_dim": 16}
_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_IMAGE_WORDS = {"vocabulary_map": {"<image>": 500, "<|extra_200|>": 501}}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_MROPE = {"rope_parameters": _ROPE | {"mrope_section": [2, 3, 3]}}
_COMPASS = {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}}
_INDEXER = _HEAD | {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
_ONE_CODEBOOK = {"num_codebooks": 1, "audio_channels": 1}
_VISION_START = {"vision_start_token_id": 499}
_SIGLIP = {"model_type": "siglip_vision_model", "hidden_size": 48, "num_hidden_layers": 1}

# For a config class whose defaults make no config.
ARGUMENTS = {
    "gemma4_assistant": {
        "text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    },
    "nougat": {"encoder": {"model_type": "donut-swin"}, "decoder": {"model_type": "mbart"}},
}

# For a shrunk config. A dot leads into a section.
CHANGES = {
    "apertus1p5": {
        "audio_config.codebook_dim": 64,
        "audio_config.codebook_size": 16,
        "audio_token_offset": 480,
        "image_token_offset": 464,
        "vision_config.codebook_size": 16,
    },
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "chameleon": _IMAGE_WORDS,
    "cohere_compass": _within("text_config", _COMPASS),
    "cohere_compass_text": _COMPASS,
    "dbrx": {"attn_config.rope_theta": 10000.0, "attn_config.clip_qkv": 8.0},
    "deepseek_ocr2": _within("text_config", _EXPERTS | {"mlp_layer_types": ["dense", "sparse"]}),
    "deepseek_v2": _EXPERTS,
    "diffusion_gemma": _within(
        "text_config", {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    ),
    "dots1": _EXPERTS,
    "dots3_note": {
        "audio_config.adapter_input_size": 64,
        "audio_config.adapter_out_dim": 64,
        "vision_config.adapter_in_dim": 64,
        "vision_config.adapter_out_dim": 64,
    },
    "emu3": _IMAGE_WORDS,
    "fast_vlm": {"vision_config": _SIGLIP},  # its own tower needs timm
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 64},
    "glm46v": _within("text_config", _MROPE),
    "glm4v": _within("text_config", _MROPE),
    "glmga": _within("text_config", _MROPE),
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD,
    "hunyuan_vl": _within("text_config", _HEAD | _MROPE),
    "inkling_mm_model": {"vision_config.n_layers": 4, "vision_config.patch_size": 2},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 2},
    "ministral": _HEAD,
    "musicgen_decoder": _ONE_CODEBOOK,
    "musicgen_melody_decoder": _ONE_CODEBOOK,
    "nemotron": {"num_key_value_heads": 4},
    "qwen2_5_omni_thinker": _VISION_START | _within("text_config", _MROPE),
    "qwen3_omni_moe": {"enable_audio_output": False} | _within("thinker_config", _VISION_START),
    "qwen3_omni_moe_thinker": _VISION_START,
    "qwen4_exp": _within("text_config", _INDEXER),
    "qwen4_exp_text": _INDEXER,
    "reformer": {"is_decoder": True, "axial_pos_embds_dim": [16, 48]},
    "rwkv": {"attention_hidden_size": 64},
    "step3p7": {"text_config.sliding_window": 16},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_headdim": 16},
}
