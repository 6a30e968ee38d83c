"""Finds the producers that a config names. Installing a package never changes a key."""

import inspect
import pkgutil
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

from keyengine.config import Config
from keyengine.errors import ConfigError, quote, unknown_name
from keyengine.producers.base import Producer
from keyengine.producers.cache_salt import CacheSaltProducer
from keyengine.producers.lora import LoRAProducer
from keyengine.producers.mm_hash import MediaHashProducer
from keyengine.producers.placeholder_substitution import PlaceholderSubstitution
from keyengine.producers.prompt_embeds import PromptEmbedsProducer
from keyengine.producers.tags import TagsProducer
from keyengine.request import IDENTITY_FIELDS
from keyengine.request.copies import copy_data

ENTRY_POINT_GROUP = "keyengine.producers"
BUILT_IN: dict[str, Callable[..., Producer]] = {
    "mm_hash": MediaHashProducer,
    "lora": LoRAProducer,
    "cache_salt": CacheSaltProducer,
    "prompt_embeds": PromptEmbedsProducer,
    "tags": TagsProducer,
    "placeholder_substitution": PlaceholderSubstitution,
}
_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")


def load_producers(config: Config, plugins: Sequence[Producer]) -> tuple[Producer, ...]:
    """The producers that `config` names, then `plugins`, which are built already."""
    options = copy_data(config.producer)  # a producer may keep and edit what it is given
    producers = [_build(spelling, options) for spelling in config.producers]
    if options:
        problem = unknown_name("[producer.NAME] table", next(iter(options)), config.producers)
        raise ConfigError(f"{problem}; options are for the producers listed in 'producers'")
    producers += plugins
    for name, count in Counter(map(_checked_name, producers)).items():
        if count > 1:
            raise ConfigError(f"two producers are named {name!r}; list each once")
    return tuple(producers)


def _build(spelling: str, tables: dict[str, dict[str, Any]]) -> Producer:
    try:
        factory = _find(spelling)
        own_name = getattr(factory, "name", None)
        options = tables.pop(spelling if spelling in tables else str(own_name), {})
        if options:
            _refuse_unknown_options(spelling, factory, options)
        return factory(**options)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"producer {quote(spelling)} cannot be loaded: {type(error).__name__}: {error}"
        ) from error


def _find(spelling: str) -> Callable[..., Producer]:
    if spelling in BUILT_IN:
        return BUILT_IN[spelling]
    target = spelling if ":" in spelling else _entry_point_target(spelling)
    factory: Callable[..., Producer] = pkgutil.resolve_name(target)
    return factory


def _entry_point_target(name: str) -> str:
    from importlib.metadata import entry_points  # slow to import, and only plugins need it

    installed = entry_points(group=ENTRY_POINT_GROUP)
    targets = sorted({f"{point.module}:{point.attr}" for point in installed if point.name == name})
    if not targets:
        problem = unknown_name("producer", name, {*BUILT_IN, *installed.names})
        raise ConfigError(f"{problem}; install its package, or name it as 'pkg.module:Class'")
    if len(targets) > 1:
        raise ConfigError(f"several packages offer the producer {name!r}; name one of {targets}")
    return targets[0]


def _refuse_unknown_options(
    spelling: str, factory: Callable[..., Producer], options: dict[str, Any]
) -> None:
    accepted = inspect.signature(factory).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        return
    for option in options:
        if option not in accepted:
            raise ConfigError(unknown_name(f"[producer.{spelling}] option", option, accepted))


def _checked_name(producer: Any) -> str:
    kind = type(producer).__name__
    name = getattr(producer, "name", None)
    covers = getattr(producer, "covers", None)
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ConfigError(f"the producer {kind} needs a `name` of letters, digits and . _ -")
    if name in BUILT_IN and type(producer) is not BUILT_IN[name]:
        raise ConfigError(f"the producer {kind} takes the built-in name {name!r}; choose another")
    if not callable(getattr(producer, "extra_keys", None)):
        raise ConfigError(f"the producer {name!r} needs a method extra_keys(request)")
    if isinstance(covers, str) or not isinstance(covers, Collection):
        raise ConfigError(f"the producer {name!r} needs `covers`, a tuple of field names")
    for field in covers:
        if field not in IDENTITY_FIELDS and not str(field).startswith(
            ("extra.", "request_configs.")
        ):
            problem = unknown_name("field", field, [*IDENTITY_FIELDS, f"extra.{field}"])
            raise ConfigError(f"the producer {name!r} covers an {problem}")
    return name
