"""Builds a config from what an engine says of itself and what the operator states."""

from collections.abc import Mapping, Sequence
from typing import Any

from keyengine.adapters.common import departures
from keyengine.adapters.common.census import Census, Kind
from keyengine.adapters.common.revision import Checkpoint, is_moving, refuse_moving, unnamed_weights
from keyengine.adapters.common.spelling import AS_TABLES, Spelling, those_set
from keyengine.config import Config, ConfigSource, read_settings
from keyengine.errors import ConfigError

_TABLES = ("namespace", "layout")


class NamespaceBuilder:
    """The operator's `settings` may add to the engine's, and never contradict them."""

    def __init__(self, settings: "ConfigSource | None", spelling: Spelling = AS_TABLES) -> None:
        given = {} if settings is None else read_settings(settings)
        self._stated = {name: value for name, value in given.items() if value is not None}
        self._spelling = spelling
        self._suggested: dict[str, Any] = {}
        self._required: dict[str, Any] = {}
        self._tables: dict[str, dict[str, Any]] = {table: {} for table in _TABLES}

    def suggest(self, **settings: Any) -> None:
        """Settings that hold unless the operator states others."""
        self._suggested |= settings

    def require(self, **settings: Any) -> None:
        """Settings that the engine decides."""
        self._required |= settings

    def name_weights(self, checkpoint: Checkpoint) -> None:
        """Only where the engine knows no commit may the operator name the model and revision."""
        revision = checkpoint.revision(self._stated.get("revision"))
        if is_moving(self._stated.get("revision")):
            del self._stated["revision"]
        decide = self.require if checkpoint.commit else self.suggest
        decide(model=checkpoint.model, revision=revision)

    def add_to_namespace(self, **entries: object) -> None:
        """What changes the KV's values. An entry that is not set is left out."""
        self._add("namespace", entries)

    def add_to_layout(self, **entries: object) -> None:
        """What changes only the KV's bytes. An entry that is not set is left out."""
        self._add("layout", entries)

    def review(self, census: Census, kind: Kind, departing: Mapping[str, object]) -> None:
        """Key or refuse, as `census` says, the settings that are not at the engine's defaults."""
        entries = departures.review(census, kind, departing, self._waived())
        self._tables["namespace"] |= entries.namespace
        self._tables["layout"] |= entries.layout

    def _waived(self) -> Sequence[str]:
        names = self._stated.get("waive", ())
        return names if isinstance(names, list | tuple) else ()  # `build` refuses anything else

    def _add(self, table: str, entries: dict[str, object]) -> None:
        for name, value in those_set(**entries).items():
            self._tables[table][name] = self._spelling.entry(value)

    def build(self) -> Config:
        decided = self._tables | self._required
        config = Config.load(self._suggested | decided, **self._stated)
        # Loading both sides gives a dtype's two spellings one name.
        needed = Config.load(config, **decided)
        for name in decided:
            _refuse_contradiction(name, getattr(config, name), getattr(needed, name))
        if config.revision is None:
            raise unnamed_weights(config.model)
        refuse_moving(config.revision)
        return config


def _refuse_contradiction(name: str, stated: Any, needed: Any) -> None:
    if name in _TABLES:
        for entry, value in needed.items():
            _refuse_contradiction(f"{name}.{entry}", stated[entry], value)
    elif stated != needed:
        raise ConfigError(
            f"the keyengine config sets {name} to {stated!r}, but this engine has {needed!r}; "
            "remove the setting"
        )
