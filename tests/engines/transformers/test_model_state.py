"""What changes the forward pass and no weight gives a miss or a cold run, and the rest shares."""

import copy
import functools
import json
import shutil
from contextlib import ExitStack
from types import MethodType
from unittest import mock

import accelerate
import compressed_tensors
import pytest
import torch
import transformers
from accelerate import hooks
from compressed_tensors import quantization
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrizations, parametrize, prune
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama

from engines.transformers.builders import (
    PROMPT,
    TOLERANCE,
    WITH_LOGITS,
    bypass_of,
    cache_of,
    checked,
    drift,
    hits,
    tiny_llm,
)
from keyengine.adapters.transformers.settings import to_config
from release.names import write_files

STEERING = torch.arange(32.0)


def layer(model):
    return model.model.layers[0]


def steer(module, arguments, output):
    return output + STEERING if isinstance(module, llama.LlamaMLP) else None


def steer_input(module, arguments):
    return (arguments[0] + STEERING,) if isinstance(module, llama.LlamaMLP) else None


def doubled(function):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        result = function(*arguments, **options)
        return (result[0] * 2, *result[1:]) if isinstance(result, tuple) else result * 2

    return wrapper


def doubling(holder, name):
    return mock.patch.object(holder, name, doubled(getattr(holder, name)))


class Doubling(torch.nn.Module):
    def forward(self, tensor):
        return tensor * 2


class DoublingMLP(llama.LlamaMLP):
    forward = doubled(llama.LlamaMLP.forward)


class DoublingHook(hooks.ModelHook):
    def post_forward(self, module, output):
        return output * 2


class DoublingMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        return result * 2 if function is torch.nn.functional.silu else result


class DoublingWeight(torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **options or {})
        return result * 2 if function is torch.nn.functional.linear else result


def under_autocast(module):
    """As `Accelerator.prepare` does for mixed precision."""
    module.forward = MethodType(torch.autocast("cpu")(type(module).forward), module)


# Each changes the model, and may give a context that undoes what reaches other models.
FOREIGN_CODE = {
    "forward hook": lambda m: layer(m).mlp.register_forward_hook(steer),
    "pre-hook": lambda m: layer(m).mlp.register_forward_pre_hook(steer_input),
    "global hook": lambda m: every_module.register_module_forward_hook(steer),
    "global pre-hook": lambda m: every_module.register_module_forward_pre_hook(steer_input),
    "a module's forward": lambda m: doubling(layer(m).mlp, "forward"),
    "another module's forward": lambda m: mock.patch.object(
        layer(m).mlp, "forward", m.model.layers[1].mlp.forward
    ),
    "a mock": lambda m: mock.patch.object(llama.LlamaMLP, "forward", return_value=STEERING),
    "a class's forward": lambda m: doubling(llama.LlamaMLP, "forward"),
    "another class's forward": lambda m: mock.patch.object(
        type(layer(m).mlp.act_fn), "forward", torch.nn.Tanh.forward
    ),
    "a module's class": lambda m: setattr(layer(m).mlp, "__class__", DoublingMLP),
    "a weight's class": lambda m: setattr(layer(m).mlp.up_proj.weight, "__class__", DoublingWeight),
    "a module": lambda m: setattr(layer(m).mlp, "act_fn", Doubling()),
    "a function of the model's file": lambda m: doubling(llama, "apply_rotary_pos_emb"),
    "a function of torch": lambda m: doubling(torch.nn.functional, "scaled_dot_product_attention"),
    "the cache's update": lambda m: doubling(transformers.DynamicLayer, "update"),
    "a registered attention": lambda m: mock.patch.dict(
        ALL_ATTENTION_FUNCTIONS._local_mapping, sdpa=doubled(sdpa_attention_forward)
    ),
    "a parametrization": lambda m: parametrize.register_parametrization(
        layer(m).mlp.up_proj, "weight", Doubling()
    ),
    "pruning": lambda m: prune.l1_unstructured(layer(m).mlp.up_proj, "weight", 0.5),
    "an accelerate hook": lambda m: hooks.add_hook_to_module(layer(m).mlp, DoublingHook()),
    "autocast around a forward": lambda m: under_autocast(layer(m).mlp),
    "a torch function mode": lambda m: DoublingMode(),
}


def apply(stack, change, model):
    if hasattr(context := change(model), "__exit__"):
        stack.enter_context(context)
    model.eval()


@pytest.mark.parametrize("name", FOREIGN_CODE)
def test_foreign_code_makes_a_call_run_cold(model, store, name):
    earlier, plain = cache_of(model, store), model.generate(**PROMPT, **WITH_LOGITS)
    checked(earlier, model, PROMPT)
    with ExitStack() as stack:
        apply(stack, FOREIGN_CODE[name], model)
        assert drift(model.generate(**PROMPT, **WITH_LOGITS), plain) > TOLERANCE
        for cache in (earlier, cache_of(model, store, revision="v1")):
            assert bypass_of(cache, model) == "modified_model"
    assert len(list(store.scan())) == 3


def test_a_removed_hook_and_a_waived_one_hit(model, store, caplog):
    cache = cache_of(model, store)
    checked(cache, model, PROMPT)
    with model.register_forward_hook(steer):  # on this module it changes nothing
        assert bypass_of(cache, model) == "modified_model"
        assert f"a hook on model is {__name__}.steer" in caplog.text
        assert checked(cache_of(model, store, waive=[f"{__name__}.steer"]), model, PROMPT) == 24
    assert checked(cache, model, PROMPT) == 24


KEYED_STATE = {
    "attention's scale": lambda m: setattr(layer(m).self_attn, "scaling", 1.0),
    "a norm's epsilon": lambda m: setattr(layer(m).input_layernorm, "variance_epsilon", 0.5),
    "a tensor that is no buffer": lambda m: setattr(
        m.model.rotary_emb, "attention_scaling", torch.tensor(2.0)
    ),
    "a buffer": lambda m: m.model.rotary_emb.inv_freq.mul_(2),
    "a stock module": lambda m: setattr(layer(m).mlp, "act_fn", torch.nn.ReLU()),
    "a stock parametrization": lambda m: parametrizations.spectral_norm(layer(m).mlp.up_proj),
    "one module in two places": lambda m: setattr(layer(m).mlp, "up_proj", layer(m).mlp.gate_proj),
}


@pytest.mark.parametrize("name", KEYED_STATE)
def test_changed_state_misses_and_shares_with_its_like(model, store, name):
    earlier, plain = cache_of(model, store), model.generate(**PROMPT, **WITH_LOGITS)
    checked(earlier, model, PROMPT)
    twin = tiny_llm()
    for each in (model, twin):
        torch.manual_seed(0)
        KEYED_STATE[name](each)
        each.eval()
    assert drift(model.generate(**PROMPT, **WITH_LOGITS), plain) > TOLERANCE
    assert hits(earlier, model) == [0, 24]
    assert checked(cache_of(twin, store), twin, PROMPT) == 24


@pytest.mark.parametrize("revision", [None, "v1"])
def test_an_edited_config_is_not_taken_for_a_model_built_from_it(model, store, revision):
    built = tiny_llm(rms_norm_eps=0.5)
    checked(cache_of(built, store, revision=revision), built, PROMPT)
    model.config.rms_norm_eps = 0.5  # the modules keep the value that they were built with
    assert hits(cache_of(model, store, revision=revision), model) == [0, 24]


def test_another_architecture_on_the_same_config_and_weights_misses(store):
    multipliers = ("embedding_multiplier", "residual_multiplier", "attention_multiplier")
    model = tiny_llm(logits_scaling=1.0, **dict.fromkeys(multipliers, 0.5))
    checked(cache_of(model, store), model, PROMPT)
    other = transformers.GraniteForCausalLM(model.config).eval()
    other.load_state_dict(model.state_dict())
    assert hits(cache_of(other, store), other) == [0, 24]


def test_a_module_with_a_config_of_its_own_misses(model, store):
    cache = cache_of(model, store)
    checked(cache, model, PROMPT)
    layer(model).mlp.config = copy.deepcopy(model.config)
    assert checked(cache, model, PROMPT) == 24
    layer(model).mlp.config.hidden_act = "relu"
    assert hits(cache, model) == [0, 24]


def test_an_attribute_that_is_changed_back_or_waived_hits(model, store, caplog):
    cache = cache_of(model, store, revision="v1")
    checked(cache, model, PROMPT)
    layer(model).note = "first"
    assert checked(cache, model, PROMPT) == 0
    assert "whether model.note changes KV" in caplog.text
    assert checked(cache_of(model, store, revision="v1", waive=["model.note"]), model, PROMPT) == 24
    del layer(model).note
    assert checked(cache, model, PROMPT) == 24


def test_dropout_in_one_module_makes_a_call_run_cold(store):
    model = tiny_llm(attention_dropout=0.5)
    cache = cache_of(model, store)
    layer(model).self_attn.train()
    assert cache.generate(PROMPT, max_new_tokens=1).bypass == "generation_mode"
    assert hits(cache, model.eval()) == [0, 24]


def test_a_change_during_generation_is_not_stored(model, store):
    def rescale(input_ids, scores):
        layer(model).self_attn.scaling = 1.0
        return scores

    cache = cache_of(model, store)
    cache.generate(PROMPT, max_new_tokens=12, min_new_tokens=12, logits_processor=[rescale])
    assert (cache.bypasses, list(store.scan())) == ({"modified_model": 1}, [])


def dispatch(model):
    accelerate.dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    assert hasattr(model.model, "_hf_hook")


def two_placing_hooks(model):
    for _ in range(2):
        hooks.add_hook_to_module(model, hooks.AlignDevicesHook("cpu"), append=True)


def dispatch_and_undo(model):
    dispatch(model)
    hooks.remove_hook_from_module(model, recurse=True)


NEUTRAL = {
    "hooks that collect outputs": lambda m: m(**PROMPT, output_hidden_states=True),
    "hooks for gradients": lambda m: m.enable_input_require_grads(),
    "gradient checkpointing": lambda m: m.gradient_checkpointing_enable(),
    "a backward hook": lambda m: layer(m).mlp.register_full_backward_hook(lambda *_: None),
    "accelerate's device map": dispatch,
    "accelerate's hooks in sequence": two_placing_hooks,
    "accelerate's hooks removed": dispatch_and_undo,
    "eager attention": lambda m: m.set_attn_implementation("eager"),
    "a default device": lambda m: torch.device("cpu"),
    "a static cache in an earlier call": lambda m: m.generate(
        **PROMPT, max_new_tokens=1, cache_implementation="static"
    ),
    "a compiled forward": lambda m: setattr(
        layer(m).mlp, "forward", torch.compile(layer(m).mlp.forward, backend="eager")
    ),
    "a compiled module": lambda m: layer(m).mlp.compile(backend="eager"),
    "frozen weights": lambda m: m.requires_grad_(False),
}


@pytest.mark.parametrize("name", NEUTRAL)
def test_what_the_libraries_install_keeps_hitting(model, store, name):
    earlier = cache_of(model, store)
    checked(earlier, model, PROMPT)
    with ExitStack() as stack:
        apply(stack, NEUTRAL[name], model)
        assert [checked(cache, model, PROMPT) for cache in (earlier, cache_of(model, store))] == [
            24,
            24,
        ]


def test_an_attention_under_another_name_is_keyed(model, store):
    checked(cache_of(model, store), model, PROMPT)
    masks = transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    with (
        mock.patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping, mine=sdpa_attention_forward),
        mock.patch.dict(masks._global_mapping, mine=masks["sdpa"]),
    ):
        model.set_attn_implementation("mine")
        assert hits(cache_of(model, store), model) == [0, 24]


@pytest.mark.parametrize("cap", [0.5, None])
def test_sdpa_and_eager_attention_part_where_there_is_a_soft_cap(cap, monkeypatch):
    """Earlier releases let SDPA run such a model, and leave the cap out."""
    model, namespaces = tiny_llm(kind="Gemma2", head_dim=8, attn_logit_softcapping=cap), []
    monkeypatch.setattr(transformers.Gemma2PreTrainedModel, "_supports_sdpa", True)
    for name in ("eager", "sdpa"):
        model.set_attn_implementation(name)
        namespaces.append(to_config(model, {}, has_changed=False).namespace)
    assert (namespaces[0] == namespaces[1]) == (cap is None)


def test_float32_products_in_a_shorter_format_get_other_names(model, store):
    cache = cache_of(model, store)
    checked(cache, model, PROMPT)
    matmul = torch.backends.mkldnn.matmul
    with ExitStack() as stack:
        stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        matmul.fp32_precision = "bf16"
        assert [cache.generate(PROMPT, max_new_tokens=1).hit_tokens for _ in range(2)] == [0, 24]
        assert cache.engine.config.namespace["matmul_precision"] == "bf16"
    assert checked(cache, model, PROMPT) == 24


KERNEL = """
import torch


class Silu(torch.nn.Module):
    def forward(self, input):
        return input * torch.sigmoid(input)
"""


def test_a_kernel_from_the_hub_shares_and_a_local_one_runs_cold(model, store, tmp_path):
    import kernels  # earlier releases of transformers do not bring it

    cache = cache_of(model, store)
    checked(cache, model, PROMPT)
    build = tmp_path / "kernel" / "build" / "torch-cpu"
    metadata = {"id": "_silu_cpu", "name": "silu", "version": 1, "license": "MIT"}
    metadata |= {"python-depends": [], "backend": {"type": "cpu"}}
    files = {"__init__.py": "from . import layers", "layers.py": KERNEL}
    write_files(build, files | {"metadata.json": json.dumps(metadata)})
    local = kernels.LocalLayerRepository(tmp_path / "kernel", layer_name="Silu")
    with kernels.use_kernel_mapping({"SiLU": {"cpu": local}}):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")
    assert bypass_of(cache, model) == "modified_model"
    # The hub's kernels are for GPUs, so this one is only labelled as coming from there.
    for each in model.model.layers:
        each.mlp.act_fn._kernel_repo = kernels.LayerRepository("a/b", layer_name="Silu", version=1)
    assert checked(cache, model, PROMPT) == 24


def test_a_quantizers_hooks_keep_hitting_and_add_no_entry(model, store, tmp_path):
    scheme = quantization.QuantizationConfig(config_groups={"W8A8": ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, scheme)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data.copy_(module.weight.abs().amax(1, keepdim=True) / 127)
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "saved")
    compressor.update_config(tmp_path / "saved")
    found = []
    for _ in range(2):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
        cache = cache_of(loaded, store)
        assert list(cache.engine.config.namespace) == [
            "rope",
            "quantization_config",
            "transformers",
        ]
        found.append(cache.generate(PROMPT, max_new_tokens=1).hit_tokens)
    assert found == [0, 24]


OWN_CODE = """
import transformers


class Scaled(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].mlp.act_fn = Activation()


class Activation(transformers.activations.SiLUActivation):
    def forward(self, tensor):
        return super().forward(tensor) * {factor}
"""


def test_a_checkpoints_own_code_is_keyed_by_its_content(model, store, tmp_path, monkeypatch):
    monkeypatch.setattr(
        transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    model.config.auto_map = {"AutoModelForCausalLM": "scaled.Scaled"}
    model.save_pretrained(tmp_path / "saved")
    found = []
    for name, factor in {"first": 2, "copy": 2, "other": 3}.items():
        folder = shutil.copytree(tmp_path / "saved", tmp_path / name)
        (folder / "scaled.py").write_text(OWN_CODE.format(factor=factor))
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
        found.append(checked(cache_of(loaded, store, model="scaled"), loaded, PROMPT))
    assert found == [0, 24, 0]
