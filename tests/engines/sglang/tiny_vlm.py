"""A Qwen2.5-VL with random weights. SGLang's own code runs no small VLM that is published."""

import torch
import transformers

_MARKS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
START, END, IMAGE, VIDEO = range(49152, 49156)
IMAGE_TOKENS = 36  # for 168 by 168 pixels


def write_vlm(folder, tokenizer_of):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_of)
    tokenizer.add_tokens(_MARKS, special_tokens=True)
    assert tokenizer.convert_tokens_to_ids(_MARKS) == [START, END, IMAGE, VIDEO]
    transformers.Qwen2_5_VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(),
        tokenizer=tokenizer,
        video_processor=transformers.Qwen2VLVideoProcessor(),
    ).save_pretrained(folder)
    small = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.08}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
    text = {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    text |= {"vocab_size": 49216, "rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2}
    vision = {"depth": 2, "num_heads": 4, "out_hidden_size": 256, "fullatt_block_indexes": [1]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=small | text,
        vision_config=small | vision,
        vision_start_token_id=START,
        vision_end_token_id=END,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
    )
    torch.manual_seed(0)
    model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    model.to(torch.bfloat16).save_pretrained(folder)
    return str(folder)
