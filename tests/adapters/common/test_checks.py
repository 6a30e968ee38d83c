"""The cut, the distance and the breaker, with no engine."""

import math

import pytest
import torch

from keyengine import KeyEngine, Request
from keyengine.adapters.common import checks
from keyengine.adapters.common.checks import Checker, Compared, Cut, Reading, Source, distance

ENGINE = KeyEngine({"model": "org/model", "kv_dtype": "bfloat16", "chunk_size": 8})
SOURCE = Source(ENGINE.namespace_id, 2)
NEAR, FAR = Reading(0.0, "bfloat16"), Reading(1.0, "bfloat16")


def chain(first=0, tokens=32, **identity):
    return ENGINE.keys(Request(range(first, first + tokens), **identity))


def judge(checker, keys, reading):
    return checker.judge("a call", SOURCE, keys, Cut(7, 0), reading)


@pytest.mark.parametrize(
    ("usable", "media", "cuts"),
    [
        (range(32), [], {(7, 0), (15, 1), (23, 2), (31, 3)}),
        (range(9, 28), [], {(15, 1), (23, 2), (27, 3)}),
        (range(32), [range(2, 4), range(5, 19)], {(2, 0), (5, 0), (31, 3)}),
        (range(9, 32), [range(5, 19), range(30, 40)], {(9, 1), (30, 3)}),
        (range(5, 8), [range(2, 4)], {(7, 0)}),
        (range(9, 9), [], {None}),
    ],
)
def test_every_usable_chunk_gets_its_turn(usable, media, cuts):
    checker = Checker(1)
    checker._random.seed(0)
    assert {checker.cut(chain(), usable, media) for _ in range(100)} == cuts


def test_the_distance_is_the_worst_layer_s():
    ones, zeros = torch.ones(4), torch.zeros(4)
    assert distance([Compared(ones, ones), Compared(zeros, zeros)]) == 0
    assert distance([Compared(ones * 1.25, ones), Compared(ones * 150, ones * 100)]) == 0.5
    assert distance([Compared(torch.tensor([1, 1, 1, 1.5]), ones, share=0.25)]) == 0.5
    for broken in (Compared(ones * math.nan, ones), Compared(ones, zeros)):
        assert distance([Compared(ones, ones), broken]) == math.inf


def test_the_format_decides_unless_a_tolerance_is_stated():
    verdicts = [
        judge(Checker(1, tolerance=stated), chain(), Reading(0.05, kv_format))
        for stated, kv_format in [(None, "bfloat16"), (None, "float16"), (0.01, "bfloat16")]
    ]
    assert verdicts == ["passed", "failed", "failed"]


def test_a_failure_casts_doubt_on_its_own_entries_alone():
    checker = Checker(1)
    judge(checker, chain(tokens=16), FAR)
    assert [checker.is_suspect(SOURCE, chain(), at) for at in range(5)] == [1, 1, 0, 0, 0]
    assert not checker.refusal(SOURCE, chain(cache_salt="acme"))
    assert not checker.refusal(SOURCE, chain(1))


@pytest.mark.parametrize(("passes_between", "stops"), [(23, True), (24, False)])
def test_only_failures_that_come_close_together_stop_a_source(passes_between, stops):
    checker = Checker(1)
    for number in range(2 * checks.FAILURES_TO_STOP):
        judge(checker, chain(number), FAR)
        for _ in range(passes_between):
            judge(checker, chain(100), NEAR)
    assert checker.stopped == ({SOURCE} if stops else set())


def test_so_do_more_suspects_than_it_will_keep(monkeypatch):
    monkeypatch.setattr(checks, "_MOST_SUSPECTS", 3)
    checker = Checker(1)
    judge(checker, chain(), FAR)
    assert checker.refusal(SOURCE, chain(100)).reason == "repeated_failures"
