"""The SDK adapter's census, against the installed LMCache and transformers."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import lmcache.sdk
import transformers

from keyengine import Request
from keyengine.adapters.common.census import Census, Kind, Role

CENSUS = Census.of("sdk")
# vLLM's workers use these to move tensors. No caller of the SDK does.
INTERNAL = ("qringbuffer", "wrapper")


def calls():
    """Each public function, method and constructor that takes a caller's arguments."""
    names = [each.name for each in pkgutil.iter_modules(lmcache.sdk.__path__)]
    modules = [importlib.import_module(f"lmcache.sdk.{n}") for n in names if n not in INTERNAL]
    for module in [lmcache.sdk, *modules]:
        for name, member in vars(module).items():
            if name.startswith("_") or getattr(member, "__module__", None) != module.__name__:
                continue
            if inspect.isfunction(member):
                yield name, member
            elif inspect.isclass(member) and not is_a_result_or_a_type(member):
                for method, function in vars(member).items():
                    if method == "__init__":
                        yield name, function
                    elif inspect.isfunction(function) and not method.startswith("_"):
                        yield f"{name}.{method}", function


def is_a_result_or_a_type(kind):
    is_protocol = getattr(kind, "_is_protocol", False)
    return dataclasses.is_dataclass(kind) or is_protocol or kind is lmcache.sdk.LMCacheSDKCacheKind


def test_the_census_has_just_the_arguments_of_the_sdks_calls():
    arguments = {
        f"{name}.{argument}"
        for name, function in calls()
        for argument in inspect.signature(function).parameters
        if argument != "self"
    }
    assert arguments == set(CENSUS.names(Kind.TRANSFER))


def test_the_sdk_reads_no_environment_variable_of_its_own():
    files = list(Path(lmcache.sdk.__file__).parent.rglob("*.py"))
    assert files
    assert [file.name for file in files if re.search(r"\benviron\b|getenv", file.read_text())] == []


def test_the_census_has_every_field_of_the_base_config():
    base = transformers.PreTrainedConfig
    fields = {*base().to_dict(), *(field.name for field in dataclasses.fields(base))}
    assert "dtype" in fields
    assert CENSUS.unlisted(Kind.SETTING, (f"hf_config.{field}" for field in fields)) == []


def test_the_census_has_just_the_arguments_of_request_and_the_processors_outputs():
    keyed = set(inspect.signature(Request).parameters) - {"unknown"}
    assert keyed == set(CENSUS.names(Kind.REQUEST, Role.REQUEST))
    # Most processors cannot be imported without their own dependencies, so their source is read.
    declaration = re.compile(r"model_input_names(?:: [^=\n]+)? = \[([^\]]*)\]")
    kinds = re.compile("processing|feature_extraction|tokenization")
    outputs = {
        name
        for file in Path(transformers.__file__).parent.rglob("*.py")
        if kinds.search(file.name)
        for listed in declaration.findall(file.read_text(encoding="utf-8"))
        for name in re.findall(r'"(\w+)"', listed)
    }
    assert outputs == set(CENSUS.names(Kind.REQUEST, Role.REFUSED))
