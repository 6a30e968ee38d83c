"""The entry point: one config, and the keys that it gives to requests."""

import logging
import warnings
from collections.abc import Iterable, Sequence
from itertools import product, starmap
from typing import Any, Self

from keyengine.config import Config, ConfigSource
from keyengine.errors import ConfigError, RequestError, quote
from keyengine.key import KeyChain, Keys, Scope
from keyengine.keyer import Keyer
from keyengine.legacy.keys import LegacyKeys
from keyengine.legacy.losses import lost_by_legacy_key
from keyengine.legacy.plan import Plan
from keyengine.legacy.schema import check_schema
from keyengine.producers.base import Producer
from keyengine.producers.loader import load_producers
from keyengine.producers.runner import ProducerRunner
from keyengine.request import Request
from keyengine.request.request import check_request
from keyengine.targets.base import Shard
from keyengine.tracker import Tracker


class KeyEngine:
    """Keys requests under one config. It never changes, so threads can share it.

    `plugins` are producer objects to run besides those that the config names.
    """

    def __init__(self, config: ConfigSource, *, plugins: Sequence[Producer] = ()) -> None:
        checked = Config.load(config)
        self._plugins = _listed(plugins)
        self._keyer = Keyer(checked, ProducerRunner(load_producers(checked, self._plugins)))
        if self._keyer.producers.substitutes and not self._keyer.phase.is_migrating:
            warnings.warn(
                "placeholder_substitution is deprecated outside a migration and does nothing in "
                "phase 'native'; remove it from 'producers', and let mm_hash key the media",
                DeprecationWarning,
                stacklevel=2,
            )
        if checked.portable and "portable" not in checked.namespace:
            logging.getLogger("keyengine").warning(
                "portable is set, but no adapter has resolved this config, so its keys are no "
                "engine's; use the config that an engine writes, or adapters.sdk.to_config"
            )

    @classmethod
    def from_config(cls, config: ConfigSource, *, plugins: Sequence[Producer] = ()) -> Self:
        """Build an engine from a mapping, a `Config`, or the path of a TOML file."""
        return cls(config, plugins=plugins)

    def derive(self, **settings: Any) -> Self:
        """An engine with some settings changed. A table is merged into the present one.

        `engine.derive(namespace={"weights": 7})` is the engine for a new weight version. It keeps
        the loaded producers.
        """
        config = Config.load(self.config, **settings)
        if settings.keys() & {"producers", "producer"}:
            return type(self)(config, plugins=self._plugins)
        derived = object.__new__(type(self))
        derived._plugins = self._plugins
        derived._keyer = Keyer(config, self._keyer.producers)
        return derived

    @property
    def config(self) -> Config:
        return self._keyer.config

    @property
    def namespace_id(self) -> str:
        """Names the settings that change KV values. `legacy.clean_for` takes this."""
        return self._keyer.scope.namespace

    @property
    def scope(self) -> Scope:
        """The scope of a request without a salt: the namespace, the layout and this rank."""
        return self._keyer.scope

    @property
    def clean_for_matches(self) -> bool:
        """Whether `legacy.clean_for` vouches for this engine's own namespace."""
        return self._keyer.clean_for_matches

    @property
    def producers(self) -> tuple[Producer, ...]:
        return self._keyer.producers.producers

    @property
    def producer_names(self) -> tuple[str, ...]:
        return tuple(producer.name for producer in self.producers)

    def keys(self, request: Request) -> Keys:
        """The request's schema 2 keys, in any phase."""
        keyer = self._keyer
        extras = keyer.admit(check_request(request))
        return keyer.schema.keys(keyer.scope_for(request), request.packed_tokens, extras)

    def track(self, request: Request) -> Tracker:
        """Keys for a request that will grow or be cut back."""
        return Tracker(self._keyer, check_request(request))

    def plan(self, request: Request) -> Plan:
        """The keys to read and to write in the configured phase."""
        keyer = self._keyer
        phase = keyer.phase
        extras = keyer.admit(check_request(request), not phase.uses_schema_2)
        keys = None
        if phase.uses_schema_2:
            keys = keyer.schema.keys(keyer.scope_for(request), request.packed_tokens, extras)
        if not phase.reads_legacy:
            return keyer.plan(keys)
        if lost := lost_by_legacy_key(keyer.config, request, extras):
            return keyer.plan(keys, lost=lost)
        return keyer.plan(keys, keyer.legacy.keys(request, phase.legacy_schema))

    def legacy_keys(self, request: Request, schema: int | None = None) -> LegacyKeys:
        """The keys that stock LMCache computes, **safe or not**. Serve from `plan`, never these."""
        chosen = self.config.legacy.schema if schema is None else check_schema(schema)
        return self._keyer.legacy.keys(check_request(request), chosen)

    def lost_by_legacy_key(self, request: Request) -> str | None:
        """The identity of `request` that a legacy key leaves out; None if it may use one."""
        extras = self._keyer.producers.extras(check_request(request))
        return lost_by_legacy_key(self.config, request, extras)

    def stored_names(self, keys: KeyChain, *, all_shards: bool = False) -> list[str]:
        """The names that `keys` have in a store, under the configured `target`.

        With `all_shards`, each chunk's names for every rank, layer and KV group stand together.
        """
        if not hasattr(keys, "texts"):
            raise RequestError(f"the keys are {quote(keys)}; pass Keys, or a chain of a Plan")
        target = self._keyer.target
        if not _is_true("all_shards", all_shards):
            [names] = target.names(keys, [Shard()])
            return names
        layers = range(self.config.layers) if self.config.layers else [None]
        shards = product(range(keys.scope.world_size), layers, range(self.config.kv_groups))
        columns = target.names(keys, list(starmap(Shard, shards)))
        return [name for row in zip(*columns, strict=True) for name in row]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self.config, self._plugins)

    def __repr__(self) -> str:
        return f"<KeyEngine for {self.config.model!r}, namespace {self.namespace_id}>"


def _restore(cls: type[KeyEngine], config: Config, plugins: Sequence[Producer]) -> KeyEngine:
    return cls(config, plugins=plugins)


def _listed(plugins: Iterable[Producer]) -> tuple[Producer, ...]:
    try:
        return tuple(plugins)
    except (TypeError, ValueError, OverflowError):
        raise ConfigError(f"plugins is {quote(plugins)}; pass a list of producers") from None


def _is_true(argument: str, flag: object) -> bool:
    try:
        return bool(flag)
    except (ValueError, RuntimeError):  # an array
        raise RequestError(f"{argument} is {quote(flag)}; pass True or False") from None
