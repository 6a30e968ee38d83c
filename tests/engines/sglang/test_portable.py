"""The portable namespace on SGLang's real configs, requests and cache stack."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.lora.lora_config import LoRAConfig
from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.server_args import ServerArgs, set_global_server_args_for_scheduler

from adapters.portable.suite import NAMED, PORTABLE, Suite
from adapters.portable.vectors import CHUNK, LLAMA, TEXT, VECTORS, digests, pinned_engine
from engines.sglang.builders import engine_request, make_req
from engines.sglang.lora_folders import write_lora
from engines.sglang.server import stored
from engines.sglang.test_storage import update_weights
from keyengine import KeyEngine, LoRA, Request, adapter_digest
from keyengine.adapters import sdk
from keyengine.adapters.sglang import to_config, to_request
from keyengine.adapters.sglang.loras import portable_digest
from support import write_config

PROMPT = list(range(1, 44))


class TestSGLang(Suite):
    name = "sglang"
    own_vectors = ("window", "wider window")
    own_loras = ("use_rslora", "alpha_pattern")
    changes = (
        {"kv_cache_dtype": "fp8_e4m3", "pool_dtype": torch.float8_e4m3fn},
        {"model": {"quantization": "fp8"}},
        {"load_format": "dummy"},
        {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["k_proj"]},
        {"enable_tf32_matmul": True},
        {"mm_process_config": {"image": {"max_pixels": 9}}},
        {"mm_process_config": {"image": {"max_pixels": 99}}},
    )
    harmless = (
        {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["all"]},
        {"hicache_mem_layout": "layer_first", "model": {"context_length": 512}},
    )

    def start(self, source, settings, overrides=None, model=(), pool_dtype=None, **arguments):
        given = ServerArgs(model_path="dummy", device="cpu", page_size=CHUNK, **arguments)
        set_global_server_args_for_scheduler(given)
        model_config = ModelConfig(
            source,
            model_override_args=json.dumps(overrides or {}),
            dtype=given.dtype,
            **dict(model),
        )
        pool = SimpleNamespace(dtype=pool_dtype or model_config.dtype)
        pools = SimpleNamespace(get_kvcache=lambda: pool)
        params = SimpleNamespace(page_size=CHUNK, is_eagle=False, token_to_kv_pool_allocator=pools)
        return KeyEngine(to_config(model_config, params, settings))

    def keys(self, source, settings, request, lora=None):
        engine = self.start(source, settings)
        named = lora and LoRA(digest=portable_digest(None, lora))
        req, options = engine_request(request.replace(lora=named))
        return engine.keys(to_request(req, **options))

    # The server labels its own weights.
    @pytest.mark.parametrize("stated", [{"model": "org/other"}, {"revision": "v2"}])
    def test_what_the_operator_states_parts_all_engines_alike(self, folder, stated):
        super().test_what_the_operator_states_parts_all_engines_alike(folder, stated)

    def test_a_weight_version_is_spelled_as_in_the_other_engines(self, folder):
        expected = pinned_engine(namespace={"weight_version": "2"})
        assert self.text_digests(folder, weight_version="2") == digests(expected.keys(TEXT))

    def test_an_override_whose_type_it_passes_over_is_not_shared(self, folder):
        """It merges the table into the model's, whose rope_type then wins."""
        overrides = {"rope_scaling": VECTORS["yarn"]["config_json"]["rope_scaling"]}
        assert (
            self.start(folder, PORTABLE | NAMED, overrides).config.namespace["engine"] == "sglang"
        )

    def test_a_window_that_no_prompt_reaches_is_shared(self, copy_of):
        folder = copy_of(VECTORS["window"]["config_json"])
        found = self.text_digests(folder, model={"context_length": 256})
        assert found == VECTORS["window"]["digests"]

    def test_longrope_is_its_own_and_follows_the_context_length(self, copy_of):
        factors = {"short_factor": [1.0] * 32, "long_factor": [2.0] * 32}
        rope = {"rope_type": "longrope", "original_max_position_embeddings": 1024} | factors
        folder = copy_of(LLAMA | {"rope_scaling": rope})
        short, long = (
            self.start(folder, PORTABLE | NAMED, model={"context_length": n}) for n in (512, 2048)
        )
        assert short.namespace_id != long.namespace_id
        assert short.config.namespace["engine"] == "sglang"


@pytest.fixture
def shared(start, model_folder, tmp_path):
    """Makes `start`'s servers portable. Gives the digests that the SDK has for a request there."""
    write_config(tmp_path / "ke.toml", PORTABLE | NAMED)

    def of(request):
        hf_config = transformers.AutoConfig.from_pretrained(model_folder)
        return digests(KeyEngine(sdk.to_config(hf_config, PORTABLE | NAMED)).keys(request))

    return of


def is_stored(tmp_path, wanted):
    return all(any(digest in name for name in stored(tmp_path)) for digest in wanted)


def test_a_server_stores_pages_under_the_shared_digests(start, shared, tmp_path):
    assert [start().serve(make_req(PROMPT, cache_salt="acme")) for _ in range(2)] == [0, 40]
    assert is_stored(tmp_path, shared(Request(PROMPT, cache_salt="acme")))


def test_updated_weights_are_never_the_checkpoint_s_whatever_they_are_called(start, shared):
    start().serve(make_req(PROMPT), "the checkpoint's")
    server = start(weight_version="1")
    update_weights(server, "default")
    assert server.serve(make_req(PROMPT), "new") == 0


@pytest.mark.parametrize(("options", "mark"), [({}, ""), ({"use_rslora": True}, ":sglang")])
def test_a_server_marks_a_lora_that_it_scales_otherwise(start, shared, tmp_path, options, mark):
    folder = write_lora(tmp_path / "lora", 1, layers=1)
    file = tmp_path / "lora/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | options))
    server, ref = start(), LoRARef(lora_name="sql", lora_path=folder)
    manager = SimpleNamespace(
        configs={ref.lora_id: LoRAConfig(folder)},
        loras={},
        base_hf_config=transformers.LlamaConfig(num_hidden_layers=1),
        load_config=LoadConfig(),
        target_modules={"qkv_proj"},
        **dict.fromkeys(("lora_backend", "base_model", "speculative_algorithm")),
    )
    LoRAManager.load_lora_weights(manager, ref)
    assert manager.loras[ref.lora_id].scaling == 1  # PEFT gives an rsLoRA 8 / sqrt(8)
    server.serve(make_req(PROMPT, lora_id=ref.lora_id))
    lora = LoRA(digest=adapter_digest(folder) + mark)
    assert is_stored(tmp_path, shared(Request(PROMPT, lora=lora)))
