"""The portable namespace on real `VllmConfig`s, requests and schedulers."""

import contextlib
import importlib.util
import tomllib

import pytest
import transformers
from vllm.config import LoRAConfig

from adapters.portable.suite import NAMED, OWN_OVERRIDES, PORTABLE, SHARED_OVERRIDES, Suite
from adapters.portable.vectors import TEXT, VECTORS, digests, pinned_engine
from engines.vllm.builders import LLM, VLM, build_config, build_request, lora_request
from engines.vllm.configs import changed
from keyengine import KeyEngine, LoRA, adapter_digest
from keyengine.adapters import sdk
from keyengine.adapters.vllm import VLLMAdapter, to_config
from release import names

# There the field rope_theta wins over the base in a table, even where only its class sets it.
HAS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
CAN_QUANTIZE = importlib.util.find_spec("compressed_tensors") is not None


def adapter_for(source, settings, overrides=None, options=None, values=None, **how):
    """`values` holds settings that a CPU cannot start with."""
    options = {"keyengine.config": settings} | (options or {})
    config = build_config(source, options=options, hf_overrides=overrides or {}, **how)
    on_gpu = changed(config, **{"device_config.device_type": "cuda"} | (values or {}))
    return contextlib.closing(VLLMAdapter(on_gpu))


def other_epsilon(config):
    config.rms_norm_eps = 0.001
    return config


class TestVLLM(Suite):
    name = "vllm"
    cannot_run = () if CAN_QUANTIZE else ("quantized",)
    own_vectors = ("another base",) if HAS_TRANSFORMERS_4 else ()
    own_overrides = OWN_OVERRIDES[1:] if HAS_TRANSFORMERS_4 else OWN_OVERRIDES
    own_loras = ("alpha_pattern",)
    changes = (
        {"overrides": other_epsilon},
        {"cache": {"cache_dtype": "fp8"}},
        {"disable_sliding_window": True},
        {"values": {"model_config.quantization": "fp8"}},
        {"values": {"load_config.load_format": "dummy"}},
        {"parts": {"lora_config": LoRAConfig(lora_dtype="float16")}},
        {"parts": {"additional_config": {"a_new_option": 1}}},
    )
    harmless = (
        {"parts": {"lora_config": LoRAConfig(max_loras=3)}},
        {"max_model_len": 512, "cache": {"block_size": 32}},
    )

    def start(self, source, settings, overrides=None, **own):
        with adapter_for(source, settings, overrides, **own) as adapter:
            return adapter.engine

    def keys(self, source, settings, request, lora=None):
        with adapter_for(source, settings, parts={"lora_config": LoRAConfig()}) as adapter:
            built = build_request(request, lora=lora and lora_request("a", lora))
            [keys] = adapter.track(built).start().writes
            return keys

    @pytest.mark.skipif(HAS_TRANSFORMERS_4, reason="its hub cache cannot be moved once imported")
    def test_so_has_a_hub_model_by_its_name_or_its_folder(self, snapshot):
        super().test_so_has_a_hub_model_by_its_name_or_its_folder(snapshot)

    @pytest.mark.parametrize(
        ("vector", "overrides"),
        [("another base", OWN_OVERRIDES[0])] if HAS_TRANSFORMERS_4 else SHARED_OVERRIDES,
    )
    def test_an_override_that_all_engines_read_alike_is_shared(self, folder, vector, overrides):
        super().test_an_override_that_all_engines_read_alike_is_shared(folder, vector, overrides)

    def test_a_weight_version_is_spelled_as_in_the_other_engines(self, folder, tmp_path):
        (tmp_path / "version").write_text("2")
        options = {"keyengine.weight_version_file": str(tmp_path / "version")}
        expected = pinned_engine(namespace={"weight_version": "2"})
        assert self.text_digests(folder, options=options) == digests(expected.keys(TEXT))

    def test_media_options_count(self, copy_of):
        folder = copy_of(VECTORS["multimodal"]["config_json"])
        sizes = [{"size": {"longest_edge": edge}} for edge in (512, 1024, 1024)]
        found = [self.text_digests(folder, mm_processor_kwargs=each)[0] for each in sizes]
        assert found[1] == found[2] and len({*found, VECTORS["multimodal"]["digests"][0]}) == 3

    def test_a_window_is_shared_until_it_is_switched_off(self, copy_of):
        folder = copy_of(VECTORS["window"]["config_json"])
        wider = self.text_digests(folder, overrides={"sliding_window": 1024})
        assert wider == VECTORS["wider window"]["digests"]
        for off in ({"overrides": {"sliding_window": None}}, {"disable_sliding_window": True}):
            engine = self.start(folder, PORTABLE | NAMED, max_model_len=512, **off)
            assert engine.config.namespace["engine"] == "vllm"

    def test_longrope_is_its_own_and_follows_the_longest_prompt(self, copy_of):
        factors = {"short_factor": [1.0] * 32, "long_factor": [2.0] * 32}
        rope = {"rope_type": "longrope", "original_max_position_embeddings": 1024} | factors
        folder = copy_of(VECTORS["llama"]["config_json"] | {"rope_scaling": rope})
        engines = [self.start(folder, PORTABLE | NAMED, max_model_len=n) for n in (512, 1024, 2048)]
        short, also_short, long = (engine.namespace_id for engine in engines)
        assert short == also_short != long and engines[0].config.namespace["engine"] == "vllm"

    @pytest.mark.skipif(not CAN_QUANTIZE, reason="vLLM needs compressed_tensors for that")
    def test_a_quantized_checkpoint_is_its_own_on_a_cpu(self, copy_of):
        folder = copy_of(VECTORS["quantized"]["config_json"])
        engine = self.start(folder, PORTABLE | NAMED, values={"device_config.device_type": "cpu"})
        assert engine.config.namespace["engine"] == "vllm"

    def test_a_lora_for_the_embeddings_is_its_own(self, folder, tmp_path):
        lora = self.write_lora(tmp_path / "lora", folder, "embed_tokens.lora_embedding_A")
        as_peft_applies_it = TEXT.replace(lora=LoRA(digest=adapter_digest(lora)))
        found = self.keys(folder, PORTABLE | NAMED, TEXT, lora)
        assert digests(found) != digests(pinned_engine().keys(as_peft_applies_it))

    @pytest.mark.parametrize("is_portable", [True, False])
    def test_the_written_config_has_the_setting_only_if_it_is_on(
        self, copy_of, tmp_path, is_portable
    ):
        file = tmp_path / "written.toml"
        engine = self.start(
            copy_of(VECTORS["multimodal"]["config_json"]),
            NAMED | PORTABLE | {"portable": is_portable},
            options={"keyengine.write_config": str(file)},
        )
        assert ("portable" in tomllib.loads(file.read_text())) == is_portable
        request = names.requests(8)["image"]
        assert KeyEngine(file).keys(request).texts() == engine.keys(request).texts()


@pytest.mark.parametrize("model", [LLM, VLM])
def test_a_real_hub_model_has_the_sdk_s_namespace(model):
    ours = to_config(build_config(model), PORTABLE)
    theirs = sdk.to_config(transformers.AutoConfig.from_pretrained(model), PORTABLE)
    assert KeyEngine(ours).namespace_id == KeyEngine(theirs).namespace_id


def test_a_connector_that_rewrites_the_bytes_names_their_layout():
    config = build_config(LLM)
    own, common = (to_config(config, PORTABLE, stored_layout=each) for each in (None, {"v": 1}))
    assert (common.namespace, common.layout) == (own.namespace, {"v": 1}) and own.layout["device"]
