"""The option `engine` of mm_hash keeps two engines' media apart in one namespace."""

import pytest

from keyengine import ConfigError, KeyEngine, Media, Request
from keyengine.explain import explain
from keyengine.wire.settings import Settings


def engine_for(name=None):
    options = {} if name is None else {"engine": name}
    return KeyEngine(
        {"model": "m", "kv_dtype": "bf16", "chunk_size": 4, "producer": {"mm_hash": options}}
    )


def pictured(identifier):
    return Request(range(12), [Media(identifier, 5, 2)])


def test_keys_agree_before_an_image_and_part_from_there_on():
    names = (None, "vllm", "sglang")
    chains = [engine_for(name).keys(pictured("cat")).texts() for name in names]
    assert [len(set(texts)) for texts in zip(*chains, strict=True)] == [1, 3, 3]
    assert engine_for("vllm").keys(pictured("cat")).texts() == chains[1]


@pytest.mark.parametrize("identifier", ["vllmcat", "vllm:cat", "['vllm', 'cat']"])
def test_no_identifier_stands_for_another_engine_s(identifier):
    theirs = engine_for("vllm").keys(pictured("cat"))[1]
    for name in (None, "v"):
        assert engine_for(name).keys(pictured(identifier))[1] != theirs


@pytest.mark.parametrize("name", ["", 1, True, ["vllm"]])
def test_only_a_name_is_taken(name):
    with pytest.raises(ConfigError, match="the option engine"):
        engine_for(name)


def test_explain_names_the_engine_or_the_identifier():
    vllm, cat = engine_for("vllm"), pictured("cat")
    [cause] = explain(vllm, cat, cat, other_engine=engine_for("sglang")).causes
    assert (cause.field, cause.detail) == (
        "producer.mm_hash.engine",
        "A has 'vllm', B has 'sglang'",
    )
    [cause] = explain(vllm, cat, pictured("dog")).causes
    assert cause.field == "mm.identifier"


def test_a_client_states_it_only_where_it_is_set():
    assert Settings.of(engine_for()).producers["mm_hash"] == {"trust_uuids": False}
    assert Settings.of(engine_for("vllm")).producers["mm_hash"]["engine"] == "vllm"
