"""Old entries whose names are right, but whose bytes an engine would misread.

LMCache's own MP connector stores a chunk group by group while vLLM's hybrid KV manager is on, and
layer by layer while it is off, under one name.
"""

from keyengine.config import Config
from keyengine.errors import ConfigError

GROUPING = "grouping"  # the entry of [layout] that an engine with several KV groups has
_COLD = "Or start cold: use phase 'native', and migrate without --log"


def check_layer_order(config: Config) -> None:
    old = config.legacy.layer_order
    is_grouped = GROUPING in config.layout
    if old == "groups" and not is_grouped:
        raise ConfigError(
            "legacy.layer_order is 'groups': LMCache's own MP connector stores this model's layers "
            "group by group, and this engine would read them in the model's order. Use "
            "KeyEngineHybridConnector, with vLLM's hybrid KV manager on; if the old engines had "
            f"--disable-hybrid-kv-cache-manager, set legacy.layer_order = 'model'. {_COLD}",
            reason="legacy_layer_order",
        )
    if old == "model" and is_grouped:
        raise ConfigError(
            "legacy.layer_order is 'model', and this engine would read the old entries group by "
            f"group. Use KeyEngineMPConnector, which keeps the model's order. {_COLD}",
            reason="legacy_layer_order",
        )
