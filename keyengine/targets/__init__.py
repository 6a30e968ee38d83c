"""How a key is spelled in a store. Connectors, lookups and the migration share these spellings.

LMCache builds storage names from its own key classes, so two targets spell keys in its terms.
"""

from collections.abc import Callable

from keyengine.config import Config
from keyengine.targets.base import Target
from keyengine.targets.lmcache_inprocess import InProcessTarget
from keyengine.targets.lmcache_mp import MPTarget
from keyengine.targets.native import NativeTarget
from keyengine.targets.reading import StoredName, read_name

__all__ = ["StoredName", "Target", "read_name", "target_of"]

_TARGETS: dict[str, Callable[[Config], Target]] = {
    "native": NativeTarget,
    "lmcache-inprocess": InProcessTarget,
    "lmcache-mp": MPTarget,
}


def target_of(config: Config) -> Target:
    return _TARGETS[config.target](config)
