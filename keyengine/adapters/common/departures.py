"""Turns the settings that depart from an engine's defaults into entries of a config."""

import hashlib
import logging
import os
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from keyengine.adapters.common.census import Census, Kind, Role
from keyengine.adapters.common.spelling import AS_STRUCTURE
from keyengine.errors import ConfigError, printable

_logger = logging.getLogger("keyengine")


class Entries(NamedTuple):
    namespace: dict[str, Any]
    layout: dict[str, Any]


def review(
    census: Census, kind: Kind, departures: Mapping[str, object], waived: Collection[str]
) -> Entries:
    """Each entry has the name of its setting, so that `explain` can show it."""
    entries = Entries({}, {})
    for name, value in departures.items():
        group = census.group(kind, name)
        if group is None:
            if name not in waived:
                entries.namespace[name] = _unlisted(name, value)
            continue
        if name in waived and group.role is not Role.HARMLESS:
            _logger.warning("waive has no effect on %s: %s", name, group.why)
        if group.is_left_to_adapter:
            continue
        if group.role is Role.REFUSED:
            raise ConfigError(
                f"keyengine cannot name the KV of an engine that sets {name}: {group.why}",
                reason="refused_setting",
            )
        if group.role is Role.NAMESPACE:
            entries.namespace[name] = _spelled(name, value)
        elif group.role is Role.LAYOUT:
            entries.layout[name] = _spelled(name, value)
    return entries


def _unlisted(name: str, value: object) -> Any:
    spelled = _spelled(name, value)
    _logger.warning(
        "keyengine does not know whether %s changes KV, so this engine shares a cache only with "
        "those that set it alike; if it does not, add the name to waive in the keyengine config",
        printable(name),
    )
    if not isinstance(spelled, str):
        return spelled
    # Nobody has read this setting, so it may be a secret, and configs get written to files.
    return f"sha256:{hashlib.sha256(os.fsencode(spelled)).hexdigest()[:32]}"


def _spelled(name: str, value: object) -> Any:
    try:
        return AS_STRUCTURE.entry(value)
    except (ConfigError, RecursionError):
        raise ConfigError(
            f"{printable(name)} may change KV, and holds a {type(value).__name__} that cannot be "
            "named in a key; give it as plain JSON values. If keyengine's census lacks it and it "
            "changes no KV, add the name to waive in the keyengine config"
        ) from None
