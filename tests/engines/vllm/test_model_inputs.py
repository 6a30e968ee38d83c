"""Settings that change no KV in most models, and do in a few."""

import json
import shutil
from unittest import mock

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from vllm.config import LoRAConfig

from engines.vllm.builders import (
    IMAGE_TOKEN,
    LLM,
    VLM,
    build_config,
    build_request,
    content_id,
    lora_request,
    write_adapter,
)
from engines.vllm.configs import NAMED, built_once, changed, checkpoint, ids_of, write_model
from keyengine import ConfigError, KeyEngine, Media, Request
from keyengine.adapters.vllm import VLLMAdapter, to_config, to_request
from keyengine.explain import explain
from keyengine.request.content import adapter_digest

LLAMA4 = {
    "architectures": ["Llama4ForCausalLM"],
    "model_type": "llama4_text",
    "max_position_embeddings": 131072,
}
TOKENIZER = "model_config.tokenizer"


def tunes_attention(config):
    """What vLLM's own class decides, before it builds any layer."""
    from vllm.model_executor.models import llama4

    with (
        mock.patch.object(llama4.LlamaForCausalLM, "__init__", side_effect=InterruptedError),
        pytest.raises(InterruptedError),
    ):
        llama4.Llama4ForCausalLM(vllm_config=config)
    return config.model_config.hf_config.attn_temperature_tuning


def test_llama4_is_apart_exactly_where_vllm_turns_its_attention_temperature_off(tmp_path):
    default = build_config(write_model(tmp_path / "model", LLAMA4), max_model_len=None)
    generation = write_model(tmp_path / "generation", {})
    (generation / "generation_config.json").write_text('{"attn_temperature_tuning": false}')
    limit = "model_config.max_model_len"
    overrides = "model_config.override_generation_config"
    cases = [
        ({limit: 32769}, True),
        ({limit: 32768}, False),
        ({limit: 8192}, False),
        ({overrides: {"temperature": 0.5}}, True),
        ({overrides: {"attn_temperature_tuning": False}}, False),
        ({limit: 16384, overrides: {"attn_temperature_tuning": True}}, True),
        ({"model_config.generation_config": str(generation)}, False),
    ]
    tuned = to_config(default, NAMED)
    assert "untuned_attention" not in tuned.namespace
    for settings, is_tuned in cases:
        config = changed(default, **settings)
        assert (to_config(config, NAMED) == tuned) is is_tuned, settings
        assert tunes_attention(config) is is_tuned, settings
    # No position of these prompts is late enough to be scaled.
    assert to_config(changed(default, **{limit: 8191}), NAMED) == tuned
    short = to_config(changed(default, **{limit: 32768}), NAMED)
    assert limit in str(explain(KeyEngine(tuned), other_engine=KeyEngine(short)))


def with_file(folder, name, content):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(content))
    return str(folder)


def test_a_model_with_engram_layers_is_named_by_its_tokenizer_s_content(tmp_path):
    plain = built_once(LLM)
    engram = changed(plain, **{"model_config.hf_text_config.engram_layer_ids": [1]})
    (tmp_path / "copy").mkdir()
    shutil.copy(hf_hub_download(LLM, "tokenizer.json"), tmp_path / "copy")

    def with_tokenizer(config, folder):
        return ids_of(changed(config, **{TOKENIZER: str(folder)}))

    one, same, other = (
        with_tokenizer(engram, with_file(tmp_path / name, "tokenizer.json", vocabulary))
        for name, vocabulary in {"one": ["a"], "same": ["a"], "other": ["b"]}.items()
    )
    assert one == same != other
    assert one != ids_of(engram) == with_tokenizer(engram, tmp_path / "copy")
    assert with_tokenizer(plain, tmp_path / "one") == ids_of(plain)
    with pytest.raises(ConfigError, match="no tokenizer.json"):
        with_tokenizer(engram, tmp_path)


def test_mistral_s_tokenizer_counts_for_a_model_that_takes_media(tmp_path):
    own = with_file(checkpoint(tmp_path / "own"), "tekken.json", {"image": {"max_image_size": 1}})

    def with_size(model, size):
        folder = with_file(tmp_path / str(size), "tekken.json", {"image": {"max_image_size": size}})
        return ids_of(changed(built_once(model), **{"model_config.model": own, TOKENIZER: folder}))

    unset = changed(built_once(VLM), **{"model_config.model": own, TOKENIZER: own})
    assert ids_of(unset) == with_size(VLM, 1) != with_size(VLM, 2)
    assert with_size(LLM, 1) == with_size(LLM, 2)
    assert ids_of(changed(built_once(VLM), **{TOKENIZER: LLM})) == ids_of(built_once(VLM))


def test_with_pruning_and_mrope_only_a_prompt_with_media_bypasses():
    def bypasses(request, *, rate, uses_mrope):
        config = changed(
            built_once(VLM), **{"model_config.multimodal_config.video_pruning_rate": rate}
        )
        with mock.patch.object(type(config.model_config), "uses_mrope", uses_mrope):
            adapter = VLLMAdapter(config, chunk_size=16)
        plan = adapter.track(build_request(request)).start()
        assert bool(plan.writes) is not bool(adapter.bypasses)
        return adapter.bypasses

    text = Request(range(100, 164))
    pictured = Request([*[IMAGE_TOKEN] * 4, *range(100, 160)], mm=[Media(content_id("cat"), 0, 4)])
    assert bypasses(pictured, rate=0.5, uses_mrope=True) == {"pruned_media": 1}
    assert bypasses(text, rate=0.5, uses_mrope=True) == {}
    assert bypasses(pictured, rate=None, uses_mrope=True) == {}
    assert bypasses(pictured, rate=0.5, uses_mrope=False) == {}


def test_only_the_additional_options_that_quantize_anew_part_two_engines():
    def with_option(config, **option):
        return ids_of(changed(config, additional_config=option))

    plain = built_once(LLM)
    quantized = changed(plain, **{"model_config.quantization": "fp8"})
    specialized = {"decode_backend": "latency_specialized"}
    assert with_option(quantized, **specialized) != ids_of(quantized)
    assert with_option(plain, **specialized) == ids_of(plain)
    assert with_option(plain, dspark_fused_markov=True) == ids_of(plain)
    assert with_option(plain, **{"keyengine.request_log": "log"}) == ids_of(plain)
    ulysses = changed(plain, additional_config={"ulysses_prefill": "full"})
    assert ids_of(ulysses, {"waive": ["additional_config.ulysses_prefill"]}) != ids_of(plain)


@pytest.mark.parametrize("claims_old_release", [False, True])
def test_a_lora_for_embeddings_is_apart_where_vllm_cannot_skip_them(
    claims_old_release, tmp_path, monkeypatch
):
    always_applies = claims_old_release or not hasattr(LoRAConfig(), "enable_embedding_modules")
    if claims_old_release:
        monkeypatch.setattr("vllm.__version__", "0.34.0")

    def is_apart(tensor, file, save):
        folder = write_adapter(tmp_path / f"{tensor}-{file}", "")
        (folder / "adapter_model.safetensors").unlink()
        save({f"base_model.model.{tensor}": torch.ones(2, 2)}, folder / file)
        built = build_request(Request(range(64)), lora=lora_request("a", folder))
        request = to_request(built)
        adapter = VLLMAdapter(built_once(LLM), chunk_size=16)
        assert adapter.track(built).start() == adapter.engine.track(request).plan
        return request.lora.digest != adapter_digest(folder)

    for file, save in {
        "adapter_model.safetensors": save_file,
        "adapter_model.bin": torch.save,
    }.items():
        assert is_apart("model.embed_tokens.lora_embedding_A", file, save) is always_applies
        assert not is_apart("model.layers.0.self_attn.q_proj.lora_A.weight", file, save)
        assert not is_apart("lm_head.lora_A.weight", file, save)
