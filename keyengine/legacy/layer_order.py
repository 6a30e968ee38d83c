"""Old entries whose names are right, but whose bytes keyengine's connector would misread."""

from keyengine.config import LegacyConfig
from keyengine.errors import ConfigError


def refuse_grouped_layers(old: LegacyConfig) -> None:
    if old.layer_order == "groups":
        raise ConfigError(
            "legacy.layer_order is 'groups': for a model that mixes windowed and full attention, "
            "LMCache's own MP connector stores the layers group by group, and keyengine's would "
            "misread them. Start cold: use phase 'native', and migrate without --log. If the old "
            "engines ran with --disable-hybrid-kv-cache-manager, set legacy.layer_order = 'model'",
            reason="legacy_layer_order",
        )
