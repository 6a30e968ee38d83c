"""A change of weights or of a LoRA under `KeyedScheduler`, with requests waiting and running."""

import shutil
import time
from types import SimpleNamespace

import pytest
from vllm.config import WeightTransferConfig
from vllm.lora.request import LoRARequest
from vllm.v1.engine import EngineCoreRequest

from engines.lmcache.rig import WrongKV, prompt
from engines.vllm.builders import build_request, lora_request, write_adapter
from engines.vllm.keyed.harness import digests, hit, keyed, reload_lora, stock, with_core
from keyengine import LoRA, Request, adapter_digest


def rewrite(folder, weights):
    time.sleep(0.02)  # files have a coarse clock
    return write_adapter(folder, weights)


def in_place(lora, folder=None):
    return LoRARequest(
        lora.lora_name, lora.lora_int_id, str(folder or lora.lora_path), load_inplace=True
    )


@pytest.fixture
def lora(tmp_path):
    return lora_request("a", write_adapter(tmp_path / "a", "old"))


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def versioned(request, tmp_path):
    """An engine that computes 32 tokens in a step, and `load`, which gives it other weights."""
    file = tmp_path / "version"
    file.write_text("base")
    options = {"keyengine.weight_version_file": str(file)}
    engine = keyed(options=options, is_async=request.param, budget=32)

    def load(weights, name=None):
        engine.weights = weights
        file.write_text(weights if name is None else name)

    return SimpleNamespace(engine=engine, load=load)


class TestWeights:
    def test_each_version_hits_only_its_own_blocks_with_no_reset(self, versioned):
        asked, hits = prompt(40), []
        for weights in ("base", "new", "new", "base"):
            versioned.load(weights)
            hits.append(hit(versioned.engine, asked))
        assert hits == [0, 0, 32, 32]

    def test_a_waiting_request_takes_the_new_names(self, versioned):
        engine, asked = versioned.engine, prompt(40)
        hit(engine, asked)
        versioned.load("base", name="")
        built = engine.add(asked)
        versioned.load("new")
        engine.drain()
        assert engine.result(built).hit == 0
        assert hit(engine, asked) == 32 and engine.scheduler.bypasses == {}

    def test_a_running_request_keeps_what_it_computed_and_names_no_more(self, versioned):
        engine, asked = versioned.engine, prompt(100)
        built = engine.add(asked, max_tokens=30)
        engine.step()
        versioned.load("new")
        engine.drain()
        whole = Request(list(built.all_token_ids))
        assert hit(engine, whole) == 0
        versioned.load("base")
        assert hit(engine, whole) == 32
        assert engine.scheduler.bypasses == {"weights_changed": 1}

    def test_a_request_that_a_reset_sends_back_starts_under_the_new_names(self, versioned):
        engine, asked = versioned.engine, prompt(100)
        built = engine.add(asked, max_tokens=8)
        engine.step()
        versioned.load("new")
        engine.drain(until=lambda: built.num_output_tokens)
        assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
        engine.drain()
        assert built.num_preemptions == 1 and hit(engine, asked) == 96

    def test_nothing_is_cached_while_no_version_is_named(self):
        engine, asked = keyed(), prompt(40)
        engine.scheduler.set_weight_version(None)
        assert [hit(engine, asked), hit(engine, asked)] == [0, 0]
        engine.scheduler.set_weight_version("2")
        assert [hit(engine, asked), hit(engine, asked)] == [0, 32]
        assert engine.scheduler.bypasses == {"weights_unknown": 2}

    def test_weights_with_no_name_are_cached_under_names_of_this_run(self, caplog):
        parts = {"weight_transfer_config": WeightTransferConfig()}
        one, other, asked = keyed(parts=parts), keyed(parts=parts), prompt(40)
        assert [hit(one, asked), hit(one, asked)] == [0, 32]
        assert digests(one, asked) != digests(other, asked)
        assert "this run of the engine only" in caplog.text


class TestLoRAFiles:
    """What the scheduler can tell by itself, with no core to report a load."""

    def test_a_reload_in_place_gives_stock_a_wrong_hit_and_not_this(self, lora):
        engine, control, asked = keyed(), stock(), prompt(40)
        for each in (engine, control):
            assert [hit(each, asked, lora=lora), hit(each, asked, lora=lora)] == [0, 32]
        rewrite(lora.lora_path, "new")
        for each in (engine, control):
            reload_lora(each, in_place(lora))
        assert hit(engine, asked, lora=lora) == 0
        with pytest.raises(WrongKV):
            hit(control, asked, lora=lora)

    def test_one_content_shares_whatever_its_name(self, lora, tmp_path):
        copy = lora_request("b", write_adapter(tmp_path / "b", "old"))
        engine, asked = keyed(), prompt(40)
        assert [hit(engine, asked, lora=each) for each in (lora, copy, None)] == [0, 32, 0]

    def test_one_written_after_the_start_hits_in_its_own_engine(self, tmp_path):
        engine, other, asked = keyed(), keyed(), prompt(40)
        lora = lora_request("a", rewrite(tmp_path, "new"))
        assert [hit(engine, asked, lora=lora), hit(engine, asked, lora=lora)] == [0, 32]
        assert engine.scheduler.bypasses == {}
        ours, theirs = (each.add(asked, lora=lora).block_hashes for each in (engine, other))
        assert set(ours).isdisjoint(theirs)

    def test_a_request_that_reloads_its_lora_ends_the_doubt(self, lora):
        engine, asked = keyed(), prompt(40)
        hit(engine, asked, lora=lora)
        rewrite(lora.lora_path, "new")
        hits = [hit(engine, asked, lora=each) for each in (in_place(lora), lora, in_place(lora))]
        assert hits == [0, 0, 32]

    def test_not_if_the_workers_may_follow_another_request(self, lora):
        engine, asked = keyed(), prompt(40)
        hit(engine, asked, lora=lora)
        rewrite(lora.lora_path, "new")
        for each in (in_place(lora), lora):
            engine.add(prompt(40), lora=each)
        engine.drain()
        assert [hit(engine, asked, lora=lora), hit(engine, asked, lora=lora)] == [0, 0]


class TestWithCore:
    def test_vllm_hashes_only_the_first_request_itself(self):
        def arrive(engine):
            asked = prompt(40)
            fields = dict.fromkeys(EngineCoreRequest.__struct_fields__[:9])
            fields |= {
                "request_id": str(asked.tokens[0]),
                "prompt_token_ids": asked.tokens.tolist(),
                "sampling_params": build_request(asked).sampling_params,
            }
            built, _ = engine.core.preprocess_add_request(EngineCoreRequest(**fields))
            hashed_by_vllm = len(built.block_hashes)
            engine.scheduler.add_request(built)
            assert built.block_hashes == digests(engine, asked)
            return hashed_by_vllm

        engine = with_core()
        assert [arrive(engine), arrive(engine)] == [2, 0]

    def test_a_lora_added_at_run_time_gets_the_names_of_its_content(self, tmp_path):
        engine, asked = with_core(), prompt(40)
        lora = lora_request("a", rewrite(tmp_path, "new"))
        engine.core.add_lora(lora)
        named = asked.replace(lora=LoRA("a", adapter_digest(tmp_path)))
        assert engine.add(asked, lora=lora).block_hashes == digests(engine, named)

    def test_files_may_be_deleted_after_the_load(self, lora):
        engine, asked = with_core(), prompt(40)
        engine.core.add_lora(lora)
        shutil.rmtree(lora.lora_path)
        assert [engine.run(asked, lora=lora).hit for _ in range(2)] == [0, 32]

    def test_files_that_change_after_the_load_are_not_cached_until_it_is_repeated(self, lora):
        engine, asked = with_core(), prompt(40)
        engine.core.add_lora(lora)
        rewrite(lora.lora_path, "new")
        engine.core.add_lora(lora)  # the slot is filled, so this reads nothing
        assert [engine.run(asked, lora=lora).hit for _ in range(2)] == [0, 0]
        engine.core.add_lora(in_place(lora))
        assert [hit(engine, asked, lora=lora), hit(engine, asked, lora=lora)] == [0, 32]
        assert engine.scheduler.bypasses == {"adapter_changed": 2}

    @pytest.mark.parametrize("name", ["a", "b"], ids=["same folder", "other folder"])
    def test_a_reload_under_a_running_request_spoils_neither_version(self, lora, tmp_path, name):
        engine, asked = with_core(), prompt(20)
        kept = lora_request("kept", write_adapter(tmp_path / "kept", "old"))
        built = engine.add(asked, lora=lora, max_tokens=60)
        engine.step()
        folder = rewrite(tmp_path / name, "new")
        engine.core.add_lora(in_place(lora, folder))
        engine.drain()
        whole = Request(list(built.all_token_ids))
        new = lora_request("a", folder, lora.lora_int_id)
        assert [hit(engine, whole, lora=each) for each in (new, new, kept)] == [0, 64, 16]

    @pytest.mark.parametrize("removes", [False, True])
    def test_an_old_path_that_a_worker_could_read_again_casts_doubt(self, lora, tmp_path, removes):
        engine, asked = with_core(max_cpu_loras=1), prompt(40)
        new = lora_request("a", write_adapter(tmp_path / "b", "new"), lora.lora_int_id)
        engine.core.add_lora(lora)
        engine.core.add_lora(in_place(new))
        evictor = lora_request("c", write_adapter(tmp_path / "c", "evicts"))
        engine.core.add_lora(evictor)
        if removes:
            engine.core.remove_lora(evictor.lora_int_id)
        engine._adapters.pop(lora.lora_int_id)
        hit(engine, asked, lora=lora)
        assert [engine.run(asked, lora=new).hit for _ in range(2)] == [0, 0]

    def test_a_slot_that_was_removed_takes_other_files(self, lora, tmp_path):
        engine, asked = with_core(), prompt(40)
        engine.core.add_lora(lora)
        hit(engine, asked, lora=lora)
        engine.core.remove_lora(lora.lora_int_id)
        new = lora_request("a", write_adapter(tmp_path / "b", "new"), lora.lora_int_id)
        assert [hit(engine, asked, lora=new), hit(engine, asked, lora=new)] == [0, 32]

    def test_a_reload_that_fails_leaves_the_slot_in_doubt(self, lora, monkeypatch):
        engine, asked = with_core(), prompt(40)
        engine.core.add_lora(lora)
        rewrite(lora.lora_path, "new")
        monkeypatch.setattr("engines.vllm.keyed.harness.reload_lora", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.core.add_lora(in_place(lora))
        assert [engine.run(asked, lora=lora).hit for _ in range(2)] == [0, 0]

    def test_a_tower_s_lora_is_not_cached_after_a_reload(self, lora):
        engine, asked = with_core(enable_tower_connector_lora=True), prompt(40)
        assert [hit(engine, asked, lora=lora), hit(engine, asked, lora=lora)] == [0, 32]
        rewrite(lora.lora_path, "new")
        engine.core.add_lora(in_place(lora))
        assert [hit(engine, asked, lora=lora), hit(engine, asked, lora=lora)] == [0, 0]
