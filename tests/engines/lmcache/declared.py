"""The names that the installed LMCache reads. It declares few of them, so its source is walked."""

import ast
import dataclasses
import functools
import re
from pathlib import Path

import lmcache
from lmcache.integration.vllm.vllm_multi_process_adapter import ExtraConfigDefault

from keyengine.adapters.lmcache import stock
from keyengine.adapters.lmcache.settings import extra_name

ROOT = Path(lmcache.__file__).parent
# What runs in a vLLM process. The MP server's settings are not the connector's to see.
_IN_PROCESS_FOLDERS = (
    "api_server cache_controller check compute health_monitor internal_api_server lookup_client "
    "offload_server rpc storage_backend transfer_channel"
)
_IN_PROCESS_BEFORE_0_5_7 = (
    *("observability.py", "integration/*.py", "storage_backend/**/*.py", "v1/*.py"),
    *("v1/gpu_connector/*connector*.py", "v1/gpu_connector/__init__.py"),
    *(f"v1/{folder}/**/*.py" for folder in _IN_PROCESS_FOLDERS.split()),
)
_CLIENT_SIDE = (
    *(("inprocess/**/*.py",) if (ROOT / "inprocess").exists() else _IN_PROCESS_BEFORE_0_5_7),
    "integration/vllm/**/*.py",
    "usage_telemetry/**/*.py",
    "v1/memory_allocators/*.py",
    "v1/multiprocess/transfer_context/*.py",
)
_GETTERS = re.compile(r"get_val|_?get_\w*extra\w*|_get_positive_\w+")


@functools.cache
def _nodes(*patterns):
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    assert files
    return [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]


def _is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def texts(*patterns):
    return {node.value for node in _nodes(*patterns or _CLIENT_SIDE) if _is_text(node)}


def _matching(pattern, found):
    return {text for text in found if re.fullmatch(pattern, text)}


def config_fields():
    return {f"lmcache.{field.name}" for field in dataclasses.fields(stock.LMCacheEngineConfig)}


def _keys_read_from_extra_configs():
    """Pairs of the expression that reads a key, and the key."""
    for node in _nodes(*_CLIENT_SIDE):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute | ast.Name):
            function = node.func.attr if isinstance(node.func, ast.Attribute) else node.func.id
            # LMCache's own getters may take the table first.
            arguments = node.args[: 1 if function == "get" else 2]
            keys = [argument.value for argument in arguments if _is_text(argument)]
            if keys and (function == "get" or _GETTERS.fullmatch(function)):
                reader = ast.unparse(node.func)
                if function != "get" or re.search(r"extra(_config)?\b", reader):
                    yield reader, keys[0]
        elif isinstance(node, ast.Subscript) and _is_text(node.slice):
            if (reader := ast.unparse(node.value)).endswith("extra_config"):
                yield reader, node.slice.value
        elif isinstance(node, ast.Assign) and _is_text(node.value):
            reader = ast.unparse(node.targets[0])
            if reader.endswith("_CONFIG_KEY"):
                yield reader, node.value.value


def options_and_extra_config():
    """The entries of vLLM's `kv_connector_extra_config`, and of LMCache's own `extra_config`."""
    names = {f"lmcache.mp.{option.name}" for option in ExtraConfigDefault}
    names |= _matching(r"lmcache\.mp\.[a-z_.]*[a-z]", texts())
    for reader, key in _keys_read_from_extra_configs():
        is_vllm_s = "get_from_extra_config" in reader or key.startswith(("lmcache.", "lmcache_"))
        names.add(key if is_vllm_s else extra_name(key))
    return names


def variables():
    return _matching(r"LMCACHE_[A-Z_]*[A-Z]", texts())


def request_options():
    """Whatever is read from a `request_configs`, by a client or by the MP server."""
    return {
        text.value
        for node in _nodes(*_CLIENT_SIDE, "v1/multiprocess/**/*.py")
        if isinstance(node, ast.Call | ast.Subscript | ast.Compare | ast.Assign)
        for text in ast.iter_child_nodes(node)
        if _is_text(text) and re.fullmatch(r"lmcache\.[a-z_.]*[a-z]", text.value)
        if "request_configs" in ast.unparse(node)
    }
