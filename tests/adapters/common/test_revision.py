"""A name that is no version is resolved or refused. tests/engines/sdk has the hub cache's part."""

import os

import pytest

from keyengine import Config, ConfigError
from keyengine.adapters import sdk
from keyengine.adapters.common.namespace import NamespaceBuilder
from keyengine.adapters.common.revision import (
    Checkpoint,
    content_digest,
    draft_weights,
    hub_checkpoint,
)
from support import BASE, make_engine

COMMIT = "a" * 40
MOVING = ["main", "master", "HEAD", "latest", "Latest", "refs/pr/3", "origin/main", " main"]
LABELS = ["2026-01", "v1", "main-2026-01", "latest.3", COMMIT]


def revision_of(checkpoint, stated=None):
    builder = NamespaceBuilder({"revision": stated})
    builder.name_weights(checkpoint)
    builder.require(kv_dtype="bfloat16")
    return builder.build().revision


def write_model(folder, weights):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(weights)
    return folder


@pytest.mark.parametrize("name", ["main", "v1.0", "step1000", "refs/pr/3", COMMIT[:7], None])
def test_an_engines_branch_or_tag_with_no_commit_is_refused(name, tmp_path):
    for model in ("org/not-in-any-cache", str(tmp_path)):
        with pytest.raises(ConfigError, match="set 'revision'"):
            revision_of(hub_checkpoint(model, name))
        assert revision_of(hub_checkpoint(model, name), "2026-01") == "2026-01"


def test_an_engines_commit_needs_no_cache():
    assert revision_of(hub_checkpoint("org/not-in-any-cache", COMMIT)) == COMMIT


@pytest.mark.parametrize("name", MOVING)
def test_an_operators_moving_name_gives_way_to_what_the_engine_knows(name):
    assert revision_of(Checkpoint("org/m", COMMIT), name) == COMMIT
    assert revision_of(Checkpoint("/m", infer=lambda: "files:1"), name) == "files:1"
    with pytest.raises(ConfigError, match="stays the same when the weights change"):
        revision_of(Checkpoint("org/m"), name)


@pytest.mark.parametrize("name", MOVING)
def test_the_core_loads_a_moving_name_and_the_sdk_refuses_it(name):
    assert Config.load(BASE, revision=name).revision == name
    with pytest.raises(ConfigError, match="stays the same"):
        sdk.address(make_engine(target="lmcache-mp", revision=name), [1])
    with pytest.raises(ConfigError, match="stays the same"):
        sdk.to_config({}, BASE | {"revision": name})


@pytest.mark.parametrize("label", LABELS)
def test_an_operators_own_label_stays(label):
    assert revision_of(Checkpoint("/m", infer=lambda: "files:1"), label) == label
    assert sdk.model_name(make_engine(target="lmcache-mp", revision=label))


def test_a_draft_model_is_named_by_all_its_bytes_and_not_by_its_path_or_age(tmp_path):
    weights = bytearray(1 << 20)
    first, copy = (write_model(tmp_path / name, weights) for name in "ab")
    os.utime(copy / "model.safetensors", (1, 1))
    (copy / "README.md").write_text("Notes change nothing.")
    assert draft_weights(first) == draft_weights(str(copy), "main")
    weights[10_000] = 1  # between two of the samples that a fingerprint reads
    assert draft_weights(first) != draft_weights(write_model(copy, weights))


def test_a_draft_model_on_a_branch_is_refused():
    assert draft_weights("org/draft", COMMIT) == f"org/draft@{COMMIT}"
    for revision in (None, "main", "v2"):
        with pytest.raises(ConfigError, match="the draft model 'org/not-in-any-cache'"):
            draft_weights("org/not-in-any-cache", revision)


def test_a_file_is_named_by_its_content_and_a_path_without_any_is_refused(tmp_path):
    for name in ("a.json", "b.txt"):
        (tmp_path / name).write_text("1")
    assert content_digest(tmp_path / "a.json") == content_digest(tmp_path / "b.txt")
    (tmp_path / "empty").mkdir()
    for name in ("empty", "missing"):
        with pytest.raises(ConfigError, match="no model file is there"):
            content_digest(tmp_path / name)
