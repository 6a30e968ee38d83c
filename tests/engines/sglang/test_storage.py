"""The plugin on SGLang's real storage path. A restart leaves only what the backend holds."""

import hashlib
import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from sglang.srt import runtime_context
from sglang.srt.lora import lora_manager
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers.io_struct import (
    CheckWeightsReqInput,
    ReleaseMemoryOccupationReqInput,
    UpdateWeightFromDiskReqInput,
)
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components import weight_updater
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer
from sglang.srt.mem_cache.utils import get_hash_str

from engines.sglang.builders import IMAGE, item, make_req
from engines.sglang.server import PAGE, Server, stored
from keyengine import ConfigError, Media, Request
from support import write_config

TEXT = list(range(1, 44))
PICTURED = [*range(1, 19), *[IMAGE] * 12, *range(30, 43)]
A, B = (hashlib.sha256(name).digest() for name in (b"a", b"b"))
STOCK = {"radix_cache_backend": None}


@pytest.mark.parametrize("core", ["python", "rust"])
@pytest.mark.parametrize("mode", ["cache", "buffer_only"])
def test_pages_are_stored_under_the_keys_that_anyone_can_compute(start, tmp_path, core, mode):
    server = start(core=core, hicache_host_memory_mode=mode)
    server.serve(make_req(PICTURED, item(A, (18, 29)), cache_salt="acme"), output=range(50, 60))
    request = Request([*PICTURED, *range(50, 60)], [Media(A.hex(), 18, 12)], cache_salt="acme")
    expected = sorted(server.cache.key_engine.keys(request).texts())
    assert [name[: len(expected[0])] for name in stored(tmp_path)] == expected
    assert len(expected) == 6


@pytest.mark.parametrize("core", ["python", "rust"])
@pytest.mark.parametrize("media_prefix", [False, True])
def test_after_a_restart_the_same_image_hits_and_another_misses(start, core, media_prefix):
    def serve(identity):
        req = make_req(PICTURED, item(identity, (18, 29)), media_prefix=media_prefix)
        return start(core=core).serve(req)

    assert [serve(A), serve(B), serve(A), serve(B)] == [0, 16, 40, 40]


def test_a_prefetch_goes_on_from_what_the_device_holds(start):
    start().serve(make_req(TEXT))
    server = start()
    assert [server.serve(make_req(TEXT[:20])), server.serve(make_req(TEXT))] == [16, 40]


def test_salts_and_extra_keys_do_not_share(start):
    fields = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}]
    for expected in (0, 40):
        server = start()
        assert [server.serve(make_req(TEXT, **each), each) for each in fields] == [expected] * 4


def test_with_eagle_a_page_depends_on_the_next_token(start):
    prompts = [TEXT, TEXT, [*TEXT[:16], 99, *TEXT[17:]]]
    assert [start(eagle=True).serve(make_req(tokens)) for tokens in prompts] == [0, 40, 8]


ROPE = json.dumps({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}})


@pytest.mark.parametrize(
    "change",
    [
        {"overrides": ROPE},
        {"weight_version": "2"},
        {"mm_process_config": {"image": {"max_pixels": 9}}},
    ],
)
def test_another_configuration_misses(start, change):
    runs = [({}, "old"), (change, "new"), (change, "new"), ({}, "old")]
    assert [start(**each).serve(make_req(TEXT), kv) for each, kv in runs] == [0, 0, 40, 40]


def test_without_the_plugin_the_detector_fires_for_another_rope(start):
    start(**STOCK).serve(make_req(TEXT), "old")
    with pytest.raises(AssertionError, match="another request's"):
        start(**STOCK, overrides=ROPE).serve(make_req(TEXT), "new")


@pytest.fixture
def load_adapter(tmp_path, monkeypatch):
    """Calls the real `LoRAManager.load_lora_weights`. Only the GPU's `LoRAAdapter` is left out."""
    adapter = SimpleNamespace(initialize_weights=lambda: None, embedding_layers={})
    monkeypatch.setattr(lora_manager, "LoRAAdapter", lambda *arguments, **options: adapter)

    def load(weight, folder="adapter", **fields):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "adapter_config.json").write_text('{"r": 1}')
        if weight is not None:
            save_file(
                {"w": torch.tensor([weight])}, tmp_path / folder / "adapter_model.safetensors"
            )
        ref = LoRARef(lora_name="sql", lora_path=str(tmp_path / folder), **fields)
        unused = (
            "base_hf_config",
            "load_config",
            "lora_backend",
            "base_model",
            "speculative_algorithm",
        )
        manager = SimpleNamespace(configs={ref.lora_id: None}, loras={}, **dict.fromkeys(unused))
        lora_manager.LoRAManager.load_lora_weights(manager, ref)
        assert manager.loras == {ref.lora_id: adapter}
        return ref.lora_id

    return load


def test_an_adapter_is_known_by_its_content_and_not_by_its_id(start, load_adapter):
    def serve(weight, **fields):
        server = start()
        return server.serve(make_req(TEXT, lora_id=load_adapter(weight, **fields)), weight)

    at_launch = {"lora_id": LoRARef.deterministic_id("sql", "adapter")}
    assert [serve(1, **at_launch), serve(2, **at_launch), serve(1, folder="moved")] == [0, 0, 40]


def test_other_weights_under_the_same_id_bypass(start, load_adapter):
    server = start()
    for weight in (1, 1, 2, 1):
        server.flush()
        server.serve(make_req(TEXT, lora_id=load_adapter(weight, lora_id="a" * 32)), weight)
    assert server.cache.bypasses == {"adapter_unknown": 2}


def test_a_request_that_is_cut_back_gets_the_keys_of_what_it_holds_then(start):
    server, req = start(), make_req(TEXT[:20])
    req.output_ids.extend([7] * 30)
    server.cache.namer.note(req)
    del req.output_ids[:]
    server.serve(req, output=TEXT[20:])
    assert start().serve(make_req(TEXT)) == 40


def test_an_adapter_of_unknown_content_bypasses_storage_alone(start, load_adapter, tmp_path):
    server = start()
    lora_id = load_adapter(None)
    assert [server.serve(make_req(TEXT, lora_id=lora_id)) for _ in range(2)] == [0, 40]
    assert (stored(tmp_path), server.cache.bypasses) == ([], {"adapter_unknown": 2})


@pytest.mark.parametrize("arguments", [{}, STOCK])
def test_an_extra_key_that_spells_an_adapters_id_is_kept_from_its_kv(
    start, load_adapter, arguments
):
    server = start(**arguments)
    lora_id = load_adapter(1)
    assert server.serve(make_req(TEXT, extra_key=lora_id), "base") == 0
    if arguments is STOCK:
        with pytest.raises(AssertionError, match="another request's"):
            server.serve(make_req(TEXT, lora_id=lora_id), "adapter")
    else:
        assert server.serve(make_req(TEXT, lora_id=lora_id), "adapter") == 0
        assert server.cache.bypasses == {"ambiguous_in_sglang": 1}


def test_a_bypassed_request_neither_reads_nor_writes(start, tmp_path):
    server = start()
    server.serve(make_req(TEXT[:20]))
    before = stored(tmp_path)
    assert server.serve(make_req(TEXT, token_type_ids=[1] * len(TEXT)), "typed") == 0
    assert stored(tmp_path) == before
    assert server.serve(make_req(TEXT)) == 16


def test_the_kv_of_a_request_with_an_unlisted_field_reaches_no_other(start, tmp_path):
    def shifted():
        req = make_req(TEXT)
        req.position_shift = 3
        return req

    server = start()
    assert [server.serve(shifted(), "shifted"), server.serve(make_req(TEXT))] == [0, 0]
    assert server.cache.bypasses == {"unlisted_field": 1}
    assert start().serve(shifted(), "shifted") == 0
    write_config(tmp_path / "ke.toml", {"revision": "1", "waive": ["position_shift"]})
    assert start().serve(shifted()) == 40


def update_weights(server, version, flush=True):
    """Goes through SGLang's real updater, around a model runner that has nothing to load."""
    scheduler = SimpleNamespace(wait_for_launched_forward=lambda: None, request_lists=dict)
    scheduler.record_weight_version_change = Scheduler.record_weight_version_change.__get__(
        scheduler
    )
    loader = SimpleNamespace(update_weights_from_disk=lambda *arguments, **options: (True, ""))

    class Updater(SchedulerWeightUpdaterManager):
        def __post_init__(self):
            pass

        def _weight_update_error(self, operation):
            return None

        def _select_runners(self):
            return [("target", SimpleNamespace(weight_updater=loader))]

    unused = dict.fromkeys(("tp_worker", "draft_worker", "memory_saver_adapter", "is_fully_idle"))
    updater = Updater(scheduler=scheduler, flush_cache=lambda **_: server.flush() or True, **unused)
    call = UpdateWeightFromDiskReqInput(model_path="new", weight_version=version, flush_cache=flush)
    assert updater.update_weights_from_disk(call).success


def test_new_weights_get_new_keys(start):
    server = start()
    server.serve(make_req(TEXT), "old")
    update_weights(server, "2")
    assert runtime_context.get_serving().weight_version == "2"
    assert server.serve(make_req(TEXT), "new") == 0
    assert start(weight_version="2").serve(make_req(TEXT), "new") == 40


@pytest.mark.parametrize(("version", "flush"), [(None, True), ("2", False)])
def test_new_weights_without_a_version_or_a_flush_bypass(start, tmp_path, version, flush):
    server = start()
    server.serve(make_req(TEXT[:20]), "old")
    before = stored(tmp_path)
    update_weights(server, version, flush)
    assert server.serve(make_req(TEXT), "new" if flush else "old") == (0 if flush else 16)
    assert (stored(tmp_path), server.cache.bypasses) == (before, {"weights_updated": 1})
    update_weights(server, "3")
    server.serve(make_req(TEXT), "newer")
    assert len(stored(tmp_path)) == len(before) + 5


SAVER = {"enable_memory_saver": True}
RELEASE = "release_memory_occupation"


@pytest.mark.parametrize(
    ("arguments", "method", "call", "are_lost"),
    [
        ({}, "check_weights", CheckWeightsReqInput(action="reset_tensors"), True),
        ({}, "check_weights", CheckWeightsReqInput(action="checksum"), False),
        (SAVER, RELEASE, ReleaseMemoryOccupationReqInput(), True),
        (SAVER, RELEASE, ReleaseMemoryOccupationReqInput(tags=["weights"]), True),
        (SAVER, RELEASE, ReleaseMemoryOccupationReqInput(tags=["kv_cache"]), False),
        (
            SAVER | {"enable_weights_cpu_backup": True},
            RELEASE,
            ReleaseMemoryOccupationReqInput(),
            False,
        ),
        ({}, RELEASE, ReleaseMemoryOccupationReqInput(), False),
    ],
)
def test_nothing_is_stored_once_the_weights_are_lost(
    start, tmp_path, monkeypatch, arguments, method, call, are_lost
):
    """SGLang's real methods, with stand-ins for the model, its memory and the other ranks."""
    server = start(**arguments)
    monkeypatch.setattr(weight_updater, "control_request_all_gather_object", lambda own: [own])
    monkeypatch.setattr(weight_updater, "control_request_barrier", lambda: None)
    monkeypatch.setattr(torch.get_device_module(), "synchronize", lambda: None)
    updater = mock.MagicMock(scheduler=None, offload_tags=set())
    assert getattr(SchedulerWeightUpdaterManager, method)(updater, call).success
    server.flush()
    server.serve(make_req(TEXT))
    assert len(stored(tmp_path)) == (0 if are_lost else 5)
    update_weights(server, "2")
    server.serve(make_req(TEXT))
    assert len(stored(tmp_path)) == (5 if are_lost else 10)


def test_without_the_plugin_the_detector_fires_for_new_weights(start):
    server = start(**STOCK)
    server.serve(make_req(TEXT), "old")
    update_weights(server, "2")
    with pytest.raises(AssertionError, match="another request's"):
        server.serve(make_req(TEXT), "new")


def test_a_backend_that_is_attached_later_gets_the_keys_too(start, tmp_path):
    start().serve(make_req(TEXT))
    server = start(hicache_storage_backend=None)
    settings = Server.backend_settings(tmp_path / "kv")
    assert server.cache.attach_storage_backend("file", settings, None, "wait_complete")[0]
    assert server.serve(make_req(TEXT)) == 40


def test_a_zero_copy_backend_gets_the_keys_too(start, tmp_path):
    hits = [start(hicache_storage_backend="fast_file").serve(make_req(TEXT)) for _ in range(2)]
    assert hits == [0, 40]
    assert sum(name.startswith("ke2.") for name in stored(tmp_path)) == 5


def test_the_pages_of_further_pools_are_renamed_too(start, tmp_path):
    server, req = start(), make_req(TEXT[:9])
    server.serve(req)
    controller = server.cache.cache_controller
    backend, [page] = controller.storage_backend, get_hash_str(req.origin_input_ids[:8], None, PAGE)
    backend.register_mem_host_pool_v2(controller.storage_host_pool, PoolName.SWA)
    named, unnamed = (
        [PoolTransfer(PoolName.SWA, torch.arange(PAGE), keys=[k])] for k in (page, "0" * 64)
    )
    assert backend.batch_exists_v2([page], named).kv_hit_pages == 0
    for call in (backend.batch_set_v2, backend.batch_get_v2):
        assert [call(each)[PoolName.SWA] for each in (named, unnamed)] == [[True], [False]]
    assert backend.batch_exists_v2([page], named).kv_hit_pages == 1
    assert [name[:4] for name in stored(tmp_path)] == ["ke2."] * 2


def test_what_the_plugin_cannot_serve_fails_at_start_up(start, tmp_path):
    with pytest.raises(ConfigError, match="--enable-hierarchical-cache"):
        start(enable_hierarchical_cache=False)
    for settings, problem in [
        ({"revision": "1", "chunk_size": 16}, "chunk_size"),
        ({}, "revision"),
    ]:
        write_config(tmp_path / "ke.toml", settings)
        with pytest.raises(ConfigError, match=problem):
            start()
