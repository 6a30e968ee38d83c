"""Shows, on one short prompt, that a model's KV can be cut into chunks and resumed.

A prefix's KV must not depend on what follows it, and a resumed run must equal a cold one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from keyengine.adapters.common.hf_config import placeholder_ids
from keyengine.adapters.transformers import chunks, support
from keyengine.adapters.transformers.untouched import model_kept, randomness_kept

# The probe's first tokens are loaded, the next are prefilled, and the last are decoded.
_LOADED = 6
_PREFILLED = 11
_LENGTH = 14
# Rounding can send a token to another expert. That is chance, and a fault shows on every probe.
_PROBES = 3
_FLOAT32_NOISE = 2.5e-5
_BFLOAT16_STEP = 2**-7


class _Run(NamedTuple):
    kv: chunks.KV
    logits: Any  # after the last token


def check_resuming(model: Any, *, from_embeds: bool) -> None:
    """Raises a `ConfigError` unless the model passes. It leaves the model as it was."""
    import torch
    import transformers

    try:
        with (
            randomness_kept(model.device),
            model_kept(model),
            torch.no_grad(),
            torch.autocast(model.device.type, enabled=False),
        ):
            model.eval()
            # The model's own defaults may ask for beams or for another cache.
            model.generation_config = transformers.GenerationConfig()
            classes = _classes_in(model)
            problem = _SelfTest(model, from_embeds).problem()
            if not problem and _classes_in(model) != classes:
                problem = "swaps its own modules for a short prompt, and cannot be tested"
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        raise support.unsupported(model, f"fails with a cache from outside ({cause})") from error
    if problem:
        raise support.unsupported(model, problem)


def _classes_in(model: Any) -> list[type]:
    return [type(module) for module in model.modules()]


class _SelfTest:
    def __init__(self, model: Any, from_embeds: bool) -> None:
        self._model = model
        self._from_embeds = from_embeds
        self._step = _rounding_step(model)
        text_config = model.config.get_text_config(decoder=True)
        vocabulary = range(text_config.vocab_size)
        spread = vocabulary[len(vocabulary) // 8 :: max(1, len(vocabulary) // 128)]
        placeholders = placeholder_ids(model.config)
        self._tokens = [token for token in spread if token not in placeholders]
        # Some models count positions without their pad token.
        pad = getattr(text_config, "pad_token_id", None)
        self._pad = pad if pad in vocabulary and pad not in placeholders else None

    def problem(self) -> str | None:
        for number in range(_PROBES):
            probe, other = self._prompts(number)
            cold, donor = self._run(probe), self._run(other)
            if not all(map(_holds_the_probe, (cold.kv, donor.kv))):
                return "does not keep finite keys and values for each token in each layer"
            if number == 0 and self._looks_ahead(cold.kv, donor.kv):
                return "computes a prefix's KV from the tokens after it"
            resumed = self._run(probe, donor.kv)
            if _holds_the_probe(resumed.kv) and self._agree(resumed, cold):
                return None
        return "gives other results after a loaded prefix than in a cold run"

    def _prompts(self, number: int) -> tuple[list[int], list[int]]:
        """Two that part after the prefix. One token, repeated, pulls hardest on that prefix."""
        positions = range(number * _LENGTH, (number + 1) * _LENGTH + 1)
        *probe, filler = [self._tokens[at * 37 % len(self._tokens)] for at in positions]
        if self._pad is not None:
            probe[_LOADED // 2] = self._pad
        return probe, probe[:_LOADED] + [filler] * (_LENGTH - _LOADED)

    def _run(self, tokens: Sequence[int], loaded: chunks.KV | None = None) -> _Run:
        import torch

        model = self._model
        decodes = loaded is not None and not self._from_embeds
        prompt = torch.tensor([tokens[:_PREFILLED] if decodes else tokens], device=model.device)
        reply = [*tokens[prompt.shape[1] :], tokens[0]]
        forced = iter(reply)
        inputs = {"input_ids": prompt}
        if self._from_embeds:
            inputs = {"inputs_embeds": model.get_input_embeddings()(prompt)}
        # A caller may give no mask, and generate must then still skip the loaded tokens.
        if loaded is None:
            inputs["attention_mask"] = torch.ones_like(prompt)
        stored = []
        if loaded is not None:
            payload = chunks.encode_chunk("", loaded, 0, _LOADED)
            stored.append(chunks.decode_chunk("", payload))
        cache = chunks.restore(model, stored, _LOADED if stored else 0)
        output = model.generate(
            **inputs,
            **{support.cache_argument(model): cache},
            prefix_allowed_tokens_fn=lambda *_: [next(forced)],
            max_new_tokens=len(reply),
            use_cache=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return _Run(chunks.kv_of(cache), output.logits[-1])

    def _looks_ahead(self, one: chunks.KV, other: chunks.KV) -> bool:
        """Runs of one shape round alike, except that experts get batches of other sizes.

        Such noise starts small and grows with depth, while a leak is large where it first shows.
        """
        errors = _errors(one, other, slice(_LOADED))
        has_experts = any("expert" in name for name, _ in self._model.named_modules())
        first = next((layer.max() for layer in errors if layer.any()), 0)
        if first > max(self._step * (2 if has_experts else 0.25), _FLOAT32_NOISE):
            return True
        return not self._is_noise(errors)

    def _agree(self, resumed: _Run, cold: _Run) -> bool:
        logits = _relative_error(
            resumed.logits.nan_to_num(0, 0, 0), cold.logits.nan_to_num(0, 0, 0)
        )
        parts = (slice(_LOADED, _PREFILLED), slice(_PREFILLED, _LENGTH))
        return all(self._is_noise([*_errors(resumed.kv, cold.kv, part), logits]) for part in parts)

    def _is_noise(self, errors: Sequence[Any]) -> bool:
        """`errors` has, for each layer in order, the relative error of each token."""
        is_coarse = self._step > _FLOAT32_NOISE
        per_layer = 4 * max(self._step, _FLOAT32_NOISE)
        return all(
            (layer.median() if is_coarse else layer.max()) <= min(per_layer * depth, 0.5)
            for depth, layer in enumerate(errors, 1)
        )


def _rounding_step(model: Any) -> float:
    """The relative size of one rounding, in the coarsest arithmetic that the model uses."""
    import torch

    if getattr(model, "hf_quantizer", None) is not None:
        return 4 * _BFLOAT16_STEP
    if support.reduced_precision(model):
        return _BFLOAT16_STEP
    dtypes = {each.dtype for each in model.parameters() if each.is_floating_point()}
    return max(float(torch.finfo(dtype).eps) for dtype in dtypes)


def _holds_the_probe(kv: chunks.KV) -> bool:
    tensors = [tensor for pair in kv for tensor in pair]
    return bool(tensors) and all(
        tensor is not None
        and tensor.ndim == 4
        and (tensor.shape[0], tensor.shape[2]) == (1, _LENGTH)
        and tensor.isfinite().all()
        for tensor in tensors
    )


def _errors(one: chunks.KV, other: chunks.KV, tokens: slice) -> list[Any]:
    def by_token(tensor: Any) -> Any:
        return tensor[0, :, tokens].transpose(0, 1).flatten(1)

    errors = []
    for pair, other_pair in zip(one, other, strict=True):
        keys, values = map(_relative_error, map(by_token, pair), map(by_token, other_pair))
        errors.append(keys.maximum(values))
    return errors


def _relative_error(rows: Any, expected: Any) -> Any:
    """For each row. A row of zeros, as a pad token gives, is measured against the others."""
    sizes = expected.float().norm(dim=-1)
    distances = (rows.float() - expected.float()).norm(dim=-1)
    return distances / sizes.maximum(sizes.median()).clamp(min=1e-30)
