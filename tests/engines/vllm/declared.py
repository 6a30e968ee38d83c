"""Every name that the installed vLLM declares, as the census spells it."""

import ast
import dataclasses
import inspect
import re
import sys
import textwrap
from pathlib import Path

import msgspec
import vllm
from vllm import envs
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from keyengine.adapters.common.census import Census, Kind
from keyengine.adapters.vllm.settings import FREE_FORM

CENSUS = Census.of("vllm")
_SOURCE = Path(vllm.__file__).parent
_PARTS = {
    "sampling_params": SamplingParams,
    "pooling_params": PoolingParams,
    "lora_request": LoRARequest,
    "mm_features": MultiModalFeatureSpec,
    "mm_features.mm_position": PlaceholderRange,
}
# Where vLLM reads each free-form table, and how its code spells that table.
_READERS = {
    "additional_config": (r"additional_config", ["model_executor", "models", "v1/attention"]),
    "load_config.model_loader_extra_config": (r"extra_config", ["model_executor/model_loader"]),
    "extra_args": (r"extra_args", ["v1", "model_executor/models", "utils", "distributed"]),
    "extra_kwargs": (r"(params|param)\.extra_kwargs", ["v1", "model_executor/models"]),
    "transfer": (r"\b(kv_transfer_|kv_|ec_transfer_)?params", ["distributed/kv_transfer"]),
}


def settings(section=VllmConfig, prefix=""):
    """A section that the census lists as a whole is not entered."""
    names = {prefix + name for name in _assigned_attributes(section)}
    for field in dataclasses.fields(section):
        name = prefix + field.name
        inner = _section_in(field.type)
        if name in FREE_FORM:
            names = names - {name} | {f"{name}.{key}" for key in keys_read(name)}
        elif inner is None or CENSUS.group(Kind.SETTING, name):
            names.add(name)
        else:
            names = names - {name} | settings(inner, f"{name}.")
    return names


def variables():
    return set(envs.environment_variables)


def request_fields():
    names = _assigned_attributes(Request)
    for part, cls in _PARTS.items():
        is_struct = issubclass(cls, msgspec.Struct)
        fields = cls.__struct_fields__ if is_struct else cls.__dataclass_fields__
        names |= {f"{part}.{field}" for field in fields}
    tables = ("extra_args", "extra_kwargs")
    return names | {f"{table}.{key}" for table in tables for key in keys_read(table)}


def keys_read(table):
    """Those that vLLM's source spells out where it reads the table."""
    spelling, folders = _READERS[table]
    read = re.compile(rf'(?:{spelling})(?: or \{{\}}\))?(?:\.get\(|\.pop\(|\[)\s*"(?P<key>\w+)"')
    word = re.search("[a-z_]+$", spelling)[0]
    texts = (file.read_text() for folder in folders for file in (_SOURCE / folder).rglob("*.py"))
    return {found["key"] for text in texts if word in text for found in read.finditer(text)}


def _section_in(annotation):
    """The config class that an annotation names, whether it is a type, a union or text."""
    for name in re.findall(r"\w+Config\b", str(annotation)):
        for module in [each for key, each in sys.modules.items() if key.startswith("vllm.config")]:
            cls = getattr(module, name, None)
            if dataclasses.is_dataclass(cls) and cls.__module__.startswith("vllm.config"):
                return cls
    return None


def _assigned_attributes(cls):
    tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    return {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and getattr(node.value, "id", None) == "self"
    }
