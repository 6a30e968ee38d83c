"""keyengine's keys inside an unmodified LMCache: a token database, and vLLM connectors.

This package is the `kv_connector_module_path`. LMCache and vLLM load when a name is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keyengine.adapters.lmcache.inprocess import KeyEngineConnector
    from keyengine.adapters.lmcache.multiprocess import (
        KeyEngineHybridConnector,
        KeyEngineMPConnector,
    )
    from keyengine.adapters.lmcache.token_database import KeyedTokens, KeyEngineTokenDatabase

__all__ = [
    "KeyEngineConnector",
    "KeyEngineHybridConnector",
    "KeyEngineMPConnector",
    "KeyEngineTokenDatabase",
    "KeyedTokens",
]

_MODULES = {
    "KeyEngineConnector": "inprocess",
    "KeyEngineHybridConnector": "multiprocess",
    "KeyEngineMPConnector": "multiprocess",
    "KeyEngineTokenDatabase": "token_database",
    "KeyedTokens": "token_database",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from keyengine.adapters.lmcache.trials import require
    from keyengine.adapters.lmcache.uses import Part

    # Only a constructor is told whether a newer release may be tried, and it checks the rest.
    require()
    try:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    except (ImportError, AttributeError):
        require(Part.TOKEN_DATABASE)  # the one class that is built on one of LMCache's
        raise
