"""One config's share of a store. Other models, dtypes and world sizes may live beside it."""

from keyengine.engine import KeyEngine
from keyengine.legacy.lmcache_names import LMCacheScope
from keyengine.stores import Entry
from keyengine.stores.directory_names import LOCAL_DISK
from keyengine.targets import StoredName


def deployment_id(engine: KeyEngine) -> str:
    scope = engine.scope
    return f"{scope.namespace}-{scope.layout or '_'}-{scope.world_size}-{engine.config.target}"


class LegacyShare:
    """Tells this deployment's legacy entries from all others."""

    def __init__(self, engine: KeyEngine) -> None:
        self._own = LMCacheScope.of_legacy(engine.config)

    def holds(self, entry: Entry, name: StoredName) -> bool:
        own = self._own
        scope = name.scope
        model = own.model.replace("/", "-") if entry.form == LOCAL_DISK else own.model
        return (
            isinstance(scope, LMCacheScope)
            and (scope.model, scope.dtype, scope.world_size) == (model, own.dtype, own.world_size)
            and scope.worker_id < own.world_size
        )
