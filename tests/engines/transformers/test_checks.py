"""`PrefixCache` checks its hits against the model, on real architectures with random weights."""

import logging

import pytest
import torch
import transformers

from engines.transformers.builders import (
    PROMPT,
    VLM,
    WITH_LOGITS,
    chat,
    checked,
    drift,
    square,
    text_inputs,
    tiny_llm,
)
from keyengine import ConfigError, Media
from keyengine.adapters.common.checks import FAILURES_TO_STOP
from keyengine.adapters.transformers import PrefixCache

ONE_NAME = {"chunk_size": 8, "model": "org/model", "revision": "v1"}


def checking(model, store, **options):
    cache = PrefixCache(model, store, ONE_NAME, **{"check_rate": 1} | options)
    cache._checker._random.seed(0)
    return cache


def plant(store, *prompts):
    other = PrefixCache(tiny_llm(seed=1), store, ONE_NAME)
    for inputs in prompts:
        other.generate(inputs, max_new_tokens=1)


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def runs_cold(cache, model, inputs=PROMPT, **identity):
    """The reason. The logits must be exactly a cold run's."""
    result = cache.generate(inputs, **WITH_LOGITS, **identity)
    assert result.hit_tokens == drift(result.output, model.generate(**inputs, **WITH_LOGITS)) == 0
    return result.bypass


class Recorder:
    def __init__(self):
        self.streamed = []
        self.steps = 0

    def put(self, tokens):
        self.streamed += tokens.flatten().tolist()

    def end(self):
        self.streamed.append("end")

    def __call__(self, tokens, scores):
        self.steps += 1
        return scores


def test_an_honest_hit_is_cut_at_any_chunk_and_what_follows_is_stored(model, store):
    cache = checking(model, store)
    assert checked(cache, model, PROMPT) == 0
    assert {checked(cache, model, PROMPT) for _ in range(12)} == {7, 15, 23}
    longer = text_inputs(range(3, 43))
    checked(cache, model, longer)
    assert cache.checks == {"passed": 13}
    assert checked(PrefixCache(model, store, ONE_NAME), model, longer) == 39


def test_embeddings_are_checked_too(model, store):
    cache, inputs = checking(model, store), {"inputs_embeds": torch.randn(1, 12, 32)}
    assert [checked(cache, model, inputs) for _ in range(2)] == [0, 7]
    assert cache.checks == {"passed": 1}


def test_only_the_stated_share_is_checked(model, store):
    cache, inputs = checking(model, store, check_rate=0.25), text_inputs(range(3, 13))
    hits = [cache.generate(inputs, max_new_tokens=1).hit_tokens for _ in range(41)]
    assert set(hits[1:]) == {7, 8} and 4 <= hits.count(7) == cache.checks["passed"] <= 16


def test_other_weights_under_one_name_are_caught_and_nothing_is_stored(
    model, store, tmp_path, caplog
):
    plant(store, PROMPT)
    before = files_in(tmp_path)
    cache, longer = checking(model, store), text_inputs(range(3, 53))
    assert [runs_cold(cache, model, inputs) for inputs in (longer, PROMPT)] == ["suspect_entry"] * 2
    assert cache.checks == {"failed": 1} and files_in(tmp_path) == before
    assert f"under the key ke2.{cache.engine.namespace_id}" in caplog.text
    sound = text_inputs(range(60, 70))
    assert [checked(cache, model, sound) for _ in range(2)] == [0, 7]


@pytest.mark.parametrize("options", [{}, {"check_rate": 1, "check_tolerance": 100}])
def test_without_a_check_or_with_a_wide_tolerance_they_are_served(model, store, options):
    inputs = text_inputs(range(3, 13))
    plant(store, inputs)
    with pytest.raises(AssertionError, match="differ from a cold run's"):
        checked(PrefixCache(model, store, ONE_NAME, **options), model, inputs)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_the_caller_sees_one_run_with_its_own_seed(model, store, is_wrong):
    cache, recorders = checking(model, store), [Recorder(), Recorder()]
    plant(store, PROMPT) if is_wrong else cache.generate(PROMPT, max_new_tokens=1)
    runs = [
        lambda **how: model.generate(**PROMPT, **how),
        lambda **how: cache.generate(PROMPT, **how),
    ]
    for run, recorder in zip(runs, recorders, strict=True):
        torch.manual_seed(1)
        run(do_sample=True, max_new_tokens=5, streamer=recorder, logits_processor=[recorder])
    assert vars(recorders[0]) == vars(recorders[1])
    assert cache.checks == {"failed" if is_wrong else "passed": 1}


def test_repeated_failures_stop_the_namespace(model, store, caplog):
    wrong = [text_inputs(range(at, at + 10)) for at in range(10, 10 + FAILURES_TO_STOP)]
    plant(store, *wrong)
    cache = checking(model, store)
    checked(cache, model, PROMPT)
    for inputs in wrong:
        assert checked(cache, model, PROMPT) > 0
        assert runs_cold(cache, model, inputs) == "suspect_entry"
    assert runs_cold(cache, model) == "repeated_failures"
    assert [record.levelno for record in caplog.records].count(logging.CRITICAL) == 1


def test_another_image_under_one_id_is_caught(store):
    processor = transformers.AutoProcessor.from_pretrained(VLM)
    config = transformers.AutoConfig.from_pretrained(VLM)
    for tower in (config.text_config, config.vision_config):
        tower.num_hidden_layers = 1
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    red, blue = (chat(processor, square(colour), "What is it?") for colour in ("red", "blue"))
    start = red["input_ids"][0].tolist().index(config.image_token_id)
    one_id = {"mm": [Media("photo", start, 64)]}
    # The only chunk ends in text, whose KV in a model of one layer owes nothing to the image.
    cache = PrefixCache(model, store, ONE_NAME | {"chunk_size": start + 66}, check_rate=1)
    assert [checked(cache, model, red, **one_id) for _ in range(2)] == [0, start]
    assert runs_cold(cache, model, blue, **one_id) == "suspect_entry"
    assert cache.checks == {"passed": 1, "failed": 1}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("check_rate", value) for value in (-1, 2, "1", True, None, float("nan"))),
        *(("check_tolerance", value) for value in (0, float("nan"), 10**400)),
    ],
)
def test_a_bad_value_is_named(model, store, name, value):
    with pytest.raises(ConfigError, match=name):
        PrefixCache(model, store, **{name: value})
