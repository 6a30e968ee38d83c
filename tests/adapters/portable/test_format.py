"""The portable format is permanent, and docs/portable.md is enough to derive it."""

import hashlib
import logging
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adapters.portable.suite import NAMED, PORTABLE
from adapters.portable.vectors import LLAMA, VECTORS, pinned_engine
from keyengine import ConfigError, KeyEngine
from keyengine.adapters import sdk
from keyengine.adapters.common.portable_table import config_table
from keyengine.explain import explain
from keyengine.schema import reference
from support import ROOT

PAGE = (ROOT / "docs/portable.md").read_text()
LEFT_OUT = re.findall(r"`(\w+)`", re.search(r"^1\. .*?^2\. ", PAGE, re.M | re.S)[0])
ROPE = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor")


def by_the_page(section):
    """The page's four steps, with none of the adapters' code."""
    fields = {name: value for name, value in section.items() if name not in LEFT_OUT}
    for name in ("attention_bias", "is_encoder_decoder", "mlp_bias"):
        if fields.get(name) is False:
            del fields[name]
    if fields.get("pad_token_id", 0) is None:
        del fields["pad_token_id"]
    factors = [fields.get("head_dim"), fields.get("num_attention_heads")]
    are_integers = all(type(each) is int for each in factors)
    if are_integers and factors[0] * factors[1] == fields.get("hidden_size"):
        del fields["head_dim"]
    table = {}
    if (rope := merged(fields)) is not None:
        fields = {name: value for name, value in fields.items() if name not in ROPE}
        if rope:
            table["rope_parameters"] = {name: spell(value) for name, value in rope.items()}
    for name, value in fields.items():
        is_section = (
            isinstance(value, dict)
            and ("model_type" in value or name.endswith("_config"))
            and name not in ("quantization_config", "per_layer_config")
        )
        table[name] = by_the_page(value) if is_section else spell(value)
    return table


def merged(fields):
    tables = [fields[name] for name in ROPE[:2] if fields.get(name) is not None]
    if any(not isinstance(table, dict) or table != tables[0] for table in tables):
        return None
    entries = [*(tables[0].items() if tables else ()), *((n, fields.get(n)) for n in ROPE[2:])]
    entries = [(name, value) for name, value in entries if value is not None]
    rope = dict(entries[::-1])
    if any(rope[name] != value for name, value in entries):
        return None
    if rope:
        rope["rope_type"] = rope.get("rope_type", rope.get("type", "default"))
        rope.pop("type", None)
    return rope


def spell(value):
    if isinstance(value, dict | list):
        return "sha256:" + hashlib.sha256(reference.encode(numbers(value))).hexdigest()[:32]
    return "null" if value is None else numbers(value)


def numbers(value):
    if isinstance(value, dict):
        return {name: numbers(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(numbers, value))
    return int(value) if type(value) is float and abs(value) <= 2**53 and not value % 1 else value


def test_the_vectors_were_not_regenerated():
    content = (ROOT / "docs/vectors/portable.json").read_bytes()
    assert hashlib.sha256(content).hexdigest()[:32] == "aeee7273a4bb0d872c93de569c50ae7f"


@pytest.mark.parametrize("case", VECTORS.values(), ids=VECTORS)
def test_the_page_and_the_spec_give_each_vector(case):
    namespace = {"portable": 1, "config": by_the_page(case["config_json"])}
    assert reference.encode(namespace) == reference.encode(case["namespace"])
    keys = reference.keys(case["settings"] | {"namespace": namespace}, {"tokens": case["tokens"]})
    assert [text.rpartition(".")[2] for _, _, text in keys] == case["digests"]


def test_no_two_vectors_agree():
    assert len({case["digests"][0] for case in VECTORS.values()}) == len(VECTORS)


_NAMES = st.sampled_from(
    [
        *(*ROPE, "type", "rope_type", "model_type", "text_config", "quantization_config", "other"),
        *("dtype", "mlp_bias", "pad_token_id", "head_dim", "num_attention_heads", "hidden_size"),
    ]
)
_SCALARS = st.sampled_from([None, False, 0, 2, 2.0, 4, 0.5, 1e300, float("inf"), "yarn"])
_VALUES = st.recursive(
    _SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_NAMES, inner),
    max_leaves=8,
)


@given(st.dictionaries(_NAMES, _VALUES))
def test_the_page_gives_the_table_of_any_file(config_json):
    assert reference.encode(config_table(config_json)) == reference.encode(by_the_page(config_json))


@pytest.mark.parametrize("name", LEFT_OUT)
def test_each_field_that_the_page_leaves_out_is_left_out(name):
    assert config_table({name: 1, "text_config": {name: 1}}) == {"text_config": {}}


def test_the_page_s_example_runs():
    [example] = re.findall(r"^```python\n(.*?)^```", PAGE, re.M | re.S)
    found = {}
    exec(example, found)
    assert len(found["digests"]) == 2


@pytest.mark.parametrize("value", [float("nan"), 2**70, ["\ud800"]])
def test_a_value_that_no_key_holds_is_refused_by_name(value):
    with pytest.raises(ConfigError, match="'odd_field' of the model's config"):
        sdk.to_config(LLAMA | {"odd_field": value}, PORTABLE | NAMED)


def test_explain_names_the_field_of_the_file():
    [cause] = explain(pinned_engine(), other_engine=pinned_engine("another epsilon")).causes
    assert cause.field == "namespace.config.rms_norm_eps"


def test_a_config_that_no_adapter_resolved_is_warned_of(caplog):
    with caplog.at_level(logging.WARNING):
        KeyEngine(sdk.to_config(LLAMA, PORTABLE | NAMED))
        assert not caplog.text
        KeyEngine(PORTABLE | NAMED | {"kv_dtype": "bfloat16"})
    assert "no adapter" in caplog.text
