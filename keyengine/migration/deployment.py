"""One config's share of a store. Other models, dtypes and world sizes may live beside it."""

from keyengine.engine import KeyEngine
from keyengine.request import Request
from keyengine.schema.lmcache_names import LMCacheScope
from keyengine.schema.targets import StoredName
from keyengine.stores import Entry
from keyengine.stores.directory import LOCAL_DISK


def deployment_id(engine: KeyEngine) -> str:
    scope = engine.keys(Request(())).scope
    return f"{scope.namespace}-{scope.layout or '_'}-{scope.world_size}-{engine.config.target}"


class LegacyShare:
    """Tells this deployment's legacy entries from all others."""

    def __init__(self, engine: KeyEngine) -> None:
        self._own = LMCacheScope.of_legacy(engine.config)

    def holds(self, entry: Entry, name: StoredName) -> bool:
        own, scope = self._own, name.scope
        model = own.model.replace("/", "-") if entry.form == LOCAL_DISK else own.model
        return (
            isinstance(scope, LMCacheScope)
            and (scope.model, scope.dtype, scope.world_size) == (model, own.dtype, own.world_size)
            and scope.worker_id < own.world_size
        )
