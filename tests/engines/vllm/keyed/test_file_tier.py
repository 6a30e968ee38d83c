"""`KeyedScheduler` names what vLLM's own connectors store."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from vllm.config import WeightTransferConfig

from engines.lmcache import rig
from engines.lmcache.rig import Engine, WrongKV, kv_cache_config, prompt
from engines.vllm.builders import RELEASE, lora_request, write_adapter
from engines.vllm.keyed.harness import digests, hit, keyed, settings
from keyengine import Config, ConfigError
from keyengine.adapters.vllm.scheduler.connectors import Connectors
from support import BASE, ROOT

if RELEASE < (0, 32):
    pytest.skip("this release has no file tier", allow_module_level=True)

from engines.vllm.keyed.file_tier import MEMORY, OFFLOADING, FileTierEngine, with_files


@pytest.fixture
def start(tmp_path):
    """Starts engines that share one folder."""
    with ExitStack() as engines:

        def start_engine(is_keyed=True, **how):
            return engines.enter_context(FileTierEngine(tmp_path / "files", is_keyed, **how))

        yield start_engine


@pytest.fixture
def revision(monkeypatch):
    """From now on the model's name resolves to another commit, as after a push to its hub."""
    build = rig.build_config

    def move_to(commit):
        def build_at_commit(*args, **kwargs):
            config = build(*args, **kwargs)
            model = config.model_config
            model.hf_config._commit_hash = commit
            if hasattr(model.revision, "resolved"):
                model.revision = None
            return config

        monkeypatch.setattr(rig, "build_config", build_at_commit)

    return move_to


def test_a_new_revision_reads_stock_s_old_files_and_not_these(start, revision):
    asked = prompt(20, ("red", 30), 20)
    assert [hit(start(is_keyed), asked) for is_keyed in (True, False, True)] == [0, 0, 64]
    revision("f" * 40)
    ours, control = start(), start(False)
    ours.weights = control.weights = "new"
    assert hit(ours, asked) == 0
    with pytest.raises(WrongKV):
        hit(control, asked)


def test_the_files_are_named_alike_with_vllm_s_own_cache_off(start):
    asked = prompt(40)
    assert [hit(start(prefix_caching=is_on), asked) for is_on in (False, True)] == [0, 32]


def test_the_files_of_another_layout_are_not_read(start, monkeypatch):
    asked = prompt(40)
    assert [hit(start(is_keyed), asked) for is_keyed in (True, False)] == [0, 0]
    monkeypatch.setattr(
        "engines.lmcache.releases.resolve_kv_layout",
        lambda config: setattr(config.cache_config, "kv_cache_layout", "LBNHC"),
    )
    assert [hit(start(is_keyed), asked) for is_keyed in (True, False, True)] == [0, 32, 32]


def test_kv_made_after_a_change_is_not_filed_under_names_from_before_it(start, tmp_path):
    file, asked = tmp_path / "version", prompt(100)
    file.write_text("base")
    options = {"keyengine.weight_version_file": str(file)}
    engine = start(options=options, budget=32)
    engine.add(asked)
    engine.drain(until=lambda: engine.scheduler.running)
    engine.weights = "new"
    file.write_text("new")
    engine.drain()
    file.write_text("base")
    assert hit(start(options=options), asked) == 32


def test_nor_is_that_of_a_request_that_was_looked_up_and_waited(start, tmp_path):
    file, asked = tmp_path / "version", prompt(100)
    file.write_text("base")
    options = {"keyengine.weight_version_file": str(file)}
    engine = start(options=options)
    built = engine.add(asked)
    engine.step()
    assert not built.num_computed_tokens  # the files are searched in the background
    engine.weights = "new"
    file.write_text("new")
    engine.drain()
    reader = start(options=options)
    reader.weights = "new"
    assert hit(reader, asked) == 96
    file.write_text("base")
    assert hit(start(options=options), asked) == 0


def test_a_lora_that_is_new_to_an_engine_is_not_shared_and_is_counted(start, tmp_path):
    one, other, asked = start(), start(), prompt(40)
    lora = lora_request("a", write_adapter(tmp_path / "a", "new"))
    assert [hit(engine, asked, lora=lora) for engine in (one, one, other)] == [0, 32, 0]
    assert one.scheduler.bypasses == {"adapter_new": 2}


def test_offloading_to_memory_alone_keeps_the_plain_digests():
    engine, asked = Engine(None, MEMORY, transfer=OFFLOADING, **settings()), prompt(40)
    assert digests(engine, asked) == digests(keyed(), asked)


def test_the_children_of_a_multi_connector_are_found(start, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/vllm_connector")
    example = {
        "kv_connector": "DirectoryConnector",
        "kv_connector_module_path": "directory_connector",
        "kv_connector_extra_config": {"store": str(tmp_path / "store")},
    }
    files = OFFLOADING | {"kv_connector_extra_config": with_files(tmp_path / "other")}
    children = [child | {"kv_role": "kv_both"} for child in (files, example)]
    several = OFFLOADING | {"kv_connector": "MultiConnector"}
    engine = Engine(None, {"connectors": children}, transfer=several, **settings())
    asked = prompt(40)
    assert digests(engine, asked) == digests(start(), asked) != digests(keyed(), asked)
    engine.connector._connectors[1].adapter.set_weight_version("2")
    assert engine.scheduler.key_engine.config.namespace["weight_version"] == "2"
    engine.scheduler.shutdown()


def test_weights_with_no_name_are_refused_where_kv_is_shared():
    how = settings(parts={"weight_transfer_config": WeightTransferConfig()})
    with pytest.raises(ConfigError, match="weight_version_file"):
        Engine(None, MEMORY, transfer=OFFLOADING, **how)


def connector(name, options=None):
    """Mooncake's store and NIXL need libraries and servers. Their names and options decide."""
    transfer = SimpleNamespace(kv_connector_extra_config=options or {})
    return type(name, (), {"_kv_transfer_config": transfer})()


@pytest.mark.parametrize(
    ("connectors", "adapters", "folded"),
    [
        ([("NixlConnector",)], 0, ""),
        ([("NixlConnector",), ("Custom",)], 1, ""),
        ([("Custom",), ("UMBPStoreConnector",)], 1, "device world_size groups"),
        ([("MooncakeStoreConnector",)], 0, "device world_size groups"),
        ([("MooncakeStoreConnector", {"store_tp_size": 4})], 0, "device groups"),
        ([("Custom",), ("OffloadingConnector", with_files("folder"))], 1, "device"),
        ([("OffloadingConnector", {"spec_name": "Custom"})], 0, "device world_size groups"),
    ],
)
def test_what_a_connector_s_names_lack_is_folded_in(connectors, adapters, folded):
    several = SimpleNamespace(_connectors=[connector(*each) for each in connectors])
    config = Config.load(BASE, layout={"device": "cuda"})
    layout = Connectors(several, adapters).unnamed_layout(config, kv_cache_config(8))
    assert list(layout) == folded.split()
