"""Real models, prompts and adapters for the transformers tests."""

import torch
import transformers
from PIL import Image

from keyengine.adapters.transformers import PrefixCache

VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Float32 sums in another order differ by about 1e-4. Another image's KV gives about 1 or more.
TOLERANCE = 2e-3
WITH_LOGITS = {
    "max_new_tokens": 2,
    "min_new_tokens": 2,
    "do_sample": False,
    "output_logits": True,
    "return_dict_in_generate": True,
}

torch.set_num_threads(1)


def engine_request(request):
    """The inputs of a generate call for a keyengine `Request` without embeddings."""
    ids = torch.tensor([request.tokens.tolist()], dtype=torch.int64)
    identity = {name: getattr(request, name) for name in ("mm", "lora", "cache_salt", "tags")}
    return transformers.BatchFeature(
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | identity
    )


def load(name):
    kind = "AutoModelForImageTextToText" if name == VLM else "AutoModelForCausalLM"
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)


def tiny_llm(seed=0, kind="Llama", **changes):
    """A real architecture with few, random weights."""
    settings = {
        "vocab_size": 128,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.3,
        "pad_token_id": 0,
    }
    torch.manual_seed(seed)
    config = getattr(transformers, f"{kind}Config")(**settings | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def text_inputs(tokens):
    ids = torch.tensor([list(tokens)])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


PROMPT = text_inputs(range(3, 33))


def square(colour, size=(64, 64)):
    return Image.new("RGB", size, colour)


def chat(processor, *parts, **options):
    """The processor's output for one user turn of texts and images."""
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts
    ]
    messages = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    images = [part for part in parts if not isinstance(part, str)]
    options = {"do_image_splitting": False} | options if images else options
    return processor(text=text, images=images or None, return_tensors="pt", **options)


def save_adapter(base, folder, seed, **settings):
    """Save a LoRA with random weights, and leave `base` as it was."""
    import peft

    torch.manual_seed(seed)
    defaults = {"r": 4, "target_modules": ["k_proj", "v_proj"], "task_type": "CAUSAL_LM"}
    config = peft.LoraConfig(init_lora_weights=False, **defaults | settings)
    adapted = peft.get_peft_model(base, config)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    adapted.unload().eval()
    return folder


def drift(output, cold):
    """The largest difference between the logits of two runs, over all steps."""
    return max((a - b).abs().max().item() for a, b in zip(output.logits, cold.logits, strict=True))


def checked(cache, model, inputs, cold=None, **identity):
    """Generate through the cache, compare with a cold run, and give the tokens that hit."""
    cold = cold or model.generate(**inputs, **WITH_LOGITS)
    result = cache.generate(inputs, **WITH_LOGITS, **identity)
    assert result.bypass is None
    assert drift(result.output, cold) < TOLERANCE, "the logits differ from a cold run's"
    assert result.output.sequences.tolist() == cold.sequences.tolist()
    return result.hit_tokens


def cache_of(model, store, /, **settings):
    return PrefixCache(model, store, {"chunk_size": 8} | settings)


def hits(cache, model, inputs=PROMPT):
    return [checked(cache, model, inputs) for _ in range(2)]


def bypass_of(cache, model, **options):
    """Generate through the cache, and give the reason for which the call ran cold."""
    result = cache.generate(PROMPT, **WITH_LOGITS, **options)
    assert drift(result.output, model.generate(**PROMPT, **WITH_LOGITS, **options)) < TOLERANCE
    return result.bypass


class Blind:
    """Switches identity off: it answers for every field, and binds none."""

    name = "blind"
    covers = ("mm", "lora", "cache_salt", "prompt_embeds")

    def extra_keys(self, request):
        return []
