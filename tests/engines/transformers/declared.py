"""The names that the installed transformers declares, read from its classes and its source."""

import ast
import inspect
import re
from pathlib import Path

import transformers
from transformers.utils.generic import TransformersKwargs

SOURCE = Path(transformers.__file__).parent
_VARIABLE = re.compile(
    r"""(?:environ(?:\.get|\.pop|\.setdefault)?[(\[]|getenv\(|is_env_variable_\w+\()"""
    r"""\s*["'](\w+)["']|["'](\w+)["'] (?:not )?in os\.environ"""
)
_CLASS = re.compile(
    r"^class \w+\([^)]*Generation(?:Mixin)?\b[^)]*\):.*?(?=^class |\Z)", re.M | re.S
)
_SIGNATURE = re.compile(
    r"^    (def forward\(.*?\)(?: -> [^\n]*|\s*-> \(.*?\))?:)(?: +#[^\n]*)?$", re.M | re.S
)
_ATTRIBUTE = re.compile(r"\b(?:self|model|model_to_\w+)\.(\w+)(?:: [^=\n]+)? = ")
_SET_FROM_OUTSIDE = re.compile(r'(?:\bmodel\.|setattr\(model, ")(\w+)(?: = |", )')
# These set attributes on a model while they load it, or later.
_LOADERS = (
    *("modeling_utils.py", "integrations/peft.py", "integrations/hub_kernels.py"),
    *("core_model_loading.py", "quantizers/base.py", "utils/output_capturing.py"),
)


def generation_fields():
    from transformers.generation.configuration_utils import METADATA_FIELDS

    return {*vars(transformers.GenerationConfig()), *METADATA_FIELDS}


def generate_arguments():
    mixin = transformers.GenerationMixin
    popping = inspect.getsource(mixin.generate) + inspect.getsource(
        mixin._extract_generation_mode_kwargs
    )
    return _parameters(mixin.generate) | _popped(popping)


def forward_arguments():
    """Of every class that generates. The text is read, since importing them all takes minutes."""
    names = set(TransformersKwargs.__optional_keys__)
    for file in SOURCE.glob("models/*/modeling_*.py"):
        for body in _CLASS.findall(file.read_text()):
            for signature in _SIGNATURE.findall(body):
                arguments = ast.parse(f"{signature} ...").body[0].args
                names |= {each.arg for each in [*arguments.args[1:], *arguments.kwonlyargs]}
    return names


def loading_arguments():
    load = transformers.PreTrainedModel.from_pretrained
    return _parameters(load) | _popped(inspect.getsource(load))


def model_attributes():
    """What transformers sets on a model, apart from what each architecture does."""
    classes = [cls for cls in transformers.PreTrainedModel.__mro__ if "transformers" in str(cls)]
    texts = [inspect.getsource(cls) for cls in [*classes, transformers.GenerationMixin]]
    found = {name for text in texts for name in _ATTRIBUTE.findall(text)}
    for name in _LOADERS:
        found |= set(_SET_FROM_OUTSIDE.findall((SOURCE / name).read_text()))
    return found


def environment_variables():
    """Outside the helpers of transformers' own test suite."""
    files = [file for file in SOURCE.rglob("*.py") if file.name != "testing_utils.py"]
    texts = (text for file in files if "env" in (text := file.read_text()))
    return {first or second for text in texts for first, second in _VARIABLE.findall(text)}


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    named = (
        each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    )
    return {each.name for each in named} - {"self"}


def _popped(text):
    return set(re.findall(r'kwargs\.pop\("(\w+)"', text))
