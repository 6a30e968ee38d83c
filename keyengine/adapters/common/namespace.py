"""Builds a config from what an engine says of itself and what the operator states."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from keyengine.adapters.common import departures
from keyengine.adapters.common.census import Census, Kind
from keyengine.adapters.common.portable import SharedModel
from keyengine.adapters.common.portable_table import FORMAT
from keyengine.adapters.common.revision import Checkpoint, is_moving, refuse_moving, unnamed_weights
from keyengine.adapters.common.spelling import AS_TABLES, Spelling, those_set
from keyengine.config import Config, ConfigSource, read_settings
from keyengine.errors import ConfigError

_TABLES = ("namespace", "layout")
_OF_EVERY_ENGINE = frozenset({"weight_version"})  # these entries mean the same under each
_MEDIA_PRODUCER = "mm_hash"


def is_portable(stated: Mapping[str, Any]) -> bool:
    """It is needed before the config is built, which refuses a value of another type."""
    return stated.get("portable") is True


class NamespaceBuilder:
    """The operator's `settings` may add to the engine's, and never contradict them."""

    def __init__(self, settings: "ConfigSource | None", spelling: Spelling = AS_TABLES) -> None:
        given = {} if settings is None else read_settings(settings)
        self._stated = {name: value for name, value in given.items() if value is not None}
        self._spelling = spelling
        self._suggested: dict[str, Any] = {}
        self._required: dict[str, Any] = {}
        self._tables: dict[str, dict[str, Any]] = {table: {} for table in _TABLES}
        self._media_owner: str | None = None
        self.is_portable = is_portable(self._stated)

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

    def make_portable(
        self,
        engine: str,
        model: SharedModel,
        covered: Iterable[str] = (),
        *,
        media_owner: str | None = None,
    ) -> None:
        """Call last. `model` takes the place of the `covered` entries.

        What remains is spelled in `engine`'s own way, so its name then goes into the namespace.
        `media_owner` is whose ids the media have, if not that engine's.
        """
        entries = self._tables["namespace"]
        for name in covered:
            entries.pop(name, None)
        self.add_to_namespace(**model.own)
        if _MEDIA_PRODUCER in self.build().producers:
            self._media_owner = media_owner or engine
        has_unmarked_media = model.takes_media and self._media_owner is None
        if has_unmarked_media or entries.keys() - _OF_EVERY_ENGINE:
            entries["engine"] = engine
        entries |= {"portable": FORMAT, "config": model.table}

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
        return config if self._media_owner is None else _with_media_of(self._media_owner, config)


def _with_media_of(engine: str, config: Config) -> Config:
    options = {"engine": engine} | config.producer.get(_MEDIA_PRODUCER, {})
    _refuse_contradiction(f"producer.{_MEDIA_PRODUCER}.engine", options["engine"], engine)
    return Config.load(config, producer={_MEDIA_PRODUCER: options})


def _refuse_contradiction(name: str, stated: Any, needed: Any) -> None:
    if name in _TABLES:
        for entry, value in needed.items():
            _refuse_contradiction(f"{name}.{entry}", stated[entry], value)
    elif stated != needed:
        raise ConfigError(
            f"the keyengine config sets {name} to {stated!r}, but this engine has {needed!r}; "
            "remove the setting"
        )
