"""A tried release is checked for what `uses.py` lists, so that must be what the adapter uses."""

import ast
import inspect
from pathlib import Path

import pytest

from engines.vllm.builders import RELEASE
from keyengine.adapters import lmcache
from keyengine.adapters.lmcache import stock, trials
from keyengine.adapters.lmcache.uses import Part, uses_of
from keyengine.adapters.lmcache.versions import SUPPORTED

if stock.release().name != SUPPORTED or RELEASE < (0, 32):
    pytest.skip("the list is of the newest LMCache, with every part", allow_module_level=True)

USES = uses_of(*Part)
NODES = [
    node
    for file in Path(lmcache.__file__).parent.glob("*.py")
    for node in ast.walk(ast.parse(file.read_bytes()))
]
ATTRIBUTES = [node for node in NODES if isinstance(node, ast.Attribute)]
# Only earlier releases are asked for these.
EARLIER = {"_health_events", "_heartbeat_interval", "_heartbeats", "lookup_pins", "req_clients"}
# LMCache's classes have these too, but the adapter reads them of vLLM's, Python's or its own.
NAMESAKES = {
    *("block_ids", "clear", "data_ptr", "device_type", "end", "get", "get_num_new_matched_tokens"),
    *("kv_connector_extra_config", "mla_only", "name", "num_tokens", "pin", "register", "remove"),
    *("req_id", "request_id", "role", "store", "tensor", "to_dict"),
    *("dtype", "kv_cache_manager", "running", "vllm_config"),
}


def test_the_tested_release_has_all_of_it():
    assert trials.faults(*Part) == []


def test_nothing_but_the_seam_imports_lmcache():
    imported = [node.module for node in NODES if isinstance(node, ast.ImportFrom)]
    imported += [name.name for node in NODES if isinstance(node, ast.Import) for name in node.names]
    assert "keyengine.errors" in imported
    assert [name for name in imported if name.partition(".")[0] == "lmcache"] == []


def test_it_lists_every_name_that_is_taken_from_the_seam():
    taken = {node.attr for node in ATTRIBUTES if ast.unparse(node.value) == "stock"}
    assert "LoadStoreOp" in taken
    assert taken - {use.name for use in USES} == {"module", "release"}


def test_it_lists_every_member_of_those_classes_that_the_code_names_and_no_other():
    owners = {getattr(stock, use.name) for use in USES}
    members = set().union(*map(trials.members_of, filter(inspect.isclass, owners)))
    named = {node.attr for node in ATTRIBUTES if ast.unparse(node.value) != "self"}
    keywords = {node.arg for node in NODES if isinstance(node, ast.keyword)}
    listed = {use.member for use in USES if use.member}
    unlisted = {name for name in named & members if name[:2] != "__"} - listed - NAMESAKES - EARLIER
    assert not unlisted, f"list these in uses.py, or as namesakes: {sorted(unlisted)}"
    assert sorted(listed - named - keywords) == []


def test_each_call_is_listed_as_the_code_makes_it():
    """A method is known only by its name, so one call of that name must fit its listing."""
    calls = [node for node in NODES if isinstance(node, ast.Call)]

    def fits(node, call):
        is_spread = any(isinstance(argument, ast.Starred) for argument in node.args)
        keywords = {keyword.arg for keyword in node.keywords}
        has_positions = is_spread or len(node.args) == len(call.positional)
        if None in keywords:
            return has_positions and keywords - {None} <= set(call.keywords)
        return has_positions and keywords == set(call.keywords)

    unmade = [
        str(use)
        for use in USES
        if use.call
        and use.name != "TokenDatabase"  # LMCache makes that call
        and not any(
            fits(node, use.call)
            for node in calls
            if ast.unparse(node.func).rpartition(".")[2] == (use.member or use.name)
        )
    ]
    assert unmade == []
