"""Takes one tiny model through the prefix cache, and compares every run with a cold one."""

import copy
import enum
import tempfile
from typing import NamedTuple

import torch

from engines.transformers.builders import TOLERANCE, WITH_LOGITS, drift, text_inputs
from engines.transformers.sweep.tiny import RECIPES, tiny_config, tiny_model
from keyengine import ConfigError
from keyengine.adapters.transformers import PrefixCache
from keyengine.stores import open_store

FIRST = list(range(20, 60))
SECOND = [*FIRST[:34], *range(100, 112)]
SHARED = 32
OPTIONS = WITH_LOGITS | {"use_cache": True, "num_beams": 1}


class Verdict(enum.StrEnum):
    MATCH = "match"
    REFUSED = "refused"
    REFUSED_UNRUN = "refused; does not generate from text"
    NOT_BUILT = "could not be built"
    WRONG_HIT = "wrong hit"
    NEEDLESS_MISS = "needless miss"
    CRASH = "crash"


FAULTS = (Verdict.WRONG_HIT, Verdict.NEEDLESS_MISS, Verdict.CRASH)


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str = ""


class _Fault(Exception):
    pass


def trial(kind, model_class, variant):
    model, failure = _build(kind, model_class, variant)
    if model is None:
        return Outcome(Verdict.NOT_BUILT, failure)
    with tempfile.TemporaryDirectory() as folder, open_store(folder) as store:
        try:
            cache = _cache_of(model, store)
        except ConfigError as error:
            if failure:
                return Outcome(Verdict.REFUSED_UNRUN, failure)
            return Outcome(Verdict.REFUSED, str(error).partition(" model ")[2].split(", so a")[0])
        try:
            notes = [*_hits(cache, model), *_replicas(model, store)]
        except _Fault as fault:
            return Outcome(*fault.args)
    return Outcome(Verdict.MATCH, "; ".join(notes))


def _build(kind, model_class, variant):
    """A model that generates, or else one that at least exists, with what went wrong."""
    built, failures = None, []
    for recipe in RECIPES:
        try:
            config = tiny_config(kind, model_class, recipe, variant)
            built = tiny_model(model_class, config)
            built.generate(**text_inputs(FIRST), **OPTIONS)
        except Exception as error:
            failures.append(
                f"{recipe}: {type(error).__name__}: {' '.join(str(error).split())[:150]}"
            )
        else:
            # That run may have changed the model, and users build a cache before the first.
            return tiny_model(model_class, config), ""
    return built, " | ".join(failures)


def _cache_of(model, store):
    return PrefixCache(model, store, {"chunk_size": 8, "model": "tiny"})


def _hits(cache, model):
    """Yields a note on each kind of call that runs cold."""
    _expect(0, "a first prompt", cache, model, text_inputs(FIRST))
    _expect(SHARED, "a shared prefix", cache, model, text_inputs(SECOND))
    _expect(len(FIRST) - 1, "a call without a mask", cache, model, _without_mask(FIRST))
    plain_tokens = {"prefix_allowed_tokens_fn": lambda *_: list(range(200, 300))}
    long_reply = OPTIONS | plain_tokens | {"max_new_tokens": 10, "min_new_tokens": 10}
    turn = cache.generate(text_inputs(FIRST), **long_reply).output.sequences[0].tolist()
    _expect(48, "the next turn", cache, model, text_inputs([*turn, 70, 71]))
    try:
        rows = [model.get_input_embeddings()(torch.tensor([each])) for each in (FIRST, SECOND)]
        model.generate(inputs_embeds=rows[0], **OPTIONS)
    except Exception:
        yield "its own generate takes no embeddings"
        return
    if cache.generate({"inputs_embeds": rows[0]}, **OPTIONS).bypass == "unsupported_model":
        yield "embeddings run cold"
    else:
        _expect(SHARED, "embeddings", cache, model, {"inputs_embeds": rows[1]})


def _replicas(model, store):
    """Yields a note if the model does not run in bfloat16."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        loaded, eager, halved = (
            type(model).from_pretrained(folder, **settings)
            for settings in ({}, {"attn_implementation": "eager"}, {"dtype": torch.bfloat16})
        )
    _expect(0, "a loaded model", _cache_of(loaded, store), loaded, text_inputs(range(120, 160)))
    _expect(39, "eager attention", _cache_of(eager, store), eager, text_inputs(range(120, 160)))
    try:
        copy.deepcopy(halved).generate(**text_inputs(FIRST), **OPTIONS)
    except Exception:
        yield "its own generate does not run in bfloat16"
        return
    try:
        caches = [_cache_of(each, store) for each in (model, loaded, halved)]
    except ConfigError as error:
        raise _Fault(Verdict.NEEDLESS_MISS, f"in bfloat16, {error}") from None
    for cache in caches:
        if entries := [name for name in cache.engine.config.namespace if name.startswith("model.")]:
            raise _Fault(Verdict.NEEDLESS_MISS, f"an unchanged model departs in {entries}")


def _without_mask(tokens):
    return {"input_ids": torch.tensor([tokens])}


def _expect(hit_tokens, case, cache, model, inputs):
    result = cache.generate(inputs, **OPTIONS)
    cold = model.generate(**inputs, **OPTIONS)
    scale = max(1, *(each[each.isfinite()].abs().max().item() / 10 for each in cold.logits))
    if not drift(result.output, cold) <= TOLERANCE * scale:
        raise _Fault(
            Verdict.WRONG_HIT, f"{case}: logits differ by {drift(result.output, cold):.2g}"
        )
    if result.hit_tokens < hit_tokens or cache.bypasses:
        detail = f"{case}: {result.hit_tokens} tokens hit, bypasses {cache.bypasses}"
        raise _Fault(Verdict.NEEDLESS_MISS, detail)
