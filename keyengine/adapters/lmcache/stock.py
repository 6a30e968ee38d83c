"""LMCache's classes and functions by name, as in `stock.ReqMeta`, wherever a release keeps them.

The adapter imports LMCache nowhere else. Each is imported at its first use: vLLM loads a connector
while it reads its config, and a CPU worker fails to start if LMCache has brought numba in by then.
"""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from keyengine.adapters.lmcache.uses import Part, uses_of
from keyengine.adapters.lmcache.versions import LMCacheRelease

_HOMES = {use.name: use.module for use in uses_of(*Part)}
_VIEW_EDITOR = "lmcache.integration.vllm.kv_cache_group_edits"
_KIND_READER = "get_kv_cache_spec_kind"

release = functools.cache(LMCacheRelease.installed)


def module(newest_name: str) -> ModuleType:
    name = release().module(newest_name)
    if name == _VIEW_EDITOR and name not in sys.modules:
        with _kind_reader_lent():
            return import_module(name)
    return import_module(name)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"uses.py does not list {name!r} as a name of LMCache's")
    return getattr(module(_HOMES[name]), name)


@contextmanager
def _kind_reader_lent() -> Iterator[None]:
    """LMCache imports a function that vLLM 0.35 dropped."""
    from vllm.v1 import kv_cache_interface

    lacks_reader = _KIND_READER not in vars(kv_cache_interface)
    if lacks_reader:
        setattr(kv_cache_interface, _KIND_READER, lambda spec: spec.kind)
    try:
        yield
    finally:
        if lacks_reader:
            delattr(kv_cache_interface, _KIND_READER)
