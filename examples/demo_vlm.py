"""Asks SmolVLM for the colour of a red and of a blue image, through a KV cache.

Both prompts have the same token ids. With keys made of tokens alone, the blue image is served the
red one's KV. Run it with `make demo-vlm`; the first run downloads the model, about 500 MB.
"""

import tempfile
import time

import torch
import transformers
from PIL import Image

from keyengine.adapters.transformers import PrefixCache
from keyengine.stores import open_store

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What colour is the image? Answer in one word."


class IgnoresMedia:
    """The fault on show: a producer that answers for the media and binds nothing of them."""

    name = "ignores_media"
    covers = ("mm",)

    def extra_keys(self, request):
        return []


def ask(cache, processor, colour):
    """Print the model's answer for an image of one colour, and give the seconds that it took."""
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    messages = [{"role": "user", "content": content}]
    inputs = processor(
        text=processor.apply_chat_template(messages, add_generation_prompt=True),
        images=[Image.new("RGB", (512, 512), colour)],
        do_image_splitting=False,
        return_tensors="pt",
    )
    length = inputs["input_ids"].shape[1]
    started = time.perf_counter()
    result = cache.generate(inputs, max_new_tokens=4, do_sample=False)
    seconds = time.perf_counter() - started
    answer = processor.decode(result.output[0, length:], skip_special_tokens=True).strip()
    remark = "" if colour in answer.lower() else "  <- wrong"
    print(f"  {colour:<7}{answer:<8}{result.hit_tokens:>6} of {length}{seconds:>9.2f}{remark}")
    return seconds


def heading(title):
    print(f"\n{title}\n  {'image':<7}{'answer':<8}{'cached tokens':>12}{'seconds':>8}")


def main():
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"Loading {MODEL}", flush=True)
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)

    with tempfile.TemporaryDirectory() as folder:
        heading("Keys from tokens alone")
        store = open_store(f"{folder}/tokens", create=True)
        cache = PrefixCache(
            model, store, {"chunk_size": 16, "producers": []}, plugins=[IgnoresMedia()]
        )
        for colour in ("red", "blue"):
            ask(cache, processor, colour)

        heading("Keys from keyengine")
        cache = PrefixCache(model, open_store(f"{folder}/ours", create=True), {"chunk_size": 16})
        _, miss, hit = [ask(cache, processor, colour) for colour in ("red", "blue", "blue")]

    print(f"\nThe hit saved {miss - hit:.2f} s of {miss:.2f} s ({miss / hit:.1f} times as fast).")


if __name__ == "__main__":
    main()
