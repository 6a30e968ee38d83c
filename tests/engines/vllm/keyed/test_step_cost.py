"""`KeyedScheduler` works only on what a step or a part brings, and still sees each change."""

import pytest

from engines.lmcache.rig import BLOCK, prompt
from engines.vllm.builders import RELEASE, build_request, lora_request, write_adapter
from engines.vllm.counting import count  # noqa: F401
from engines.vllm.keyed.harness import Stream, digests, hit, keyed
from keyengine import Keys, Request, Tracker
from keyengine.adapters.common.lora_files import LoRAFiles
from keyengine.adapters.vllm import fields
from keyengine.adapters.vllm.scheduler.hasher import BlockHasher

# ruff: noqa: F811


def test_a_step_looks_at_no_request_that_it_does_not_schedule(count, tmp_path):
    engine = keyed()
    lora = lora_request("a", write_adapter(tmp_path / "a", "weights"))
    parked = engine.add(prompt(40), lora=lora, resumable=True)
    running = engine.add(prompt(40), max_tokens=20)
    engine.drain(until=lambda: parked.num_output_tokens and running.num_output_tokens)
    count(LoRAFiles, "now")
    calls = count(BlockHasher, "before_step")
    for _ in range(5):
        engine.step()
    assert calls == {"before_step": 5}


@pytest.mark.parametrize(("between", "hit_tokens"), [("base", 80), ("new", 32)])
def test_a_stream_that_waited_through_other_weights_names_no_more(tmp_path, between, hit_tokens):
    file = tmp_path / "version"
    file.write_text("base")
    engine = keyed(options={"keyengine.weight_version_file": str(file)})
    stream = Stream(engine, prompt(40), max_tokens=2)
    file.write_text(between)
    engine.step()
    file.write_text("base")
    stream.send(prompt(40))
    stream.close()
    assert hit(engine, Request(list(stream.built.all_token_ids))) == hit_tokens


@pytest.mark.parametrize(("is_rewritten", "hit_tokens"), [(False, 80), (True, 32)])
def test_a_stream_whose_lora_changed_while_it_waited_names_no_more(
    tmp_path, is_rewritten, hit_tokens
):
    lora, twin = (lora_request(name, write_adapter(tmp_path / name, "old")) for name in "ab")
    engine = keyed()
    built = engine.add(prompt(40), lora=lora, resumable=True)
    engine.drain(until=lambda: built.num_output_tokens)
    if is_rewritten:
        write_adapter(lora.lora_path, "rewritten")
    part = build_request(prompt(41), lora=lora, request_id=built.request_id, resumable=True)
    engine.scheduler.add_request(part)
    engine.drain(until=lambda: built.num_tokens > 81)
    later = engine.add(Request(list(built.all_token_ids)), lora=twin)
    engine.drain(until=lambda: later.num_output_tokens)
    assert engine.result(later).hit == hit_tokens


def test_a_generated_block_reads_no_earlier_digest(monkeypatch):
    engine = keyed()
    built = engine.add(prompt(100), max_tokens=40)
    listed, digest_list = [], Keys.digest_list

    def list_and_note(keys, start=0):
        listed.append(digest_list(keys, start))
        return listed[-1].copy()

    with monkeypatch.context() as patch:
        patch.delattr(Keys, "digests")
        patch.setattr(Keys, "digest_list", list_and_note)
        engine.drain()
    assert [len(each) for each in listed] == [1, 1]
    assert built.block_hashes == digests(engine, Request(list(built.all_token_ids)))


def test_a_stream_s_tokens_and_media_are_each_read_about_once(monkeypatch):
    engine = keyed()
    stream = Stream(engine, prompt(20), max_tokens=4 * BLOCK)
    read_tokens, read_records = [], []
    extend, unusual = Tracker.extend, fields._unusual_fields

    def note_tokens(tracker, tokens, media):
        read_tokens.extend(tokens)
        extend(tracker, tokens, media)

    def note_record(record, prefix):
        read_records.append(prefix)
        return unusual(record, prefix)

    monkeypatch.setattr(Tracker, "extend", note_tokens)
    monkeypatch.setattr(fields, "_unusual_fields", note_record)
    for number in range(6):
        stream.send(prompt(3, (f"frame {number}", 20), 3))
    assert read_records.count("mm_features.") == 6
    # Output is read again with the part that makes it a piece of the prompt.
    assert 0 < len(read_tokens) < 2 * stream.built.num_tokens


@pytest.mark.skipif(RELEASE < (0, 32), reason="this release has no file tier")
def test_the_offloading_connector_forgets_the_block_whose_token_a_part_replaced(tmp_path):
    from engines.vllm.keyed.file_tier import FileTierEngine

    with FileTierEngine(tmp_path, True) as engine:
        stream = Stream(engine, prompt(3 * BLOCK - 4), max_tokens=4)
        stream.send(prompt(40))
        whole = Request(list(stream.built.all_token_ids))
        stream.close()
    with FileTierEngine(tmp_path, True) as reader:
        assert hit(reader, whole) == 5 * BLOCK
