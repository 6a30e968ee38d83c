"""The rules that every adapter's census follows."""

import logging
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pytest

import keyengine.adapters
from keyengine import ConfigError, IdentityError, KeyEngine
from keyengine.adapters.common.census import Census, Kind, Role
from keyengine.adapters.common.namespace import NamespaceBuilder
from keyengine.explain import explain

TABLE = """
[[setting]]
role = "namespace"
why = "It shifts positions."
names = ["shift"]

[[setting]]
role = "namespace"
why = "The adapter keys the resolved format."
names = ["format"]
entries = ["kv_dtype"]

[[setting]]
role = "layout"
why = "It orders the bytes."
names = ["order"]

[[setting]]
role = "refused"
why = "It drops tokens at random."
names = ["prune"]

[[setting]]
role = "harmless"
why = "It is an address."
names = ["port"]

[[request]]
role = "request"
why = "It is the salt."
names = ["salt"]

[[request]]
role = "refused"
why = "It shifts positions."
names = ["delta"]
"""
CENSUS = Census([TABLE])
ADAPTERS = sorted(
    path.parent.name
    for path in Path(keyengine.adapters.__file__).parent.glob("*/__init__.py")
    if path.parent.name != "common"
)


@dataclass
class Nested:
    size: int


def engine_with(departing, **stated):
    builder = NamespaceBuilder({"model": "m", "revision": "1", "kv_dtype": "bf16", **stated})
    builder.review(CENSUS, Kind.SETTING, departing)
    return KeyEngine(builder.build())


def test_a_harmless_setting_and_one_left_to_the_adapter_add_nothing(caplog):
    assert engine_with({"port": 1, "format": "x"}).scope == engine_with({}).scope
    assert not caplog.records


@pytest.mark.parametrize("name", ["shift", "unheard_of"])
def test_each_value_has_a_namespace_of_its_own(name):
    values = [0, 1, False, None, "", "a", [], {"a": None}, Nested(1), Nested(2), Path("b"), b"a"]
    ids = [engine_with({name: value}).namespace_id for value in values]
    assert len({*ids, engine_with({}).namespace_id}) == len(values) + 1
    assert ids == [engine_with({name: value}).namespace_id for value in values]


def test_a_layout_setting_changes_names_and_not_the_namespace():
    plain = engine_with({})
    ordered = engine_with({"order": "hnd"})
    assert ordered.namespace_id == plain.namespace_id
    assert ordered.scope != plain.scope


def test_an_unlisted_setting_is_named_and_its_text_is_not_shown(caplog):
    with caplog.at_level(logging.WARNING, "keyengine"):
        engine = engine_with({"api_token": "hunter2"})
    assert "api_token" in caplog.text
    explanation = str(explain(engine_with({}), other_engine=engine))
    assert "api_token" in explanation
    assert "hunter2" not in caplog.text + explanation + repr(engine.config)


def test_only_an_unlisted_setting_can_be_waived(caplog):
    plain = engine_with({}).scope
    assert engine_with({"unheard_of": 1}, waive=["unheard_of"]).scope == plain
    assert not caplog.records
    assert engine_with({"shift": 1}, waive=["shift"]).scope != plain
    assert "waive has no effect on shift" in caplog.text
    with pytest.raises(ConfigError, match="sets prune: It drops tokens"):
        engine_with({"prune": True}, waive=["prune"])


def test_a_value_that_cannot_be_spelled_is_refused_by_name():
    with pytest.raises(ConfigError, match="hook may change KV, and holds a function"):
        engine_with({"hook": lambda: None})


def test_waive_takes_a_list():
    with pytest.raises(ConfigError, match="the setting waive"):
        engine_with({"unheard_of": 1}, waive="unheard_of")


@pytest.mark.parametrize(
    ("present", "waived", "reason"),
    [
        (["salt"], [], None),
        (["salt", "trace"], [], "unlisted_field"),
        (["salt", "trace"], ["trace"], None),
        (["delta"], ["delta"], "refused_field"),
        ([7], [], "unlisted_field"),
    ],
)
def test_a_request_with_an_unlisted_or_refused_field_is_refused(present, waived, reason):
    try:
        CENSUS.check_request(Kind.REQUEST, present, waived)
        found = None
    except IdentityError as error:
        assert str(present[-1]) in str(error)
        found = error.reason
    assert found == reason


def test_a_faulty_table_does_not_load():
    with pytest.raises(ValueError, match="'shift' twice"):
        Census([TABLE, TABLE])
    with pytest.raises(msgspec.ValidationError, match="role"):
        Census([TABLE.replace('"layout"', '"fine"')])


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_every_adapter_ships_a_census(adapter):
    assert Census.of(adapter).names(Kind.SETTING, Role.HARMLESS)
