# ruff: noqa: F401, F811 (fixtures are imported by name)
"""The acceptance matrix, through vLLM's Scheduler and the shipped connectors, on both paths.

Each case runs twice. With identity switched off it must fail, and by the detector.
"""

from pathlib import Path
from types import SimpleNamespace

import pytest

from engines.lmcache.fixtures import cold, folder, mp_server, path, start
from engines.lmcache.rig import CHUNK, WrongKV, check, prompt, same, text
from engines.vllm.builders import content_id, lora_request, write_adapter
from keyengine import Media, Request
from keyengine.adapters.vllm.requests import read_request
from support import wait_until

CASES = []


def case(function):
    CASES.append(function)
    return function


@case
def another_image_misses_and_the_same_one_hits(on):
    before, after = text(40), text(30)
    red, blue = (prompt(before, (colour, 64), after) for colour in ("red", "blue"))
    assert [on.hit(request) for request in (red, blue, red, blue)] == [0, 32, 128, 128]


@case
def a_thousand_images_of_one_shape(on):
    before, after = text(3), text(2)
    requests = [prompt(before, (f"image {number}", 29), after) for number in range(1000)]
    expected = on.cold.run_all(requests)
    # The first is stored alone, so that each of the others has something to collide with.
    first = [on.engine.run(requests[0]), *on.engine.run_all(requests[1:])]
    assert {same(*pair).hit for pair in zip(first, expected, strict=True)} == {0}
    again = on.engine.run_all(requests)
    assert {same(*pair).hit for pair in zip(again, expected, strict=True)} == {CHUNK}


@case
def a_span_at_every_offset_from_a_chunk_boundary(on):
    for length in (1, CHUNK + 3):
        for offset in range(CHUNK, 2 * CHUNK + 1):
            before, after = text(offset), text(CHUNK + 1)
            one, other = (prompt(before, (name * length, length), after) for name in "ab")
            hits = [on.hit(request) for request in (one, other, other)]
            full = len(other.tokens) // CHUNK * CHUNK
            assert hits == [0, offset // CHUNK * CHUNK, min(full, len(other.tokens) - 1)]


@case
def text_and_media_mixed_in_one_batch(on):
    system, middle, question = text(70), text(35), text(20)
    first = prompt(system, ("a", 40), middle, ("b", 40), question)
    assert on.hit(first) == 0
    batch = [
        prompt(system, 60),
        prompt(system, ("a", 40), middle, ("c", 40), question),
        prompt(system, ("c", 40), middle, ("b", 40), question),
        prompt(system, ("a", 40), middle, ("b", 40), question, 40, ("d", 20)),
    ]
    pairs = zip(on.engine.run_all(batch), on.cold.run_all(batch), strict=True)
    assert [same(*pair).hit for pair in pairs] == [64, 128, 64, 192]


@case
def several_images_reordered(on):
    before, gap, after = text(33), text(2), text(9)

    def showing(order):
        return prompt(before, *(part for name in order for part in ((name, 38), gap)), after)

    hits = [on.hit(showing(order)) for order in ("abc", "acb", "bac", "abc", "bac")]
    assert hits == [0, 64, 32, 160, 160]


@case
def video(on):
    """One item whose span holds a text timestamp before each frame."""
    before, stamps, after = text(35), [text(3) for _ in range(8)], text(10)
    frames = prompt(*(part for stamp in stamps for part in (stamp, ("frame", 16)))).tokens.tolist()

    def playing(name):
        return Request(before + frames + after, mm=[Media(content_id(name), 35, len(frames))])

    hits = [on.hit(playing(name), modality="video") for name in ("2 fps", "4 fps", "2 fps")]
    assert hits == [0, 32, 192]


@case
def a_store_that_ends_inside_an_image(on):
    before, after = text(20), text(60)
    red, blue = (prompt(before, (colour, 150), after) for colour in ("red", "blue"))
    engine = on.start(scheduler={"max_num_batched_tokens": 160})
    cut_short = engine.add(red)
    engine.drain(until=lambda: cut_short.num_computed_tokens)
    engine.scheduler.finish_requests(cut_short.request_id, type(cut_short.status).FINISHED_ABORTED)
    engine.drain()
    assert [check(engine, on.cold, request) for request in (blue, red, red)] == [0, 160, 224]


@case
def preemption_and_recompute(on):
    before, after = text(10), text(10)
    requests = [prompt(before, (colour, 80), after) for colour in ("red", "blue", "green")]
    # Room for three prompts, but not for all that they generate.
    engine = on.start(blocks=25)
    built = [engine.add(request, max_tokens=60) for request in requests]
    engine.drain()
    assert any(request.num_preemptions for request in built)
    for request, plain in zip(built, requests, strict=True):
        result = same(engine.result(request), on.cold.run(plain, max_tokens=60))
        # Each return loads the 96 stored tokens, and computes at most the 63 after them.
        assert result.computed <= 159 + 63 * request.num_preemptions


@case
def two_adapters(on):
    request = prompt(40, ("image", 40), 20)
    a, b, a_again = on.adapters
    hits = [on.hit(request, lora=lora) for lora in (a, b, None, a, b, None, a_again)]
    assert hits == [0, 0, 0, 96, 96, 96, 96]


@case
def two_salts(on):
    request = prompt(40, ("image", 40), 20)
    salts = ["acme", "a/b@c", None]
    hits = [on.hit(request.replace(cache_salt=salt)) for salt in [*salts, *salts, ""]]
    assert hits[:3] == [0, 0, 0], "tenants shared"
    assert hits[3:] == [96, 96, 96, 96]


@case
def a_restart(on):
    before, after = text(40), text(30)
    red, blue = (prompt(before, (colour, 64), after) for colour in ("red", "blue"))
    on.hit(red)
    on.restart(red)
    assert [on.hit(request) for request in (blue, red)] == [32, 128]


@pytest.fixture
def stage(request, path, folder, start, cold, tmp_path):
    adapters = [
        lora_request(name, write_adapter(tmp_path / name, weights))
        for name, weights in (("a", "first"), ("b", "second"), ("copy of a", "first"))
    ]

    def build(config):
        on = SimpleNamespace(cold=cold, adapters=adapters)
        on.start = lambda **settings: start(config=config, **settings)
        on.engine = on.start()
        on.hit = lambda plain, **how: check(on.engine, cold, plain, **how)

        def restart(stored):
            keys = on.engine.connector.adapter.engine
            last = keys.stored_names(keys.keys(stored))[-1].split("@")[3]
            wait_until(lambda: any(Path(folder).glob(f"*{last}*.data")), "the store's last write")
            on.engine.close()
            if path == "mp":
                request.getfixturevalue("mp_server").stop()
                request.getfixturevalue("mp_server").start()
            on.engine = on.start()

        on.restart = restart
        return on

    return build


@pytest.mark.parametrize("run", CASES)
def test_kv_equals_a_cold_run(stage, run):
    on = stage({})
    run(on)
    assert on.engine.connector.adapter.bypasses == {}


@pytest.mark.parametrize("run", [run for run in CASES if run is not two_salts])
def test_the_detector_fires_with_identity_switched_off(stage, run):
    with pytest.raises(WrongKV):
        run(stage({"producers": ["engines.lmcache.rig:Blind"]}))


def test_the_salt_case_fails_if_the_adapter_drops_salts(stage, monkeypatch):
    """A salt changes no KV, and no producer can take it out of a name: the detector is the hit."""

    def unsalted(*arguments, **options):
        return read_request(*arguments, **options).replace(cache_salt=None)

    monkeypatch.setattr("keyengine.adapters.vllm.tracking.read_request", unsalted)
    with pytest.raises(AssertionError, match="tenants shared"):
        two_salts(stage({}))
