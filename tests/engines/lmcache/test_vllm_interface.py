"""A name that vLLM drops or renames must fail here, and never read as absent."""

import ast
from pathlib import Path
from types import SimpleNamespace

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA

from engines.vllm.builders import RELEASE, build_request
from keyengine import Request
from keyengine.adapters import lmcache
from keyengine.adapters.lmcache.releases import reads_no_external_kv

# vLLM calls a hook by name, so one that it renames would silently stop being called.
FIRST_RELEASE = {
    "on_new_request": (0, 32),
    "has_pending_push_work": (0, 32),
    "get_transfer_results": (0, 32),
    "bind_gpu_block_pool": (0, 32),
    "has_pending_block_frees": (0, 32),
    "kv_cache_access": (0, 34),
}


@pytest.mark.parametrize(
    "name", ["KeyEngineConnector", "KeyEngineMPConnector", "KeyEngineHybridConnector"]
)
def test_every_hook_of_a_connector_is_one_of_vllm_s(name):
    hooks = {hook for hook in dir(getattr(lmcache, name)) if not hook.startswith("_")}
    later = {hook for hook, first in FIRST_RELEASE.items() if first > RELEASE}
    assert hooks - {*dir(KVConnectorBase_V1), *dir(SupportsHMA)} - later == {"adapter"}


def test_no_attribute_is_read_with_a_default():
    files = list(Path(lmcache.__file__).parent.glob("*.py"))
    lenient = [
        f"{file.name}:{node.lineno}"
        for file in files
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Call)
        and (ast.unparse(node.func), len(node.args)) in {("hasattr", 2), ("getattr", 3)}
    ]
    assert files and lenient == []


def test_a_request_that_needs_every_token_computed_is_known():
    scored = build_request(Request([1, 2]), sampling={"prompt_logprobs": 1})
    assert reads_no_external_kv(scored)
    assert not reads_no_external_kv(build_request(Request([1, 2])))
    with pytest.raises(AttributeError):
        reads_no_external_kv(SimpleNamespace())
