"""What `keyengine.write_config` says, as a real scheduler and a real core change their weights."""

from contextlib import closing
from unittest import mock

import pytest

from engines.lmcache.rig import prompt
from engines.vllm.builders import LLM, build_config, build_request, lora_request, write_adapter
from engines.vllm.keyed.harness import keyed, with_core
from engines.vllm.keyed.test_weights import in_place, rewrite
from keyengine import IdentityError, adapter_digest
from keyengine._util.held_file import HeldFile
from keyengine.adapters.vllm import PublishedConfig, VLLMAdapter
from support import wait_until


@pytest.fixture
def file(tmp_path):
    return tmp_path / "resolved.toml"


@pytest.fixture
def writing(file):
    return {"keyengine.write_config": str(file)}


@pytest.fixture
def lora(tmp_path):
    return lora_request("a", write_adapter(tmp_path / "a", "old"))


def digest_of(file, name="a"):
    """Or the reason why there is none."""
    try:
        return PublishedConfig(file).lora(name).digest
    except IdentityError as error:
        return error.reason


def test_a_connector_s_file_follows_set_weight_version(file, writing):
    with closing(VLLMAdapter(build_config(LLM, options=writing))) as adapter:
        published = PublishedConfig(file)
        namespaces = set()
        for version in ("1", "2", "1"):
            adapter.set_weight_version(None)
            with pytest.raises(IdentityError, match="no version names"):
                published.engine()
            adapter.set_weight_version(version)
            assert published.engine().config == adapter.engine.config
            namespaces.add(adapter.engine.namespace_id)
    assert len(namespaces) == 2 and published.lora(LLM) is None


def test_in_phase_legacy_an_update_leaves_the_weights_unknown(file, writing):
    legacy = {"phase": "legacy", "legacy": {"algorithm": "sha256_cbor"}}
    options = writing | {"keyengine.config": legacy}
    with closing(VLLMAdapter(build_config(LLM, options=options))) as adapter:
        adapter.set_weight_version("2")
    with pytest.raises(IdentityError, match="no version names"):
        PublishedConfig(file).engine()


def test_an_idle_scheduler_s_file_follows_the_version_file(file, writing, tmp_path):
    version = tmp_path / "version"
    version.write_text("old")
    engine = keyed(options=writing | {"keyengine.weight_version_file": str(version)})
    version.with_name("next").write_text("new")
    version.with_name("next").replace(version)
    wait_until(lambda: '"new"' in file.read_text(), "the new version")
    asked = prompt(40)
    assert (
        engine.add(asked).block_hashes == PublishedConfig(file).engine().keys(asked).digest_list()
    )


@pytest.mark.parametrize("is_dense", [False, True])
def test_a_data_parallel_rank_has_its_own_file(file, writing, is_dense):
    config = build_config(LLM, options=writing)
    if is_dense and not hasattr(config.parallel_config, "data_parallel_index"):
        pytest.skip("this release gives a dense model's ranks no index")
    setattr(config.parallel_config, "data_parallel_" + ("index" if is_dense else "rank"), 1)
    with (
        closing(VLLMAdapter(build_config(LLM, options=writing))) as first,
        closing(VLLMAdapter(config)) as second,
    ):
        second.set_weight_version("2")
        for adapter, name in [(first, "resolved.toml"), (second, "resolved.dp1.toml")]:
            assert PublishedConfig(file.with_name(name)).engine().config == adapter.engine.config


def test_without_a_core_a_lora_is_published_at_its_first_request(file, writing, lora, tmp_path):
    with closing(VLLMAdapter(build_config(LLM, options=writing))) as adapter:

        def ask(lora):
            adapter.track(build_request(prompt(40), lora=lora)).start()
            return digest_of(file, lora.lora_name)

        assert digest_of(file) == "unknown_model"
        assert ask(lora) == adapter_digest(lora.lora_path)
        rewrite(lora.lora_path, "new")
        assert ask(lora) == "adapter_unsure"
        assert ask(lora_request("late", rewrite(tmp_path / "late", "late"))) == "adapter_unsure"


def test_loads_reloads_and_removals_under_keyed_scheduler(file, writing, lora, tmp_path):
    engine, asked = with_core(options=writing), prompt(40)
    engine.core.add_lora(lora)
    assert digest_of(file) == adapter_digest(lora.lora_path)

    running = engine.add(prompt(20), lora=lora, max_tokens=20)
    engine.step()
    folder = rewrite(tmp_path / "b", "new")
    engine.core.add_lora(in_place(lora, folder))
    engine.drain()  # a request for the old folder takes nothing back
    assert running.is_finished() and digest_of(file) == adapter_digest(folder)
    published = PublishedConfig(file)
    keys = published.engine().keys(asked.replace(lora=published.lora("a")))
    reloaded = lora_request("a", folder, lora.lora_int_id)
    assert engine.add(asked, lora=reloaded).block_hashes == keys.digest_list()
    engine.drain()

    engine.core.remove_lora(lora.lora_int_id)
    assert digest_of(file) == "unknown_model"


def test_a_failed_load_publishes_no_digest(file, writing, lora):
    engine = with_core(options=writing)
    failing = mock.patch("engines.vllm.keyed.harness.reload_lora", side_effect=MemoryError)
    with failing, pytest.raises(MemoryError):
        engine.core.add_lora(lora)
    assert digest_of(file) == "unknown_model"
    engine.core.add_lora(lora)
    with failing, pytest.raises(MemoryError):
        engine.core.add_lora(in_place(lora))
    assert digest_of(file) == "adapter_unsure"


def test_steps_write_nothing_even_with_two_loras_of_one_name(file, writing, lora, tmp_path):
    """vLLM's server gives a new slot to a name that was unloaded and is loaded again."""
    version = tmp_path / "version"
    version.write_text("1")
    engine = with_core(options=writing | {"keyengine.weight_version_file": str(version)})
    newer = lora_request("a", write_adapter(tmp_path / "b", "new"))
    for each in (lora, newer):
        engine.core.add_lora(each)
    with mock.patch.object(HeldFile, "replace") as writes:
        for each in (newer, lora, None):
            engine.add(prompt(40), lora=each, max_tokens=5)
        engine.drain()
    assert not writes.called and digest_of(file) == adapter_digest(newer.lora_path)
