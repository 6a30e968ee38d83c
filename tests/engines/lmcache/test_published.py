# ruff: noqa: F401, F811 (fixtures are imported by name)
"""The service, a gateway and a connector agree on hits, before and after the weights change."""

import pytest

from engines.lmcache.fixtures import folder, mp_server, path, start, wait_for_store
from engines.lmcache.rig import prompt
from engines.vllm.builders import lora_request, write_adapter
from engines.vllm.keyed.harness import settings, with_core
from engines.vllm.keyed.test_weights import in_place, rewrite
from keyengine import IdentityError, KeyEngine, adapter_digest
from keyengine.adapters.vllm import PublishedConfig
from keyengine.stores import open_store
from wire.kit import Joined


@pytest.fixture
def file(tmp_path):
    return tmp_path / "resolved.toml"


def test_the_service_reports_what_the_engine_finds(start, folder, file, tmp_path):
    version = tmp_path / "version"
    version.write_text("1")
    options = {"keyengine.write_config": file, "keyengine.weight_version_file": version}
    engine, request = start(options), prompt(100)
    engine.run(request)
    wait_for_store(engine, folder, request)
    published = PublishedConfig(file)
    with open_store(folder) as store:
        for name, expected in [("1", 96), ("2", 0), ("1", 96)]:
            version.write_text(name)
            engine.run(prompt(5))
            reported = Joined(published.engine(), published, store).lookup(request).tokens
            assert reported == engine.run(request).hit == expected


def test_beside_a_connector_the_block_hashes_have_a_file_of_their_own(start, file):
    engine, request = start({"keyengine.write_config": file}, **settings()), prompt(100)
    blocks = PublishedConfig(file.with_name("resolved.blocks.toml"))
    engine.scheduler.set_weight_version("2")
    assert KeyEngine(file).config == engine.connector.adapter.engine.config
    assert engine.add(request).block_hashes == blocks.engine().keys(request).digest_list()
    engine.drain()


@pytest.mark.parametrize("path", ["inprocess"])
@pytest.mark.parametrize("is_keyed", [False, True])
def test_a_connector_publishes_a_lora_when_it_is_loaded(start, file, tmp_path, is_keyed):
    lora = lora_request("a", write_adapter(tmp_path / "a", "old"))
    engine = with_core(
        start=start, is_keyed=is_keyed, options={"keyengine.write_config": str(file)}
    )
    published = PublishedConfig(file)
    engine.core.add_lora(lora)
    assert published.lora("a").digest == adapter_digest(lora.lora_path)

    rewrite(lora.lora_path, "new")
    engine.core.add_lora(in_place(lora))
    if is_keyed:
        assert published.lora("a").digest == adapter_digest(lora.lora_path)
    else:  # vLLM's own cache may hold the old weights' KV, so the connector bypasses
        with pytest.raises(IdentityError, match="not sure"):
            published.lora("a")

    engine.core.remove_lora(lora.lora_int_id)
    with pytest.raises(IdentityError, match="published no LoRA"):
        published.lora("a")
