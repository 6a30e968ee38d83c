"""The census lists every name that the installed SGLang has, and no other."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import sglang.srt.environ
from sglang.srt.managers.io_struct import TokenizedEmbeddingReqInput, TokenizedGenerateReqInput
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import MultimodalInputs
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import ServerArgs

from keyengine.adapters.common.census import Census, Kind

CENSUS = Census.of("sglang")
SOURCE = Path(sglang.srt.environ.__file__).parent
# Where KV is computed, or what it is computed from is prepared.
FORWARD_PASS = (
    *("hardware_backend", "layers", "lora", "mem_cache", "model_executor", "model_loader"),
    *("models", "multimodal", "rocm_muse_spark", "speculative"),
)
AD_HOC_READ = re.compile(
    r'(?:getenv|environ\.(?:get|setdefault)|get_\w+_env_var|environ\[)\(?\s*"(\w+)"'
)
COMMENT = re.compile(r"^ *#.*", re.MULTILINE)


def sources(*folders):
    files = [file for folder in folders for file in (SOURCE / folder).rglob("*.py")]
    return [COMMENT.sub("", file.read_text()) for file in files]


def variables():
    environ = sglang.srt.environ
    declared = vars(environ.Envs).items()
    names = {name for name, field in declared if isinstance(field, environ.EnvField)}
    return names.union(*map(AD_HOC_READ.findall, sources(*FORWARD_PASS)))


def req_attributes():
    """Those that its methods set, and those that the scheduler's parts add to it."""
    names = set()
    for each in Req.__mro__[:-1]:
        for node in ast.walk(ast.parse(inspect.getsource(each))):
            is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_set and ast.unparse(node.value) == "self":
                names.add(node.attr)
    added = re.compile(r"^\s*req\.(\w+) = ", re.MULTILINE)
    scheduler = sources(*FORWARD_PASS, "managers/scheduler_components", "session", "beam_search")
    scheduler.append((SOURCE / "managers/scheduler.py").read_text())
    cached = {name for name, member in vars(Req).items() if hasattr(member, "attrname")}
    return names.union(cached, *map(added.findall, scheduler))


def media_attributes():
    """Its declared fields, and those that a model adds while it pads the prompt."""
    added = re.compile(r"^\s*(?:mm|image|multimodal)_inputs?\.(\w+) = ", re.MULTILINE)
    declared = {field.name for field in dataclasses.fields(MultimodalInputs)}
    return declared.union(*map(added.findall, sources("managers", "model_executor", "models")))


def request_fields():
    return {
        *req_attributes(),
        *TokenizedGenerateReqInput.__struct_fields__,
        *TokenizedEmbeddingReqInput.__struct_fields__,
        *(f"sampling_params.{name}" for name in SamplingParams.__struct_fields__),
        *(f"multimodal_inputs.{name}" for name in media_attributes()),
    }


@pytest.mark.parametrize(
    ("kind", "installed"),
    [(Kind.SETTING, lambda: ServerArgs.__struct_fields__), (Kind.REQUEST, request_fields)],
)
def test_the_census_has_just_the_installed_names(kind, installed):
    assert set(CENSUS.names(kind)) == set(installed())


def test_the_census_has_every_variable():
    installed = variables()
    assert CENSUS.unlisted(Kind.ENVIRONMENT, installed) == []
    # These are read outside the forward pass. The dumper builds its names from a record's fields.
    elsewhere = "".join(sources("arg_groups", "debug_utils", "distributed")).upper()
    further = set(CENSUS.names(Kind.ENVIRONMENT)) - installed
    assert [name for name in further if name.removeprefix("DUMPER_") not in elsewhere] == []
