"""The planner leaves out the work that changes nothing, and no other. Calls are counted."""

import random

import pytest

from engines.lmcache.rig import Engine, prompt
from engines.lmcache.test_planner import NATIVE, Driver, asking, blocks_for, spans, version  # noqa: F401
from engines.lmcache.tier_rig import with_events
from engines.vllm.builders import lora_request, write_adapter
from engines.vllm.counting import count  # noqa: F401
from keyengine import Keys
from keyengine.adapters.common.lora_files import LoRAFiles
from keyengine.adapters.lmcache.planner import Planner
from keyengine.adapters.vllm import weights

# ruff: noqa: F811


@pytest.mark.parametrize("stores_decode", [False, True])
@pytest.mark.parametrize("fixed", [{}, {"lookahead": 1}, {"partial_chunks": True}], ids=str)
def test_skipping_quiet_steps_changes_no_store(fixed, stores_decode):
    skipping, thorough = (Driver(fixed=fixed, stores_decode=stores_decode) for _ in range(2))
    thorough.planner._quiet_below = lambda admission: 0

    def stores_by_step(driver, seed):
        chance = random.Random(seed)
        request = asking(chance.randint(1, 40))
        driver.admit(request)
        steps = []
        for _ in range(40):
            if request.num_computed_tokens == request.num_tokens:
                request.append_output_token_ids([7] * chance.randint(1, 3))
            left = request.num_tokens - request.num_computed_tokens
            stores = driver.compute(request, min(left, chance.randint(1, 9))).stores
            steps.append([(store.start, store.end, store.blocks) for store in stores])
        return steps

    runs = [stores_by_step(skipping, seed) for seed in range(40)]
    assert runs == [stores_by_step(thorough, seed) for seed in range(40)]
    assert sum(any(steps) for steps in runs) > 25


@pytest.mark.parametrize(("stores_decode", "looks"), [(False, 0), (True, 3)])
def test_a_decode_step_is_looked_at_only_if_it_ends_a_chunk(count, stores_decode, looks):
    driver = Driver(stores_decode=stores_decode)
    request = asking(35)
    driver.prefill(request)
    calls = count(Planner, "_stores")
    assert len(driver.decode(request, 24)) == calls["_stores"] == looks


def test_a_store_lists_no_spans_of_earlier_chunks(monkeypatch):
    driver = Driver(stores_decode=True)
    request = asking(35)
    driver.prefill(request)
    monkeypatch.delattr(Keys, "spans")
    assert spans(driver.decode(request, 5)) == [(32, 40)]


@pytest.mark.parametrize(("new_file", "gain"), [("notes.txt", 24), ("new_embeddings.bin", 0)])
def test_a_lora_is_looked_at_when_a_lookup_starts_and_when_it_answers(
    count, tmp_path, new_file, gain
):
    folder = write_adapter(tmp_path / "a", "weights")
    driver = Driver(None)
    request = asking(35, lora=lora_request("a", folder))
    assert driver.planner.match(request, 0) is None
    calls = count(LoRAFiles, "now")
    (folder / new_file).write_text("more")
    assert [driver.planner.match(request, 0) for _ in range(3)] == [None] * 3
    assert calls["now"] == 0
    driver.lookups.hits[NATIVE] = 24
    assert driver.planner.match(request, 0) == gain
    assert driver.lookups.settled == ([] if gain else [(NATIVE, 24, False)])


def test_other_weights_for_one_quiet_step_end_a_request_s_stores(version):
    driver = Driver(options={"keyengine.weight_version_file": str(version)}, stores_decode=True)
    request = asking(35)
    driver.prefill(request)
    version.write_text("second")
    driver.decode(request, 1)
    version.write_text("first")
    assert driver.decode(request, 20) == []
    assert driver.adapter.bypasses == {"weights_changed": 1}


def test_an_engine_with_events_reads_the_version_file_once_in_a_step(count, version):
    options = {"keyengine.weight_version_file": str(version), "lmcache.save_decode_cache": True}
    with Engine("inprocess", options, **with_events()) as engine:
        built = engine.add(prompt(40), max_tokens=50)
        engine.drain(until=lambda: built.num_output_tokens)
        calls = count(weights, "read_weight_version")
        for _ in range(40):
            engine.step()
        assert calls["read_weight_version"] == 40


def test_a_request_that_still_stores_keeps_its_blocks_beside_one_that_is_done():
    driver = Driver()
    done, slow = asking(16), asking(35)
    driver.prefill(done)
    driver.admit(slow)
    stores = []
    for _ in range(7):
        stores += driver.compute(slow, 5).stores
        assert driver.decode(done, 2) == []
    assert spans(stores) == [(0, 8), (8, 16), (16, 24), (24, 32)]
    assert stores[-1].blocks == blocks_for(32)
