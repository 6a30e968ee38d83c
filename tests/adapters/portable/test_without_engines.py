"""The suite on the adapters that need no package, given the content of config.json."""

import os

import pytest

from adapters.builders import llm_request, sdk_request
from adapters.portable.suite import NAMED, PORTABLE, YARN, Suite, read_config
from adapters.portable.vectors import CHUNK, LLAMA, TEXT, VECTORS, digests, pinned_engine
from adapters.test_trtllm_settings import llm_args
from keyengine import ConfigError, KeyEngine, LoRA, Media, adapter_digest
from keyengine.adapters import sdk, trtllm
from keyengine.adapters.common.carrier import carrier_address
from keyengine.adapters.common.revision import cached_file


def content(source, overrides):
    """The file's fields with RoPE in one table, as a loaded config has it, and then edited."""
    folder = source if os.path.isdir(source) else cached_file(source, "config.json").parent
    fields = read_config(folder) | {"_name_or_path": source}
    edits = dict(overrides or {})
    if "rope_theta" in fields and not fields["rope_scaling"]:
        fields["rope_parameters"] = {"rope_theta": fields.pop("rope_theta")}
    if "rope_scaling" in edits:
        edits["rope_parameters"] = edits.pop("rope_scaling")
    return fields | edits


class TestSDK(Suite):
    name = "sdk"
    changes = ({"kv_dtype": "fp8"},)

    def start(self, source, settings, overrides=None, dtype=None, **stated):
        edits = (overrides or {}) | ({"torch_dtype": dtype} if dtype else {})
        return KeyEngine(sdk.to_config(content(source, edits), settings | stated))

    def keys(self, source, settings, request, lora=None):
        given = request.replace(lora=lora and LoRA(digest=adapter_digest(lora)))
        return self.start(source, settings).keys(sdk.to_request(sdk_request(given)))

    @pytest.mark.parametrize("vector", VECTORS)
    def test_the_content_of_the_file_is_enough(self, vector):
        config = sdk.to_config(VECTORS[vector]["config_json"], PORTABLE | NAMED)
        assert digests(KeyEngine(config).keys(TEXT)) == VECTORS[vector]["digests"]

    def test_two_spellings_of_rope_that_disagree_are_not_shared(self):
        fields = LLAMA | {"rope_parameters": {"rope_theta": 500000.0}}
        assert sdk.to_config(fields, PORTABLE | NAMED).namespace["engine"] == "sdk"

    def test_a_model_that_computes_in_another_dtype_than_its_kv_is_not_shared(self, folder):
        settings = PORTABLE | NAMED | {"kv_dtype": "bfloat16"}
        assert self.text_digests(folder, settings) == VECTORS["llama"]["digests"]
        wide, half = (self.start(folder, settings, dtype=each) for each in ("float32", "float16"))
        assert wide.namespace_id != half.namespace_id and wide.config.namespace["engine"] == "sdk"

    @pytest.mark.parametrize(
        ("options", "fields", "owner"),
        [
            ({"mrope_section": [8, 12, 12]}, {}, "sdk"),
            ({"mscale": 1.0, "mscale_all_dim": 1.0}, {}, "sdk"),
            ({"mscale": 1.0, "mscale_all_dim": 1.0}, {"kv_lora_rank": 512}, None),
        ],
    )
    def test_yarn_is_shared_only_where_all_engines_read_it_alike(self, options, fields, owner):
        config = LLAMA | fields | {"rope_scaling": YARN | options}
        assert sdk.to_config(config, PORTABLE | NAMED).namespace.get("engine") == owner

    def test_it_may_say_whose_media_ids_it_passes_on(self):
        producer = {"mm_hash": {"engine": "vllm", "trust_uuids": True}}
        config = sdk.to_config(LLAMA, PORTABLE | NAMED | {"producer": producer})
        request = TEXT.replace(mm=[Media("uuid:cat", CHUNK, 4)])
        expected = pinned_engine(producer=producer).keys(request)
        assert digests(KeyEngine(config).keys(request)) == digests(expected)


class TestTensorRTLLM(Suite):
    """On stand-ins for its arguments and requests."""

    name = "tensorrt-llm"
    own_vectors = ("quantized",)
    own_loras = ("use_rslora", "alpha_pattern")
    changes = (
        {"kv_cache_config.dtype": "fp8"},
        {"quant_config.quant_algo": "W4A16"},
        {"model_kwargs": {"num_hidden_layers": 1}},
        {"pipeline_parallel_size": 2},
        {"a_new_argument": 1},
    )
    harmless = ({"max_batch_size": 3},)

    def start(self, source, settings, overrides=None, **own):
        arguments = llm_args({"model": source} | own)
        return KeyEngine(trtllm.to_config(arguments, content(source, overrides), settings))

    def keys(self, source, settings, request, lora=None):
        """The connector gets no keys, so this finds those that its carrier tokens spell."""
        engine = self.start(source, settings)
        fields = {
            "lora_task_id": lora and 7,
            "py_lora_path": lora,
            "cache_salt": request.cache_salt,
        }
        carrier = trtllm.CarrierRequests(engine).wrap(llm_request(request.tokens, **fields))
        marks = ("", f":{self.name}")
        loras = [LoRA(digest=adapter_digest(lora) + mark) for mark in marks] if lora else [None]
        [keyed] = [
            candidate
            for candidate in (request.replace(lora=each) for each in loras)
            if carrier_address(engine, candidate).tokens == carrier.get_tokens(0)
        ]
        return engine.keys(keyed)

    def test_it_cannot_claim_another_engine_s_media(self, folder):
        with pytest.raises(ConfigError, match="sets producer.mm_hash.engine to 'vllm'"):
            self.start(folder, PORTABLE | NAMED | {"producer": {"mm_hash": {"engine": "vllm"}}})
