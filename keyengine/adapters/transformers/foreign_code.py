"""Finds code in a model's forward pass that did not come with its libraries.

No key can hold what such code computes, since it may read any state. A call runs cold while it is
there, unless the operator waives the code by its name.
"""

import functools
import sys
from collections.abc import Collection, Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from keyengine.errors import IdentityError, printable

REMOTE_CODE = "transformers_modules"  # a checkpoint's own code, which the namespace holds
QUANTIZERS = frozenset(
    {
        *("aqlm", "auto_round", "awq", "bitsandbytes", "compressed_tensors", "eetq"),
        *("fbgemm_gpu", "gptqmodel", "hqq", "optimum", "quark", "torchao", "vptq"),
    }
)
_STOCK = frozenset(
    {
        *("accelerate", "einops", "flash_attn", "huggingface_hub", "kernels", "numpy", "peft"),
        *("torch", "transformers", "typing_extensions", REMOTE_CODE),
        *QUANTIZERS,
        *sys.stdlib_module_names - {"unittest"},
    }
)
# The libraries have hooks that do change the output, so these are let in one by one.
_NEUTRAL_HOOKS = ("output_capturing_hook", "make_inputs_require_grad", "make_inputs_require_grads")
_PLACING_HOOKS = ("AlignDevicesHook", "CpuOffload", "ModelHook")
_COMPILERS = ("torch._dynamo.", "torch.compiler.")
# Every model calls the functions of these, besides those of its own files.
_SHARED_FILES = (
    *("torch.nn.functional", "transformers.cache_utils", "transformers.masking_utils"),
    *("transformers.integrations.sdpa_attention", "transformers.modeling_rope_utils"),
)
_DEEPEST_WRAPPING = 32


class _Finding(NamedTuple):
    name: str
    place: str


def check_code(model: Any, waived: Collection[str]) -> None:
    for name, place in _findings(model):
        if name not in waived:
            raise IdentityError(
                f"{printable(place)} is {printable(name)}, which may change the KV, and no key "
                "covers it; remove it, or add that name to waive in the keyengine config",
                reason="modified_model",
            )


def name_of(code: Any) -> str:
    """Where it was written, which `functools.wraps` does not hide."""
    if isinstance(code, FunctionType):
        return f"{code.__globals__.get('__name__')}.{code.__code__.co_qualname}"
    named = code if isinstance(getattr(code, "__qualname__", None), str) else type(code)
    return f"{getattr(named, '__module__', None) or 'builtins'}.{named.__qualname__}"


def package_of(code: Any) -> str:
    return name_of(code).partition(".")[0]


def _findings(model: Any) -> Iterator[_Finding]:
    import transformers

    modules = dict(model.named_modules(prefix="model"))
    for path, module in modules.items():
        yield from _on_module(path, module)
        # The kernels library keeps its stand-ins for functions outside the tree of modules.
        for name, stand_in in vars(module).get("_kernel_funcs", {}).items():
            yield from _on_module(f"{path}.{name}", stand_in)
    used = [*map(type, modules.values()), transformers.DynamicCache, transformers.DynamicLayer]
    classes = dict.fromkeys(base for cls in dict.fromkeys(used) for base in cls.__mro__[:-1])
    for cls in classes:
        yield from _in_class(cls)
    own_files = (cls.__module__ for cls in classes if ".models." in cls.__module__)
    for file in dict.fromkeys([*own_files, *_SHARED_FILES]):
        yield from _in_file(file)
    yield from _registered(modules.values())
    yield from _global_hooks()


def _on_module(path: str, module: Any) -> Iterator[_Finding]:
    for hook in [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]:
        code = next(_layers(hook))
        package = package_of(code)
        is_neutral = package in _STOCK and name_of(code).endswith(_NEUTRAL_HOOKS)
        if not is_neutral and package not in QUANTIZERS:
            yield _Finding(name_of(code), f"a hook on {path}")
    for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
        if package_of(type(tensor)) not in _STOCK:
            yield _Finding(name_of(type(tensor)), f"the class of {path}.{name}")
    for name, value in vars(module).items():
        if not callable(value) or name in ("_old_forward", "_loss_function"):
            continue
        if callable(getattr(type(module), name, None)):
            yield from _in_override(f"{path}.{name}", module, name, value)
        else:
            yield from _in_callable(f"{path}.{name}", value)


def _in_override(place: str, module: Any, name: str, value: Any) -> Iterator[_Finding]:
    """A method that is set on one module has to lead to the method of its class."""
    inner = getattr(value, "__wrapped__", None)
    outer = next(_layers(value))
    if isinstance(value, MethodType) and value.__self__ is module:
        if value.__func__ is getattr(type(module), name) or _is_hub_kernel(module, outer):
            return
    elif name_of(outer).startswith("accelerate.hooks.add_hook_to_module."):
        yield from _in_accelerate_hook(place, module._hf_hook)
        yield from _in_override(place, module, name, module._old_forward)
        return
    elif inner is not None and name_of(outer).startswith(_COMPILERS):
        yield from _in_override(place, module, name, inner)
        return
    # accelerate guards the methods that move a model, to warn about its device map.
    is_guard = name_of(outer).startswith("accelerate.big_modeling.")
    if not is_guard and package_of(outer) not in QUANTIZERS:
        yield _Finding(name_of(outer), place)


def _is_hub_kernel(module: Any, code: Any) -> bool:
    """transformers swaps these in as it loads. One from a local folder is the caller's own."""
    kernels = sys.modules.get("kernels")
    source = vars(module).get("_kernel_repo")
    if kernels is None or type(source).__name__.startswith("Local"):
        return False
    return any(package_of(code) == each.module.__name__ for each in kernels.get_loaded_kernels())


def _in_accelerate_hook(place: str, hook: Any) -> Iterator[_Finding]:
    name = name_of(type(hook))
    if name == "accelerate.hooks.SequentialHook":
        for each in hook.hooks:
            yield from _in_accelerate_hook(place, each)
    elif name.removeprefix("accelerate.hooks.") not in _PLACING_HOOKS:
        yield _Finding(name, f"a hook on {place}")


def _in_class(cls: type) -> Iterator[_Finding]:
    if package_of(cls) not in _STOCK:
        yield _Finding(name_of(cls), "the class of a module")
        return
    for name, value in vars(cls).items():
        if callable(value) or isinstance(value, property | classmethod | functools.partialmethod):
            yield from _in_callable(f"{cls.__name__}.{name}", value)
    if "forward" in vars(cls):
        *_, written = map(name_of, _layers(vars(cls)["forward"]))
        owner, _, method = written.rpartition(".")
        is_borrowed = method == "forward" and owner not in map(name_of, cls.__mro__)
        if is_borrowed and "<locals>" not in owner:
            yield _Finding(written, f"{cls.__name__}.forward")


def _in_file(file: str) -> Iterator[_Finding]:
    if file.startswith(("transformers.", "torch.")) and file in sys.modules:
        for name, value in vars(sys.modules[file]).items():
            if name.startswith("__"):  # torch.compile leaves its products under such names
                continue
            if isinstance(value, functools.partial):
                yield _Finding(f"{file}.{name}", "a function with arguments bound to it")
            elif callable(value) and not isinstance(value, type):
                yield from _in_callable(f"{file}.{name}", value)


def _registered(modules: Collection[Any]) -> Iterator[_Finding]:
    """Anyone may register a function under the name of an implementation, a stock one too."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    for setting, registry in [
        ("_attn_implementation", ALL_ATTENTION_FUNCTIONS),
        ("_attn_implementation", ALL_MASK_ATTENTION_FUNCTIONS),
        ("_experts_implementation", ALL_EXPERTS_FUNCTIONS),
    ]:
        for name in implementations(modules, setting):
            if name in registry:
                yield from _in_callable(f"the implementation {name!r}", registry[name])


def implementations(modules: Collection[Any], setting: str) -> list[str]:
    """The values of `setting` in the configs that the modules hold."""
    configs = {id(config): config for each in modules if (config := vars(each).get("config"))}
    return sorted({getattr(config, setting, None) or "eager" for config in configs.values()})


def _global_hooks() -> Iterator[_Finding]:
    import torch
    from torch.nn.modules import module
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

    for hook in [
        *module._global_forward_pre_hooks.values(),
        *module._global_forward_hooks.values(),
    ]:
        yield _Finding(name_of(next(_layers(hook))), "a hook on every module")
    modes = torch.overrides._get_current_function_mode_stack() + _get_current_dispatch_mode_stack()
    for mode in modes:
        yield from _in_callable("a mode that sees every torch call", type(mode))


def _in_callable(place: str, value: Any) -> Iterator[_Finding]:
    for code in _layers(value):
        if package_of(code) not in _STOCK:
            yield _Finding(name_of(code), place)


def _layers(code: Any) -> Iterator[Any]:
    """The wrappers of a callable from the outside in, and then what they wrap."""
    for _ in range(_DEEPEST_WRAPPING):
        if isinstance(code, functools.partial | functools.partialmethod):
            code = code.func
        elif isinstance(code, MethodType | classmethod | staticmethod):
            code = code.__func__
        elif isinstance(code, property):
            code = code.fget
        else:
            yield code
            if (code := getattr(code, "__wrapped__", None)) is None:
                return
