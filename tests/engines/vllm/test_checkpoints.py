"""Other weights get other names, and copies of the same weights share."""

import os
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from vllm.config import LoadConfig

from engines.vllm.builders import LLM, VLM, build_config
from engines.vllm.configs import (
    DEEPSEEK,
    NAMED,
    built_once,
    changed,
    checkpoint,
    ids_of,
    speculating,
    write_model,
)
from keyengine import ConfigError
from keyengine.adapters.vllm import VLLMAdapter, to_config


def loading(load_format, **extra):
    load = LoadConfig(load_format=load_format, model_loader_extra_config=extra)
    return changed(built_once(LLM), load_config=load)


def snapshot(model):
    return Path(hf_hub_download(model, "config.json")).parent


@pytest.mark.parametrize(("uri", "file"), [("a.tensors",) * 2, ("a-%03d.tensors", "a-001.tensors")])
def test_tensorizer_s_file_names_the_weights(tmp_path, uri, file):
    config = loading("tensorizer", tensorizer_config={"tensorizer_uri": str(tmp_path / uri)})
    (tmp_path / file).write_text("one")
    first = ids_of(config)
    assert ids_of(config) == first != ids_of(built_once(LLM))
    (tmp_path / file).write_text("two")
    assert ids_of(config) != first


@pytest.mark.parametrize(
    "how",
    [
        ("tensorizer", {"tensorizer_config": {"tensorizer_uri": "s3://bucket/a.tensors"}}),
        ("modelexpress", {}),
        ("a_plugin", {}),
    ],
    ids=lambda how: how[0],
)
def test_weights_from_elsewhere_need_the_operator_s_revision(how):
    config = loading(how[0], **how[1])
    with pytest.raises(ConfigError, match="set 'revision'"):
        to_config(config)
    commit = to_config(built_once(LLM)).revision
    assert ids_of(config, {"revision": commit}) == ids_of(built_once(LLM))
    assert ids_of(config, {"revision": "tuned"}) != ids_of(built_once(LLM))


def test_loaders_of_the_same_files_share():
    assert ids_of(loading("runai_streamer", concurrency=4)) == ids_of(built_once(LLM))
    assert ids_of(loading("runai_streamer_sharded")) == ids_of(loading("sharded_state"))
    assert ids_of(loading("sharded_state")) != ids_of(built_once(LLM))


def test_an_offline_engine_shares_with_one_that_is_online():
    offline = build_config(snapshot(LLM))
    assert ids_of(offline) == ids_of(built_once(LLM))
    named = to_config(offline, NAMED)
    assert (named.model, named.revision) == ("org/llm", "v1")


def test_a_branch_of_the_model_s_code_is_resolved_or_refused():
    def with_code(revision):
        code = {"model_config.trust_remote_code": True, "model_config.code_revision": revision}
        return to_config(changed(built_once(LLM), **code))

    assert with_code("main") == with_code(to_config(built_once(LLM)).revision)
    with pytest.raises(ConfigError, match="give its commit"):
        with_code("no-such-branch")


def test_copies_with_mtp_share_under_the_operator_s_name(tmp_path):
    def copy(name):
        folder = write_model(tmp_path / name, DEEPSEEK)
        return speculating(folder, method="mtp", num_speculative_tokens=1)

    one, two = copy("one"), copy("two")
    assert ids_of(one) != ids_of(two)
    assert ids_of(one, NAMED) == ids_of(two, NAMED) != ids_of(two, NAMED | {"revision": "v2"})
    assert to_config(one, NAMED).lookahead == 1
    uri = "s3://bucket/llm"
    from_storage = {
        "model_config.model_weights": uri,
        "speculative_config.draft_model_config.model_weights": uri,
    }
    assert ids_of(changed(one, **from_storage), NAMED) == ids_of(two, NAMED)


def test_copies_of_a_draft_share_if_the_target_is_named_and_their_weights_are_equal(tmp_path):
    target = checkpoint(tmp_path / "target")

    def with_draft(name, weight, **how):
        draft = checkpoint(tmp_path / name, weight, num_hidden_layers=1)
        os.utime(draft / "model.safetensors", (len(name), len(name)))
        return speculating(target, method="eagle", model=str(draft), **how)

    one = with_draft("a", 0.0)
    assert ids_of(one, NAMED) == ids_of(with_draft("copy", 0.0), NAMED)
    assert ids_of(one, NAMED) != ids_of(with_draft("other", 1.0), NAMED)
    for name, value in (
        ("kv_cache_dtype", "fp8"),
        ("draft_load_config", LoadConfig(load_format="dummy")),
        ("draft_tensor_parallel_size", 2),
    ):
        other = changed(one, **{f"speculative_config.{name}": value})
        assert ids_of(other, NAMED) != ids_of(one, NAMED), name
    fewer = changed(one, **{"speculative_config.num_speculative_tokens": 1})
    assert ids_of(fewer, NAMED) == ids_of(one, NAMED)


def test_the_start_says_that_media_ids_hold_the_checkpoint_s_path(caplog):
    def warns(model):
        caplog.clear()
        VLLMAdapter(build_config(model))
        return "hashes the model's path" in caplog.text

    assert warns(snapshot(VLM))
    assert not warns(VLM) and not warns(snapshot(LLM))
