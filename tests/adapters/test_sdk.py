"""Carrier tokens and the settings behind them, without LMCache."""

import subprocess
import sys

import pytest

from adapters.builders import sdk_request
from keyengine import ConfigError, KeyEngine, KeyEngineError, LoRA, Media, Request, tenant_handle
from keyengine.adapters import sdk
from support import make_engine

PAD = 99
TOKENS = [*range(10), *[PAD] * 10, *range(13)]
ENGINE = make_engine(chunk_size=8, target="lmcache-mp")
STATED = {"model": "org/vlm", "revision": "1"}


def engine_for(hf_config, settings):
    return KeyEngine(sdk.to_config(hf_config, settings))


def test_tokens_a_mapping_and_a_request_are_one_request():
    request = Request(TOKENS, [Media("a", 10, 10)], LoRA("sql", "ab", 3), "acme", tags={"t": 1})
    assert sdk.to_request(sdk_request(request) | {"request_id": "r"}) == request
    assert sdk.to_request(request) is request
    assert sdk.to_request(TOKENS) == Request(TOKENS)


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({}, "no 'tokens'"),
        ({"tokens": [1], "images": []}, "images"),
        ({"tokens": [1], "mm": [{"identifier": "a"}]}, "offset"),
        ({"tokens": [1], "lora": {"name": "a", "slot": 1}}, "slot"),
        ("text", "tokens"),
        ({"input_ids": [[1]], "attention_mask": [[1]]}, "attention_mask.*change the mask"),
        ({"tokens": [1], "pixel_values": [0.5]}, "pixel_values.*as mm"),
        ({"tokens": [1], "cache_slat": "a"}, "cache_salt"),
    ],
)
def test_a_malformed_request_is_refused_by_name(given, problem):
    with pytest.raises(KeyEngineError, match=problem):
        sdk.to_request(given)


def test_only_an_unlisted_field_can_be_waived():
    engine = ENGINE.derive(waive=["trace_id", "pixel_values", "cache_salt"])
    given = {"tokens": TOKENS, "cache_salt": "a"}
    assert sdk.address(engine, given | {"trace_id": 1}) == sdk.address(ENGINE, given)
    for refusing, field in ((ENGINE, "trace_id"), (engine, "pixel_values")):
        with pytest.raises(KeyEngineError, match=field):
            sdk.address(refusing, given | {field: 1})


def test_a_model_that_attends_both_ways_or_hides_its_placeholder_is_refused():
    gemma = {"dtype": "bfloat16", "text_config": {"use_bidirectional_attention": False}}
    assert engine_for(gemma, STATED)
    with pytest.raises(ConfigError, match="attends both ways"):
        engine_for(gemma | {"text_config": {"use_bidirectional_attention": True}}, STATED)
    with pytest.raises(ConfigError, match="names no placeholder"):
        engine_for(gemma | {"vision_config": {"patch_size": 14}}, STATED)


def test_a_rope_that_follows_a_length_asks_for_that_length(caplog):
    def model(rope_type):
        return {"dtype": "bfloat16", "rope_scaling": {"rope_type": rope_type, "factor": 4}}

    engine_for(model("yarn"), STATED)
    engine_for(model("longrope"), STATED | {"namespace": {"context_length": 4096}})
    assert not caplog.records
    engine_for(model("longrope"), STATED)
    assert "set context_length under [namespace]" in caplog.text


def test_carrier_tokens_differ_from_the_chunk_where_the_identity_does():
    first, same, other = (
        sdk.address(ENGINE, Request(TOKENS, [Media(name, 10, 10)])).tokens for name in "aab"
    )
    assert first == same and len(first) == 32
    assert [first[at : at + 8] == other[at : at + 8] for at in (0, 8, 16, 24)] == [True] + [
        False
    ] * 3


def test_a_chunk_that_waits_for_its_lookahead_has_no_tokens():
    assert len(sdk.address(ENGINE.derive(lookahead=1), TOKENS[:16]).tokens) == 8


def test_the_salt_is_in_the_tokens_and_never_in_the_clear():
    plain, salted = (sdk.address(ENGINE, Request(TOKENS, cache_salt=s)) for s in (None, "a/b@c"))
    assert (plain.cache_salt, salted.cache_salt) == ("", tenant_handle("a/b@c"))
    assert plain.model_name == salted.model_name == sdk.model_name(ENGINE)
    assert plain.tokens[:8] != salted.tokens[:8]


@pytest.mark.parametrize("settings", [{"target": "native"}, {"phase": "dual"}])
def test_another_target_or_phase_is_refused(settings):
    with pytest.raises(ConfigError, match="carrier tokens need"):
        sdk.address(ENGINE.derive(**settings), TOKENS)


def test_a_models_config_switches_the_placeholder_guard_on():
    engine = engine_for({"dtype": "bfloat16", "image_token_id": PAD}, STATED)
    suffix = Request(TOKENS[8:], [Media("a", 14, 10)])
    for request in (TOKENS, suffix):
        with pytest.raises(KeyEngineError) as refusal:
            sdk.address(engine, request)
        assert refusal.value.reason == "placeholder"
    assert sdk.address(engine, Request(TOKENS, [Media("a", 10, 10)])).tokens == []


def test_old_and_new_spellings_of_a_config_share_a_namespace():
    def namespace(factor, spelling):
        old = {"rope_theta": 10000, "rope_scaling": {"type": "yarn", "factor": factor}}
        new = {"rope_parameters": {"rope_type": "yarn", "factor": float(factor), "rope_theta": 1e4}}
        text = {"torch_dtype": "bfloat16"} | {"old": old, "new": new}[spelling]
        return engine_for({"text_config": text}, STATED).namespace_id

    assert namespace(4, "old") == namespace(4, "new") != namespace(2, "new")
    with pytest.raises(ConfigError, match="resolved dtype"):
        engine_for({}, STATED)


def test_items_that_interleave_keep_their_runs():
    apart = [("b", [(9, 2)]), ("a", [(1, 2), (6, 3)])]
    assert sdk.media_from_runs(apart) == [Media("a", 1, 8), Media("b", 9, 2)]
    # Both have the same tokens and the same outer bounds.
    first = [("a", [(0, 1), (2, 1), (5, 1)]), ("b", [(1, 1), (3, 2)])]
    second = [("a", [(0, 1), (3, 1), (5, 1)]), ("b", [(1, 2), (4, 1)])]
    keys = [ENGINE.keys(Request([PAD] * 8, sdk.media_from_runs(each))) for each in (first, second)]
    assert keys[0] != keys[1]


def test_importing_an_adapter_loads_no_engine():
    program = (
        "import sys\n"
        "from keyengine.adapters import sdk, sglang, transformers, trtllm\n"
        "heavy = {'lmcache', 'numpy', 'peft', 'sglang', 'tensorrt_llm', 'torch', 'transformers'}\n"
        "print(sorted(heavy & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", program], text=True) == "[]\n"
