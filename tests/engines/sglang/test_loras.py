"""A LoRA's digest follows what SGLang's real loader reads, and what its server applies."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.lora.lora_config import LoRAConfig
from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.lora.lora_registry import LoRARef

from engines.sglang.builders import make_req
from engines.sglang.lora_folders import WITH_MLP, write_lora, write_weights
from engines.sglang.server import stored
from keyengine import LoRA, Request, adapter_digest

TEXT = list(range(1, 44))
BOTH = {"qkv_proj", "down_proj"}


@pytest.fixture
def serve(start):
    """Loads a LoRA on a new server. The KV follows the weights that SGLang applies of it."""

    def serve(folder, targets=BOTH, load_format="auto"):
        server, ref = start(), LoRARef(lora_name="sql", lora_path=str(folder))
        manager = SimpleNamespace(
            configs={ref.lora_id: LoRAConfig(str(folder))},
            loras={},
            base_hf_config=transformers.LlamaConfig(num_hidden_layers=1),
            load_config=LoadConfig(load_format=load_format),
            **dict.fromkeys(("lora_backend", "base_model", "speculative_algorithm")),
        )
        LoRAManager.load_lora_weights(manager, ref)
        manager.target_modules = targets  # SGLang too infers them after loading
        weights = sorted(manager.loras[ref.lora_id].layers[0].weights.items())
        applied = [each.sum().item() for name, each in weights if name.split(".")[-3] in targets]
        serve.server = server
        return server.serve(make_req(TEXT, lora_id=ref.lora_id), applied)

    return serve


def lora(folder, **options):
    return Path(write_lora(folder, 1, layers=1, **options))


def test_a_trainers_folder_keeps_the_digest_that_every_engine_gives_it(serve, tmp_path):
    folder = lora(tmp_path / "sql")
    for leftover in ("training_args.bin", "optimizer.pt", "adapter_model.bin"):
        torch.save({}, folder / leftover)
    serve(folder)
    request = Request(TEXT, lora=LoRA(digest=adapter_digest(folder)))
    expected = serve.server.cache.key_engine.keys(request).texts()
    assert [name[: len(expected[0])] for name in stored(tmp_path)] == sorted(expected)


def test_a_further_weights_file_is_part_of_the_lora(serve, tmp_path):
    def with_patch(name, seed):
        folder = lora(tmp_path / name)
        write_weights(folder / "patch.safetensors", seed, {"mlp.down_proj": (8, 8)}, layers=1)
        return serve(folder)

    assert serve(lora(tmp_path / "a")) == 0
    assert [with_patch("a", 2), with_patch("a", 3), with_patch("copy", 2)] == [0, 0, 40]


def test_the_load_format_can_choose_other_files(serve, tmp_path):
    folder = lora(tmp_path / "sql")
    weight = {"model.layers.0.mlp.down_proj.lora_A.weight": torch.ones(8, 8)}
    torch.save(weight, folder / "adapter_model.pt")
    formats = ["auto", "pt", "pt", "safetensors"]
    assert [serve(folder, load_format=each) for each in formats] == [0, 0, 40, 40]


def test_only_the_weights_that_a_server_applies_count(serve, tmp_path):
    folder = lora(tmp_path / "wide", modules=WITH_MLP, targets="all-linear")
    servers = [BOTH, {"qkv_proj"}, {"down_proj"}, {"qkv_proj", "o_proj"}, BOTH | {"o_proj"}]
    assert [serve(folder, targets) for targets in servers] == [0, 0, 0, 40, 40]


def test_a_lora_that_may_not_reach_the_experts_bypasses(serve, tmp_path):
    folder = lora(
        tmp_path / "moe", modules={"mlp.experts.0.down_proj": (8, 8)}, targets=["down_proj"]
    )
    serve(folder, {"down_proj"})
    assert (stored(tmp_path), serve.server.cache.bypasses) == ([], {"adapter_unknown": 1})
    assert [serve(folder, {"down_proj", "gate_up_proj"}) for _ in range(2)] == [0, 40]
