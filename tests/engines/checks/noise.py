"""How far honest KV lies from a recomputed token's, for each format: `make measure-check-noise`.

SmolLM2-135M stores a text's KV in several ways. Every token is then computed again on top of the
stored KV before it, as a check does. fp8 is bfloat16 arithmetic with a cache that rounds.
"""

import sys
from pydoc_data.topics import topics

import torch
import transformers

from keyengine.adapters.common.checks import TOLERANCES, Compared, distance

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 160
TEXTS = ("assignment", "exceptions", "formatstrings")
# The tokens of a step, the batch size, the threads and the attention kernel.
WAYS = {
    "one step": (TOKENS, 1, 1, "sdpa"),
    "steps of 7": (7, 1, 1, "sdpa"),
    "batch of 3, steps of 64": (64, 3, 1, "sdpa"),
    "2 threads, steps of 48": (48, 1, 2, "sdpa"),
    "another kernel": (TOKENS, 1, 1, "eager"),
}


class RoundingCache(transformers.DynamicCache):
    def __init__(self, kv_dtype):
        super().__init__()
        self._kv_dtype = kv_dtype

    def update(self, keys, values, *arguments, **keywords):
        rounded = [each.to(self._kv_dtype).to(each.dtype) for each in (keys, values)]
        return super().update(*rounded, *arguments, **keywords)


def store(model, ids, kv_dtype, step, batch, threads, kernel):
    torch.set_num_threads(threads)
    model.set_attn_implementation(kernel)
    rows = torch.stack([ids.roll(shift) for shift in range(batch)])
    cache = RoundingCache(kv_dtype)
    for part in rows.split(step, dim=1):
        model(part, past_key_values=cache)
    cache.batch_select_indices(torch.tensor([0]))
    return cache


def distances(model, ids, cache):
    """One pass checks all tokens: each sees the stored KV before it, and itself."""
    torch.set_num_threads(1)
    model.set_attn_implementation("sdpa")
    earlier = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril(-1)
    mask = torch.cat([earlier, torch.eye(TOKENS, dtype=torch.bool)], dim=1)
    positions = torch.arange(TOKENS)[None]
    model(ids[None], attention_mask=mask[None, None], position_ids=positions, past_key_values=cache)
    layers = [torch.cat([layer.keys[0], layer.values[0]]) for layer in cache.layers]
    return [
        distance(Compared(layer[:, token], layer[:, TOKENS + token]) for layer in layers)
        for token in range(1, TOKENS)
    ]


@torch.inference_mode()
def main(formats):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    texts = [torch.tensor(tokenizer(topics[name][:2000]).input_ids[:TOKENS]) for name in TEXTS]
    for name in formats:
        dtype = "bfloat16" if name.startswith("float8") else name
        model = transformers.AutoModel.from_pretrained(MODEL, dtype=dtype)
        by_way = {
            way: [
                each
                for ids in texts
                for each in distances(model, ids, store(model, ids, getattr(torch, name), *how))
            ]
            for way, how in WAYS.items()
        }
        by_way["all"] = [each for found in by_way.values() for each in found]
        for way, found in by_way.items():
            median, high, worst = torch.tensor(found).quantile(torch.tensor([0.5, 0.99, 1.0]))
            print(
                f"{name}, {way}: {len(found)} tokens, median {median:.2g}, 99% {high:.2g}, "
                f"worst {worst:.2g}; tolerance {TOLERANCES[name]}",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:] or TOLERANCES)
