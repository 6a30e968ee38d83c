import os
import subprocess
import sys

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyengine import ConfigError, ExtraKey, LoRA, Media, Request
from keyengine.legacy.cpython_hash import portable_hash, text_hash
from support import make_engine

P = list(range(512))


def engine_in(phase, legacy=(), **settings):
    engine = make_engine(phase=phase, legacy={"vllm": False, **dict(legacy)}, **settings)
    return engine.derive(legacy={"clean_for": engine.namespace_id})


def schemas(engine, request):
    plan = engine.plan(request)
    tracked = engine.track(request).plan
    assert [list(chain) for chain in (*plan.reads, *plan.writes)] == [
        list(chain) for chain in (*tracked.reads, *tracked.writes)
    ]
    return [c.schema for c in plan.reads], [c.schema for c in plan.writes], plan.no_legacy


def test_each_phase_reads_and_writes_its_schemas():
    request = Request(P)
    assert schemas(engine_in("legacy"), request) == ([1], [1], None)
    assert schemas(engine_in("dual"), request) == ([2, 1], [2], None)
    assert schemas(engine_in("dual", write_legacy=True), request) == ([2, 1], [2, 1], None)
    assert schemas(engine_in("native"), request) == ([2], [2], None)


@pytest.mark.parametrize(
    "change", [{"revision": "new"}, {"namespace": {"weights": 2}}, {"legacy": {"clean_for": None}}]
)
def test_dual_uses_no_legacy_key_outside_the_declared_namespace(change):
    engine = engine_in("dual", write_legacy=True).derive(**change)
    assert schemas(engine, Request(P)) == ([2], [2], "not_clean")


class Constant:
    name, covers = "constant", ("extra.x",)

    def extra_keys(self, request):
        return [ExtraKey(1)] if "x" not in request.extra else []


MP = {"legacy": {"path": "mp"}}


@pytest.mark.parametrize(
    ("settings", "identity", "reason"),
    [
        ({}, {"lora": LoRA("a", start=9999)}, "lora"),
        ({}, {"prompt_embeds": numpy.ones((1, 1))}, "prompt_embeds"),
        ({"plugins": [Constant()]}, {"extra": {"x": 1}}, "plugin"),
        ({"plugins": [Constant()]}, {}, "plugin"),
        ({"lookahead": 1}, {}, "lookahead"),
        ({}, {"cache_salt": "a"}, "cache_salt"),
        (MP, {"cache_salt": "a/b"}, "cache_salt"),
        (MP, {"cache_salt": "a-SEP-b"}, "cache_salt"),  # it reads back from a file name as "a/b"
        (MP, {"cache_salt": "a"}, None),
        (MP, {"tags": {"a": "b"}}, "tags"),
        *(
            ({}, {"tags": {"a": value}}, "tags")
            for value in ("b@c", "b%c", "b-SEP-c", "b-SEP/c", 1)
        ),
        ({}, {"tags": {"a%b": "c"}}, "tags"),
        ({}, {"tags": {"a": "b/c"}}, None),
        ({}, {"mm": [Media("a", 0, 9, legacy_identifier="uuid:a")]}, "media_uuid"),
        ({}, {"mm": [Media("a", 0, 9, legacy_identifier="other")]}, "media_uuid"),
        ({}, {"mm": [Media("b", 8, 9), Media("a", 0, 9)]}, "overlapping_media"),
        ({}, {"mm": [Media("b", 9, 9), Media("a", 0, 9)]}, None),
        (MP, {"mm": [Media("uuid:1", 0, 9)], "cache_salt": "a"}, "media_uuid"),
        ({"legacy": {"schema": 0}}, {"mm": [Media("a", 0, 9)]}, "media_16_bit"),
        ({"legacy": {"schema": 0}}, {}, None),
    ],
)
def test_a_request_uses_legacy_keys_only_if_they_carry_all_its_identity(settings, identity, reason):
    request = Request(P, **identity)
    old = [] if reason else [settings.get("legacy", {}).get("schema", 1)]
    assert schemas(engine_in("legacy", **settings), request) == (old, old, reason)
    dual = engine_in("dual", write_legacy=True, **settings)
    assert schemas(dual, request) == ([2, *old], [2, *old], reason)


def test_segments_whose_legacy_spans_drift_use_no_legacy_key():
    engine = engine_in("dual", separator=[9, 9])
    assert schemas(engine, Request([1, 9, 9, 9, 3])) == ([2], [2], "separator")
    assert schemas(engine, Request([1, 9, 9, 3, 9, 9])) == ([2, 1], [2], None)


def test_schema_1_keeps_the_id_that_lmcache_saw_and_schema_2_ignores_it():
    engine = engine_in("dual")
    tower, plain, prefixed = (
        Request(P, mm=[Media(name, 0, 9, legacy_identifier=old)])
        for name, old in (("i", "adapter:i"), ("i", None), ("adapter:i", None))
    )
    assert engine.keys(tower) == engine.keys(plain)
    assert list(engine.legacy_keys(tower)) == list(engine.legacy_keys(prefixed))


@pytest.mark.parametrize(
    "profile",
    [
        {},
        {"pythonhashseed": "random"},
        {"algorithm": "xxhash"},
        {"path": "mp", "algorithm": "xxhash_cbor"},
        {"path": "mp", "algorithm": "builtin", "pythonhashseed": "0"},
        {"path": "mp", "algorithm": "sha256", "vllm": False},
    ],
)
def test_a_profile_that_cannot_be_recomputed_is_refused(profile):
    with pytest.raises(ConfigError, match="cannot be recomputed.*random"):
        make_engine(phase="legacy", legacy=profile)
    with pytest.raises(ConfigError, match="cannot be recomputed"):
        make_engine(legacy=profile).legacy_keys(Request(P))


@given(st.recursive(st.integers(), lambda inner: st.lists(inner, max_size=4).map(tuple)))
def test_the_portable_hash_is_this_interpreter_s(value):
    assert portable_hash(value) == hash(value)


@pytest.mark.parametrize("seed", ["0", "1", "12345678", "4294967295"])
def test_the_seeded_root_is_what_an_interpreter_with_that_seed_computes(seed):
    command = [sys.executable, "-c", f"print(hash({seed!r}))"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed})
    assert text_hash(seed, int(seed)) == int(printed)
