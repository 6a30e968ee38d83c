"""`to_request` and `VLLMAdapter` against the real Request class of the installed release."""

import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from vllm.config import LoRAConfig
from vllm.v1.engine.input_processor import InputProcessor

from engines.vllm.builders import (
    HAS_EMBEDS_MASK,
    LLM,
    RELEASE,
    build_config,
    build_request,
    content_id,
    lora_request,
    to_feature,
    write_adapter,
)
from keyengine import LoRA, Media, PromptEmbeds, Request, RequestError, adapter_digest
from keyengine.adapters.vllm import VLLMAdapter, to_request
from keyengine.logs import read_log
from support import make_engine, shared_chunks

TOKENS = list(range(100, 140))
PLAIN = Request(TOKENS)
ENGINE = make_engine(chunk_size=8)


def keys(request, **how):
    return ENGINE.keys(to_request(build_request(request, **how)))


def adapter_with(config=None, **options):
    options = {f"keyengine.{name}": value for name, value in options.items()}
    options["keyengine.config"] = config
    adapter = VLLMAdapter(build_config(LLM, options=options), chunk_size=8)
    time.sleep(0.02)  # file times lag the clock by a tick
    return adapter


def chain(adapter, request=PLAIN, **how):
    """The keys that a new request gets, or None if it bypasses the cache."""
    plan = adapter.track(build_request(request, **how)).start()
    return plan.reads[0] if plan.reads else None


def test_importing_the_adapters_loads_no_engine():
    script = (
        "import sys, keyengine.adapters.vllm, keyengine.adapters.lmcache;"
        "sys.exit(bool({'vllm', 'lmcache', 'torch', 'zmq'} & sys.modules.keys()))"
    )
    subprocess.run([sys.executable, "-P", "-c", script], check=True)


@pytest.mark.parametrize(
    "identity",
    [
        {},
        {"mm": [Media("content:a", 9, 10), Media("b", 20, 30), Media("sound in b", 22, 3)]},
        {"cache_salt": "a/b"},
        {"lora": "sql"},
        {"tags": {"team": "a", "tier": 2}, "request_configs": {"lmcache.ttl": 60}},
    ],
    ids=lambda identity: next(iter(identity), "text"),
)
def test_a_request_comes_back_whole(identity):
    request = Request(TOKENS, **identity)
    assert to_request(build_request(request)) == request


def test_output_tokens_are_part_of_the_request():
    built = build_request(PLAIN)
    built.append_output_token_ids([7, 8])
    assert to_request(built) == Request([*TOKENS, 7, 8])


def test_something_else_is_refused_by_name():
    with pytest.raises(RequestError, match="pass a vllm.v1.request.Request"):
        to_request(PLAIN)


def test_an_adapter_is_its_content_whatever_its_name_path_or_slot(tmp_path):
    first, copy = (write_adapter(tmp_path / name, "one") for name in ("first", "copy"))
    read = to_request(build_request(PLAIN, lora=lora_request("a", first)))
    assert read.lora == LoRA("a", adapter_digest(first))
    assert keys(PLAIN, lora=lora_request("b", copy)) == ENGINE.keys(read)
    time.sleep(0.02)
    write_adapter(first, "two")
    assert shared_chunks(keys(PLAIN, lora=lora_request("a", first)), ENGINE.keys(read)) == 0


def test_the_tower_prefix_is_left_to_legacy_keys(tmp_path):
    processor = SimpleNamespace(lora_config=LoRAConfig(enable_tower_connector_lora=True))
    image, requests = content_id("image"), []
    for name in ("a", "b:c"):
        lora = lora_request(name, write_adapter(tmp_path / name, "same"))
        seen = InputProcessor._get_mm_identifier(processor, image, lora)
        assert seen != image
        item = Media(image, 9, 10, legacy_identifier=seen)
        requests.append(to_request(build_request(Request(TOKENS, mm=[item]), lora=lora)))
        assert requests[-1].mm == (item,)
    assert ENGINE.keys(requests[0]) == ENGINE.keys(requests[1])
    old = make_engine(chunk_size=8, legacy={"pythonhashseed": "0"})
    assert old.legacy_keys(requests[0])[1] != old.legacy_keys(requests[1])[1]


def test_embedding_prompts_of_one_length_differ_from_the_changed_row():
    blank, rows = Request([0] * 40), torch.randn(40, 4).to(torch.bfloat16)
    changed = rows.clone()
    changed[20, 0] += 1
    assert keys(blank, embeds=rows) == keys(blank, embeds=rows.clone())
    assert shared_chunks(keys(blank, embeds=rows), keys(blank, embeds=changed)) == 2
    assert shared_chunks(keys(blank, embeds=rows), keys(blank)) == 0


if HAS_EMBEDS_MASK:

    def test_the_mask_says_which_rows_count():
        rows, mask = torch.zeros(40, 4), [position < 20 for position in range(40)]
        read = to_request(build_request(PLAIN, embeds=rows, is_token_ids=mask))
        assert read.prompt_embeds == PromptEmbeds.from_array(rows, mask)
        assert read.tokens.tolist() == TOKENS[:20] + [0] * 20
        blank, other = Request([0] * 40), [position < 30 for position in range(40)]
        one, two = (keys(blank, embeds=rows, is_token_ids=m) for m in (mask, other))
        assert shared_chunks(one, two) == 2


@pytest.mark.parametrize(
    ("identifier", "reason"),
    [
        ("uuid:" * (RELEASE >= (0, 35)) + "1", "untrusted_uuid"),
        ("uuid:" * (RELEASE >= (0, 35)) + "renderer0-mm-1-image-0", "counter_id"),
        ("x" * 5000, "limit"),
    ],
    ids=["uuid", "counter", "long"],
)
def test_a_request_that_cannot_be_keyed_bypasses_and_is_counted_once(identifier, reason):
    adapter, built = adapter_with(), build_request(Request(TOKENS, mm=[Media("x", 9, 10)]))
    built.mm_features[0].identifier = built.mm_features[0].mm_hash = identifier
    tracked = adapter.track(built)
    assert tracked.start().reads == tracked.start().reads == tracked.plan().writes == ()
    assert adapter.bypasses == {reason: 1}
    assert chain(adapter, Request(TOKENS, mm=[Media(content_id("x"), 9, 10)]))


def test_a_salt_makes_a_client_s_uuid_safe():
    item = Media("uuid:" * (RELEASE >= (0, 35)) + "1", 9, 10)
    assert chain(adapter_with(), Request(TOKENS, mm=[item], cache_salt="acme"))


def test_the_tracker_follows_a_streaming_request_as_the_scheduler_edits_it():
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import StreamingUpdate

    adapter, chains = adapter_with(), []
    scheduler = SimpleNamespace(
        log_stats=False,
        collect_stats=False,
        max_model_len=99,
        hash_block_size=8,
        num_sampled_tokens_per_step=1,
        _refresh_queued_workload=id,
    )
    for image in ("a", "b"):
        built = build_request(PLAIN, resumable=True)
        tracked = adapter.track(built)
        tracked.start()
        built.append_output_token_ids(list(range(1, 9)))
        built.num_computed_tokens = 47
        tracked.plan()
        feature = to_feature(Media(content_id(image), 2, 10))
        update = StreamingUpdate([feature], [50] * 20, 1, 0.0, built.sampling_params)
        Scheduler._update_request_as_session(scheduler, built, update)
        whole = Request([*TOKENS, *range(1, 8), *[50] * 20], [Media(content_id(image), 49, 10)])
        chains.append(tracked.plan().writes[0])
        assert chains[-1] == adapter.engine.keys(whole)
    assert shared_chunks(*chains) == 6


class TestAdapterFiles:
    def test_a_change_stops_the_slot_for_good_and_no_other(self, tmp_path):
        a, b = (lora_request(name, write_adapter(tmp_path / name, name)) for name in "ab")
        adapter = adapter_with()
        running = adapter.track(build_request(PLAIN, lora=a))
        assert running.start().writes
        write_adapter(a.lora_path, "new")
        assert running.plan().writes == ()
        write_adapter(a.lora_path, "a")
        assert chain(adapter, lora=a) is None
        assert chain(adapter, lora=b)
        assert adapter.bypasses == {"adapter_changed": 2}

    def test_a_slot_that_moves_keeps_its_keys_only_with_the_same_content(self, tmp_path):
        folders = [write_adapter(tmp_path / str(n), w) for n, w in enumerate(("a", "a", "b"))]
        adapter = adapter_with()
        first, moved, other = (chain(adapter, lora=lora_request("a", f, slot=1)) for f in folders)
        assert first and moved == first and other is None

    def test_files_newer_than_the_engine_need_trust(self, tmp_path):
        strict, trusting = adapter_with(), adapter_with(trust_new_adapters=True)
        lora = lora_request("a", write_adapter(tmp_path, "a"))
        assert chain(strict, lora=lora) is None and strict.bypasses == {"adapter_new": 1}
        assert chain(trusting, lora=lora) == chain(adapter_with(), lora=lora)

    def test_a_link_that_was_pointed_at_old_files_is_new(self, tmp_path):
        folder, adapter = write_adapter(tmp_path / "old", "a"), adapter_with()
        (tmp_path / "current").symlink_to(folder)
        assert chain(adapter, lora=lora_request("a", tmp_path / "current")) is None

    @pytest.mark.parametrize("path", ["/no/such/adapter", "no-such/repository", "{empty}"])
    def test_without_files_a_name_is_not_enough(self, path, tmp_path):
        adapter = adapter_with()
        assert chain(adapter, lora=lora_request("a", path.format(empty=tmp_path))) is None
        assert adapter.bypasses == {"adapter_unreadable": 1}

    def test_nothing_is_stored_on_top_of_vllm_s_own_stale_blocks(self, tmp_path):
        adapter = adapter_with(trust_new_adapters=True)
        old = chain(adapter, lora=lora_request("a", write_adapter(tmp_path, "old")))
        time.sleep(0.02)
        built = build_request(PLAIN, lora=lora_request("a", write_adapter(tmp_path, "new")))
        tracked = adapter.track(built)
        assert shared_chunks(tracked.start().writes[0], old) == 0
        assert tracked.start(local_hit_tokens=16).writes == ()
        adapter.prefix_cache_was_reset()
        assert tracked.start(local_hit_tokens=16).writes


def test_the_hook_moves_to_a_new_namespace_and_stops_what_was_running():
    adapter = adapter_with()
    before, running = chain(adapter), adapter.track(build_request(PLAIN))
    running.start()
    adapter.set_weight_version(None)
    assert chain(adapter) is None
    adapter.set_weight_version("step 7")
    assert running.plan().writes == ()
    assert shared_chunks(chain(adapter), before) == 0
    assert running.start().writes[0] == chain(adapter)  # preempted, so it starts from nothing
    assert adapter.bypasses == {"weights_unknown": 1, "weights_changed": 1}


def test_legacy_keys_are_not_used_after_a_weight_update():
    legacy = {"pythonhashseed": "0", "clean_for": adapter_with().engine.namespace_id}
    for phase, chains in (("legacy", [[1], []]), ("dual", [[2, 1], [2]])):
        adapter = adapter_with({"phase": phase, "legacy": legacy})
        for expected in chains:
            plan = adapter.track(build_request(PLAIN)).start()
            assert [keys.schema for keys in plan.reads] == expected
            adapter.set_weight_version("2")


def test_the_log_holds_each_request_and_says_which_wrote_no_legacy_entry(tmp_path):
    log, config = tmp_path / "log", {"phase": "legacy", "legacy": {"pythonhashseed": "0"}}
    adapter = adapter_with(config, request_log=log)
    requests = [Request(TOKENS, [Media(content_id("a"), 9, 10)]), Request(TOKENS, cache_salt="s")]
    for request in requests:
        tracked = adapter.track(build_request(request))
        tracked.start()
        tracked.finish()
    adapter.close()
    entries = [(entry.request, entry.bypassed) for entry in read_log(log)]
    assert entries == [(requests[0], False), (requests[1], True)]
    assert adapter.bypasses == {"legacy_cache_salt": 1}


@pytest.mark.parametrize("regrown", [[9], [9, 10, 11, 12, 13, 14, 15, 16, 17]], ids=len)
def test_the_tracker_sees_an_empty_part_replace_the_only_output_token(regrown):
    adapter = adapter_with()
    built = build_request(Request(TOKENS[:-1]), resumable=True)
    tracked = adapter.track(built)
    tracked.start()
    built.append_output_token_ids(8)
    before = tracked.plan().writes[0]
    del built._all_token_ids[-1:]
    built.append_output_token_ids(regrown)
    after = tracked.plan().writes[0]
    assert after == adapter.engine.keys(Request([*TOKENS[:-1], *regrown]))
    assert shared_chunks(before, after) == len(before) - 1
