"""Which version of its weights an engine has loaded, and the keys that go with that version."""

import enum
from collections.abc import Callable
from typing import Generic, TypeVar

from keyengine.engine import KeyEngine

_Version = TypeVar("_Version")


class WeightsState(enum.Enum):
    NAMED = enum.auto()  # `version` names the loaded weights; only now may anything be cached
    UPDATING = enum.auto()  # they are changing, or the engine still holds KV of the old ones
    UNNAMED = enum.auto()  # the update is over, and no version names its result


class WeightsWatch(Generic[_Version]):
    """`engine_for` gives the engine of a version.

    Set `retires_versions` where an update can leave the old version's name in place.
    """

    def __init__(
        self,
        version: _Version,
        engine_for: Callable[[_Version], KeyEngine],
        *,
        retires_versions: bool = False,
    ) -> None:
        self.state = WeightsState.NAMED
        self.version = version
        self.engine = engine_for(version)  # for the weights that were last named
        self.updates = 0  # KV that was begun at another count is of other weights
        self._engine_for = engine_for
        self._retires_versions = retires_versions
        self._used = [version] if retires_versions else []
        self._retired: list[_Version] = []

    def begin_update(self) -> None:
        self.state = WeightsState.UPDATING
        self.updates += 1
        self._retired += self._used
        self._used = []

    def end_update(self) -> None:
        if self.state is WeightsState.UPDATING:
            self.state = WeightsState.UNNAMED

    def name(self, version: _Version) -> None:
        """The engine calls its present weights `version`. Check `state` for whether that holds."""
        if self.state is WeightsState.UPDATING:
            return
        self.state = WeightsState.UNNAMED
        if version in self._retired:
            return
        if version != self.version:
            self.engine = self._engine_for(version)
            self.version = version
        if self._retires_versions and version not in self._used:
            self._used.append(version)
        self.state = WeightsState.NAMED

    def lose(self) -> None:
        """The weights are no longer known to be those of `version`."""
        if self.state is WeightsState.NAMED:
            self.begin_update()
            self.end_update()

    def follow(self, version: _Version) -> None:
        """For an engine that announces no update: another version means that there was one."""
        if self.state is not WeightsState.NAMED or version != self.version:
            self.lose()
            self.name(version)


def with_weight_version(engine: KeyEngine, version: str | None) -> KeyEngine:
    return engine if version is None else engine.derive(namespace={"weight_version": version})
