import json

import numpy
import pytest
from hypothesis import given

from core.strategies import Fixed, configs, records, to_request
from keyengine import KeyEngine, KeyFormatError, LoRA, Media, Request, tenant_handle
from keyengine.explain import describe_key, explain
from keyengine.stores.directory_names import file_name
from support import BASE, make_engine, run_cli, write_config, write_log

P = list(range(32))
ENGINE = make_engine(chunk_size=8)


def found(explanation):
    return [(cause.kind, cause.producer, cause.field) for cause in explanation.causes]


@pytest.mark.parametrize(
    ("a", "b", "chunk", "cause"),
    [
        ({}, {"tokens": [*P[:19], 0, *P[20:]]}, 2, ("token", None, "position 19")),
        ({"mm": [Media("a", 9, 4)]}, {"mm": [Media("b", 9, 4)]}, 1, ("mm_hash", "mm.identifier")),
        ({"mm": [Media("a", 9, 4)]}, {"mm": [Media("a", 9, 5)]}, 1, ("mm_hash", "mm.length")),
        ({"mm": [Media("a", 9, 4)]}, {"mm": [Media("a", 8, 4)]}, 1, ("mm_hash", "mm.offset")),
        ({"mm": [Media("a", 24, 4)]}, {}, 3, ("mm_hash", "mm")),
        ({"lora": "a"}, {"lora": "b", "mm": [Media("later", 9, 1)]}, 0, ("lora", "lora.name")),
        ({"lora": LoRA("a", "1")}, {"lora": LoRA("b", "2")}, 0, ("lora", "lora.digest")),
        ({"lora": LoRA("a", start=17)}, {"lora": LoRA("a", start=30)}, 2, ("lora", "lora.start")),
        ({"cache_salt": "a"}, {}, 0, ("cache_salt", "cache_salt")),
        ({"tags": {"x": 1, "y": 1}}, {"tags": {"x": 1, "y": True}}, 0, ("tags", "tags.y")),
        (
            {"prompt_embeds": numpy.eye(9)[:8]},
            {"prompt_embeds": numpy.eye(9)},
            1,
            ("prompt_embeds",) * 2,
        ),
    ],
)
def test_the_first_chunk_and_its_cause(a, b, chunk, cause):
    result = explain(ENGINE, *(Request(**{"tokens": P} | side) for side in (a, b)))
    assert result.first_differing_chunk == result.shared_chunks == chunk
    assert found(result) == [cause if len(cause) == 3 else ("producer", *cause)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"revision": "r"}, ("namespace", None, "revision")),
        ({"chunk_size": 4}, ("namespace", None, "chunk_size")),
        ({"namespace": {"rope": {"factor": 4.0}}}, ("namespace", None, "namespace.rope.factor")),
        ({"layout": {"order": "HND"}}, ("shard", None, "layout.order")),
        ({"world_size": 2}, ("shard", None, "world_size")),
        ({"layers": 2}, ("shard", None, "layers")),
        ({"target": "lmcache-mp"}, ("shard", None, "target")),
    ],
)
def test_two_configs(change, cause):
    engine = ENGINE.derive(namespace={"rope": {"factor": 4}})
    with_request = explain(engine, Request(P), other_engine=engine.derive(**change))
    assert (found(with_request), with_request.first_differing_chunk) == ([cause], 0)
    assert found(explain(engine, other_engine=engine.derive(**change))) == [cause]


def test_a_plugin_a_refusal_and_a_missing_key_are_causes_too():
    plugin = make_engine(chunk_size=8, plugins=[Fixed([("steering", "v", 17, None)])])
    result = explain(ENGINE, Request(P), other_engine=plugin)
    assert (result.first_differing_chunk, result.causes[0].producer) == (2, "steering")
    refused = explain(ENGINE, Request(P), Request(P, mm=[Media("uuid:1", 0, 1)]))
    assert found(refused) == [("refused", None, "request B")]
    assert found(explain(ENGINE, Request(P), Request(P[:20]))) == [("length", None, "tokens")]
    assert found(explain(ENGINE, Request(P), Request(P))) == []


def test_the_phase_is_a_cause():
    legacy = ENGINE.derive(phase="legacy", legacy={"vllm": False})
    assert found(explain(legacy, Request(P))) == []
    assert "bypasses the cache: no legacy key (lora)" in str(explain(legacy, Request(P, lora="a")))
    assert "A reads schema 1, and B writes 2" in str(explain(legacy, other_engine=ENGINE))


@given(configs, records, records)
def test_keys_that_part_always_have_a_cause(config, a, other):
    b = a | {name: other[name] for name in list(other)[-1:]}
    engine = KeyEngine(config)
    result = explain(engine, to_request(a), to_request(b))
    assert result.shared_chunks == len(
        set(engine.keys(to_request(a))) & set(engine.keys(to_request(b)))
    )
    assert result.causes or result.first_differing_chunk is None
    assert str(result)


def test_the_strip_marks_shared_chunks_and_media():
    a, b = (Request([*P, 1], mm=[Media(name, 17, 8)]) for name in "ab")
    assert "  A [==xx.] 33 tokens\n       mm\n" in str(explain(ENGINE, a, b))
    long = explain(ENGINE, Request([1] * 100_000), Request([1] * 50_000 + [2] * 50_000))
    assert f"[{'=' * 31}{'x' * 33}]" in str(long)


@pytest.mark.parametrize("target", ["native", "lmcache-inprocess", "lmcache-mp"])
def test_our_names_decode(target):
    engine = make_engine(chunk_size=8, target=target, world_size=4, worker_id=3, layout={"a": 1})
    keys = engine.keys(Request(P, cache_salt="s"))
    parts = describe_key(engine.stored_names(keys)[0])
    expected = {"schema": 2, "spelling": target, "namespace": engine.namespace_id, "worker_id": 3}
    assert (
        expected | {"tenant": tenant_handle("s"), "layout": keys.scope.layout}
    ).items() <= parts.items()


def test_lmcache_s_names_decode_from_every_spelling():
    name = "org/vlm@2@1@-1f@half@7@team%a"
    parts = describe_key(name)
    assert (parts["model"], parts["hash"], parts["layer"], parts["tags"]) == (
        "org/vlm",
        "-1f",
        7,
        "team%a",
    )
    assert (
        describe_key(f"/store/{file_name(name, '.data')}")
        == describe_key(name + "kv_bytes")
        == parts
    )
    with pytest.raises(KeyFormatError, match="not an LMCache key"):
        describe_key("a@b")


def test_the_command_in_each_form_prints_no_salt_and_no_escape(tmp_path):
    first = {"request_id": "r\x1b[2J", "tokens": P, "cache_salt": "hunter2", "lora": "\x1b[31m"}
    second = {"request_id": "r2", "tokens": P, "cache_salt": "hunter3"}
    unrelated = {"request_id": "other", "tokens": P[::-1]}
    a, b = write_log(tmp_path / "a", [first]), write_log(tmp_path / "b", [second])
    log = write_log(tmp_path / "log", [unrelated, first, second])
    for arguments in (
        [a, b],
        [write_log(tmp_path / "both", [first, second])],
        [log, "--id", "r2", "--id", first["request_id"]],
        [log, "--id", "r2"],
        [b, "--log", write_log(tmp_path / "earlier", [unrelated, first])],
    ):
        text = run_cli("explain", *arguments, "--chunk-size", 8).stdout
        as_json = run_cli("explain", *arguments, "--chunk-size", 8, "--json").stdout
        assert "part at chunk 0" in text and "the salts differ" in text and r"r\x1b[2J" in text
        assert [cause["field"] for cause in json.loads(as_json)["causes"]] == ["cache_salt", "lora"]
        assert "hunter" not in text + as_json and "\x1b" not in text + as_json

    x, y = (write_config(tmp_path / name, BASE | {"revision": name}) for name in "xy")
    assert (
        "revision: A has 'x', B has 'y'" in run_cli("explain", "--config", x, "--config", y).stdout
    )
    decoded = run_cli("explain", f"m@01000100@0@{'ab' * 32}@hunter2").stdout
    assert tenant_handle("hunter2") in decoded and "hunter2" not in decoded
    for wrong in ([], [a], [log], [log, "--id", "nobody"], ["ke3.abc"], [tmp_path / "missing"]):
        run_cli("explain", *wrong, status=2)
    assert "hunter2" not in run_cli("explain", *["m@0@0@ab@hunter2"] * 2, status=2).stderr
