"""Runs a prompt on a hit that was cut short, and measures one token against what was stored."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from keyengine.adapters.common.checks import (
    TOLERANCES,
    Checker,
    Compared,
    Reading,
    Source,
    Verdict,
    distance,
)
from keyengine.adapters.transformers import chunks, support, tiles, weights
from keyengine.tracker import Tracker

# The caller's code must see nothing of a run that may be thrown away.
_CALLBACKS = ("logits_processor", "prefix_allowed_tokens_fn", "stopping_criteria", "streamer")


class _PrefilledError(Exception):
    """Ends `generate` before it samples."""


class Call(NamedTuple):
    model: Any
    tensors: Mapping[str, Any]
    arguments: Mapping[str, Any]
    tiles: Sequence[tiles.Tile]


class Start(NamedTuple):
    """Where `generate` starts."""

    kv: Sequence[chunks.KV]
    tokens: int
    hit_tokens: int  # those of them that came from the store


def check_hit(
    checker: Checker, source: Source, call: Call, tracker: Tracker, loaded: Sequence[chunks.KV]
) -> Start | None:
    """Compute the prompt from a cut in its hit. None if the hit fails."""
    base = weights.unwrapped(call.model)
    keys = tracker.keys.prefix(len(loaded))
    media = [range(tile.start, tile.end) for tile in call.tiles]
    cut = checker.cut(keys, range(tracker.token_count), media)
    assert cut is not None  # every token of a hit is usable
    cache = chunks.restore(base, loaded, cut.token)
    _prefill(
        call.model,
        tiles.without_cached_tiles(call.tensors, call.tiles, cut.token),
        {**call.arguments, support.cache_argument(base): cache},
    )
    fresh = chunks.kv_of(cache)
    chunk_start, _ = keys.spans[cut.chunk]
    reading = _read(base, loaded[cut.chunk], cut.token - chunk_start, fresh, cut.token)
    if checker.judge("a call", source, keys, cut, reading) is not Verdict.PASSED:
        return None
    return Start([fresh], tiles.resume_point(call.tiles, tracker.token_count - 1), cut.token)


def _prefill(model: Any, inputs: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
    """Only `generate` knows each model's way to resume from the cache among its `arguments`."""
    import transformers

    def stop(*_: Any) -> None:
        raise _PrefilledError

    plain = {name: value for name, value in arguments.items() if name not in _CALLBACKS}
    with suppress(_PrefilledError):
        model.generate(**inputs, **plain, logits_processor=transformers.LogitsProcessorList([stop]))


def _read(model: Any, stored: chunks.KV, offset: int, fresh: chunks.KV, token: int) -> Reading:
    """Compare the token at `offset` in a stored chunk with the prompt's `token`."""
    layers = (
        Compared(_row(old, offset).to(model.device), _row(new, token))
        for old, new in zip(stored, fresh, strict=True)
    )
    return Reading(distance(layers), _kv_format(model))


def _row(layer: Sequence[Any], token: int) -> Any:
    import torch

    return torch.cat([tensor[0, :, token].flatten() for tensor in layer])


def _kv_format(model: Any) -> str:
    """The coarsest arithmetic decides how much honest KV varies."""
    if support.reduced_precision(model) or getattr(model, "hf_quantizer", None) is not None:
        return "bfloat16"
    used = {str(each.dtype).removeprefix("torch.") for each in model.parameters()}
    return max(used & TOLERANCES.keys(), key=TOLERANCES.__getitem__, default="float32")
