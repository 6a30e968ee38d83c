"""Work grows no faster than its input. It is counted, since time would depend on the machine."""

import sys
import tracemalloc
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from core import growth_cases
from core.growth_cases import LIMITED, SEGMENTS, SEPARATOR, TRACKED, WHOLE, engine_with, many_tags
from keyengine import LimitError, Media, Request
from keyengine.legacy import schema as legacy_schema
from keyengine.producers import placeholder_substitution
from keyengine.request import placeholders, tokens
from keyengine.schema import segmented
from keyengine.schema.v2 import Hasher


@pytest.fixture
def work_of(monkeypatch):
    """Counts lines of Python, the tokens that C searches, and the bytes that it hashes."""
    work = Counter()
    chain = Hasher.chain

    def counted_find(packed, needle, start, end):
        found = tokens.find(packed, needle, start, end)
        work["searched"] += (end if found is None else found) - start
        return found

    def counted_chain(self, parent, packed, start, stride, size, count, extras):
        work["hashed"] += 4 * size * count + sum(len(records) for _, records in extras)
        return chain(self, parent, packed, start, stride, size, count, extras)

    def count_line(frame, event, argument):
        work["lines"] += 1
        return count_line

    def measure(call):
        placeholder_substitution._derive_cached.cache_clear()
        work.clear()
        earlier = sys.gettrace()
        sys.settrace(count_line)
        try:
            call()
        finally:
            sys.settrace(earlier)
        return +work

    for module in (placeholders, segmented, legacy_schema):
        monkeypatch.setattr(module, "find", counted_find)
    monkeypatch.setattr(Hasher, "chain", counted_chain)
    return measure


def peak_of(call):
    """The most new memory, which shows a copy that no line of Python does."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assert_within(factor, small, large):
    assert small["lines"]
    assert not {kind: (small[kind], n) for kind, n in large.items() if n > factor * small[kind]}


@pytest.mark.parametrize("name", WHOLE)
def test_five_times_the_request_is_five_times_the_work(name, work_of):
    assert_within(6.5, *(work_of(WHOLE[name](size)) for size in (200, 1000)))


def test_the_drop_in_writes_each_token_once(work_of):
    def substitute(count):
        spans = [SimpleNamespace(offset=n, length=8 * count - 2 * n) for n in range(count)]
        hashes = list(map(str, range(count)))
        ids = torch.zeros(8 * count, dtype=torch.int64)
        return lambda: placeholder_substitution.apply_mm_hashes_to_token_ids(ids, hashes, spans)

    assert_within(6.5, work_of(substitute(100)), work_of(substitute(500)))


@pytest.mark.parametrize("name", TRACKED)
def test_a_step_costs_the_same_in_a_long_request(name, work_of):
    short, long = (TRACKED[name](size) for size in (512, 8192))
    for run in (short, long, short, long):  # the first steps make room, and sort the media
        run()
    assert_within(1.5, work_of(short), work_of(long))
    # A buffer that is full moves once in a while, which a copy at every step does not explain.
    assert min(peak_of(long) for _ in range(2)) < peak_of(short) + 20_000


def test_media_for_tokens_that_are_there_already_are_hashed_once(work_of):
    def annotate(count):
        tracker = engine_with().track(Request([1] * 4 * count))
        media = growth_cases.in_a_row(count)
        return lambda: ([tracker.extend([], [item]) for item in media], tracker.keys)

    assert_within(6.5, work_of(annotate(100)), work_of(annotate(500)))


@pytest.mark.parametrize("name", LIMITED)
def test_what_cannot_be_linear_works_up_to_its_limit(name):
    LIMITED[name](300)()
    with pytest.raises(LimitError, match="64 MiB, and 16? KiB more for each"):
        LIMITED[name](3000)()


def test_a_refusal_hashes_no_more_than_the_limit(work_of):
    refused = growth_cases.or_refused(LIMITED["key segments under many tags"](3000))
    assert 60 << 20 < work_of(refused)["hashed"] < 70 << 20


def test_ordinary_identity_is_never_past_the_limit():
    salt, tags = "s" * 4096, many_tags(100)
    request = Request([1, SEPARATOR] * 6000, cache_salt=salt, tags=tags)
    assert len(engine_with(**SEGMENTS).keys(request)) == 6000


def test_a_tracker_past_the_limit_gives_no_keys_until_it_is_cut_back():
    engine = engine_with(**SEGMENTS)
    request = Request([1, SEPARATOR], mm=[Media("a" * 4000, 0, 10**6)] * 500)
    tracker = engine.track(request)
    tracker.extend([1, SEPARATOR] * 100)
    with pytest.raises(LimitError):
        _ = tracker.keys
    tracker.truncate(2)
    assert tracker.keys == engine.keys(request)
