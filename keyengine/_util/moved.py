"""A pickle names the module in which each class stood, so the names of released modules live on."""

import sys

_MOVED = {
    "keyengine.extra_key": "keyengine.request.extra_key",
    "keyengine.identity": "keyengine.request.identity",
    "keyengine.phases": "keyengine.legacy.plan",
    "keyengine.schema.legacy": "keyengine.legacy.keys",
    "keyengine.schema.lmcache_names": "keyengine.legacy.lmcache_names",
    "keyengine.schema.targets": "keyengine.targets.reading",
}


def keep_released_names() -> None:
    for released, present in _MOVED.items():
        sys.modules[released] = sys.modules[present]
