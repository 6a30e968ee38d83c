"""The prefix cache on small models with random weights, each hit compared with a cold run."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from engines.transformers.builders import (
    PROMPT,
    WITH_LOGITS,
    cache_of,
    checked,
    drift,
    engine_request,
    hits,
    save_adapter,
    text_inputs,
    tiny_llm,
)
from keyengine import ConfigError, LoRA, Media, Request, adapter_digest
from keyengine.adapters.transformers import to_request
from keyengine.stores import lookup, open_store
from support import RedisServer


def test_a_batch_feature_gives_back_its_request():
    request = Request(range(40), [Media("a", 3, 9)], LoRA("x", "ab"), "acme", tags={"t": 1})
    assert to_request(engine_request(request)) == request


def test_every_kind_of_store_serves_what_lookup_reports(model, store_url):
    with open_store(store_url) as store:
        cache = cache_of(model, store)
        assert hits(cache, model) == [0, 24]
        assert lookup(cache.engine, store, [cache.engine.keys(to_request(PROMPT))]).tokens == 24


@pytest.mark.parametrize("kind", ["Qwen2", "GPTNeoX", "Phi"])
def test_other_causal_architectures_resume(store, kind):
    model = tiny_llm(kind=kind)
    assert hits(cache_of(model, store), model) == [0, 24]


def test_the_last_token_always_runs(model, store):
    assert hits(cache_of(model, store), model, text_inputs(range(3, 19))) == [0, 15]
    assert hits(cache_of(model, store, partial_chunks=True), model) == [16, 29]
    assert hits(cache_of(model, store, chunk_size=1), model, text_inputs([5])) == [0, 0]


def test_the_next_turn_hits_on_the_reply(model, store):
    cache = cache_of(model, store)
    turn = cache.generate(PROMPT, max_new_tokens=18, min_new_tokens=18).output[0].tolist()
    # The reply's last token, which ends the sixth chunk, never ran.
    assert checked(cache, model, text_inputs([*turn, 7, 8])) == 40


def test_sampling_gives_the_same_text_from_the_same_seed(model, store):
    cache, outputs = cache_of(model, store), []
    for _ in range(2):
        torch.manual_seed(1)
        outputs.append(cache.generate(PROMPT, do_sample=True, max_new_tokens=6))
    assert [each.hit_tokens for each in outputs] == [0, 24]
    assert torch.equal(outputs[0].output, outputs[1].output)


def test_embeddings_differ_from_the_row_that_differs(model, store):
    cache, rows = cache_of(model, store), torch.randn(1, 30, 32)
    assert hits(cache, model, {"inputs_embeds": rows}) == [0, 24]
    rows = rows.clone()
    rows[0, 17, 0] += 1
    assert hits(cache, model, {"inputs_embeds": rows}) == [16, 24]


@pytest.mark.parametrize("revision", [None, "v1"])
@pytest.mark.parametrize("change", ["in place", "through data", "dtype", "config"])
def test_a_model_that_changes_misses(model, store, revision, change):
    cache, weight = cache_of(model, store, revision=revision), model.model.embed_tokens.weight
    assert hits(cache, model) == [0, 24]
    if change == "in place":
        with torch.no_grad():
            weight[5, 1] += 1
    elif change == "through data":
        weight.data += torch.randn_like(weight)
    elif change == "dtype":
        model.double()
    else:
        model.config.num_hidden_layers = 1
    assert hits(cache, model) == [0, 24]


def test_equal_models_share_and_others_do_not(model, store):
    assert hits(cache_of(model, store), model) == [0, 24]
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}
    others = [
        tiny_llm(),
        tiny_llm(seed=1),
        tiny_llm(rope_parameters=rope),
        tiny_llm(rms_norm_eps=0.1),
    ]
    assert [checked(cache_of(each, store), each, PROMPT) for each in others] == [24, 0, 0, 0]


def test_an_entry_is_a_safetensors_file(model, store, tmp_path):
    checked(cache_of(model, store), model, PROMPT)
    tensors = load_file(next((tmp_path / "kv").glob("ke2.*")))
    assert sorted(tensors) == ["0.keys", "0.values", "1.keys", "1.values", "checksum"]
    assert tensors["1.keys"].shape == (1, 2, 8, 8)


@pytest.mark.parametrize("damage", ["flipped", "cut", "empty", "another's"])
def test_a_damaged_entry_is_a_miss_and_is_replaced(model, store, damage):
    cache = cache_of(model, store)
    checked(cache, model, PROMPT)
    first, name, _ = cache.engine.keys(to_request(PROMPT)).texts()
    whole = bytearray(store.get(name))
    flipped = whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:]
    payloads = {"flipped": flipped, "cut": whole[:-1], "empty": b"", "another's": store.get(first)}
    store.put(name, bytes(payloads[damage]))
    assert hits(cache, model) == [8, 24]
    assert cache.bypasses == ({} if damage == "empty" else {"damaged_entry": 1})  # no entry at all


def test_a_store_that_is_down_does_not_stop_generation(model, tmp_path):
    server = RedisServer(tmp_path)
    try:
        cache = cache_of(model, open_store(server.url, timeout=2))
    finally:
        server.kill()
    assert checked(cache, model, PROMPT) == 0
    assert sum(cache.bypasses.values()) == 2  # one read and one write


PADDED = PROMPT | {"attention_mask": torch.tensor([[0] * 4 + [1] * 26])}
BYPASSED = [
    ({name: value.repeat(2, 1) for name, value in PROMPT.items()}, {}, "batch"),
    (PADDED, {}, "attention_mask"),
    (PROMPT | {"position_ids": torch.arange(30)[None] * 2}, {}, "unknown_field"),
    ({"input_ids": torch.arange(30)[None]}, {}, "generation_mode"),
    (PROMPT, {"num_beams": 2}, "generation_mode"),
    (PROMPT, {"prompt_lookup_num_tokens": 2}, "generation_mode"),
    (PROMPT, {"use_cache": False}, "generation_mode"),
    (PROMPT, {"output_hidden_states": True}, "generation_mode"),
]


@pytest.mark.parametrize(("inputs", "options", "reason"), BYPASSED)
def test_what_cannot_be_keyed_runs_cold_and_is_counted(model, store, inputs, options, reason):
    cache = cache_of(model, store)
    result = cache.generate(inputs, **WITH_LOGITS | options)
    assert drift(result.output, model.generate(**inputs, **WITH_LOGITS | options)) == 0
    assert (result.bypass, cache.bypasses, list(store.scan())) == (reason, {reason: 1}, [])


def test_settings_count_wherever_they_are_given(model, store):
    cache, settings = cache_of(model, store), transformers.GenerationConfig
    assert cache.generate(PROMPT, generation_config=settings(max_new_tokens=1)).bypass is None
    assert cache.generate(PROMPT, generation_config=settings(max_new_tokens=1, num_beams=2)).bypass
    with torch.autocast("cpu"):
        assert cache.generate(PROMPT, max_new_tokens=1).bypass == "generation_mode"
    assert cache.generate(PROMPT, max_new_tokens=1, extra={"x": 1}).bypass == "uncovered_identity"
    model.train()
    assert cache.generate(PROMPT, max_new_tokens=1).bypass == "generation_mode"


def test_models_and_settings_that_cannot_resume_are_refused_at_once(model, store):
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    for other, problem in [
        (tiny_llm(kind="Mistral", sliding_window=4), "sliding-window"),
        (tiny_llm(rope_parameters=dynamic), "RoPE"),
        (tiny_llm().to("meta"), "weights cannot be read"),
        ("a name", "pass a transformers model"),
    ]:
        with pytest.raises(ConfigError, match=problem):
            cache_of(other, store)
    for name, value in {"kv_dtype": "bfloat16", "separator": [1], "phase": "dual"}.items():
        with pytest.raises(ConfigError, match=name):
            cache_of(model, store, **{name: value})
    with pytest.raises(ConfigError, match="layout.engine"):
        cache_of(model, store, layout={"engine": "vllm"})
    with pytest.raises(ConfigError, match="open_store"):
        cache_of(model, "kv")


@pytest.fixture
def adapted(model, tmp_path):
    for seed, name in enumerate(["sql", "poems"]):
        save_adapter(model, tmp_path / name, seed)
    adapted = peft.PeftModel.from_pretrained(model, tmp_path / "sql", adapter_name="sql")
    adapted.load_adapter(tmp_path / "poems", adapter_name="poems")
    return adapted.eval()


def test_an_adapter_has_the_digest_of_its_folder(adapted, tmp_path):
    assert to_request(PROMPT, adapted).lora == LoRA("sql", adapter_digest(tmp_path / "sql"))
    built_in = tiny_llm()
    built_in.load_adapter(str(tmp_path / "poems"))
    assert to_request(PROMPT, built_in).lora.digest == adapter_digest(tmp_path / "poems")
    built_in.disable_adapters()
    assert to_request(PROMPT, built_in).lora is None


def test_an_adapter_hits_under_another_name_and_path(adapted, store, tmp_path):
    cache = cache_of(adapted, store)
    checked(cache, adapted, PROMPT)
    adapted.load_adapter(shutil.copytree(tmp_path / "sql", tmp_path / "moved"), adapter_name="copy")
    adapted.set_adapter("copy")
    assert checked(cache, adapted.eval(), PROMPT) == 24


def test_a_disabled_adapter_shares_with_the_plain_model(adapted, store):
    plain = tiny_llm()
    checked(cache_of(plain, store), plain, PROMPT)
    with adapted.disable_adapter():
        assert checked(cache_of(adapted, store), adapted, PROMPT) == 24


def test_an_adapter_that_changes_in_memory_misses(adapted, store, tmp_path):
    cache = cache_of(adapted, store)
    assert hits(cache, adapted) == [0, 24]
    with peft.helpers.rescale_adapter_scale(adapted, 0.5):
        assert hits(cache, adapted) == [0, 24]
    peft.set_peft_model_state_dict(adapted, peft.load_peft_weights(str(tmp_path / "poems")), "sql")
    assert hits(cache, adapted) == [0, 24]
    adapted.base_model.set_adapter(["sql", "poems"])
    assert hits(cache, adapted.eval()) == [0, 24]


def test_a_merged_adapter_is_not_served_the_base_models_kv(adapted, store):
    base = adapted.get_base_model()
    cache = cache_of(base, store)
    with adapted.disable_adapter():
        checked(cache, base, PROMPT)
    adapted.merge_adapter()
    assert cache.generate(PROMPT, max_new_tokens=1).bypass == "adapter_unsupported"
    adapted.unmerge_adapter()
    assert hits(cache, adapted.merge_and_unload()) == [0, 24]


def test_an_activated_adapter_shares_what_comes_before_it(model, store, tmp_path):
    checked(cache_of(model, store), model, PROMPT)
    folder = save_adapter(model, tmp_path / "sql", 0, alora_invocation_tokens=[21, 22])
    adapted = peft.PeftModel.from_pretrained(model, folder).eval()
    assert to_request(PROMPT, adapted).lora.start == 18
    assert to_request(text_inputs(range(3, 22)), adapted).lora is None
    assert hits(cache_of(adapted, store), adapted) == [16, 24]


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"modules_to_save": ["input_layernorm"]}])
def test_an_adapters_further_weights_are_part_of_it(store, tmp_path, settings):
    folder = save_adapter(tiny_llm(), tmp_path / "sql", 0, **settings)
    adapted = peft.PeftModel.from_pretrained(tiny_llm(), folder).eval()
    cache = cache_of(adapted, store)
    assert hits(cache, adapted) == [0, 24]
    for name, weight in adapted.named_parameters():
        if "magnitude" in name or "modules_to_save" in name:
            weight.data *= 2
    assert hits(cache, adapted) == [0, 24]


def test_prompt_tuning_bypasses(model, store):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    cache = cache_of(peft.get_peft_model(model, config).eval(), store)
    assert cache.generate(PROMPT, max_new_tokens=1).bypass == "adapter_unsupported"
