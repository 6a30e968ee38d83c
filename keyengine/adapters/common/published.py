"""The config file that an engine keeps current: its format, and a reader that follows it.

What is no setting stands in a comment on the first line. So the file is a config to every release,
and one rename changes all of it.
"""

import json
import os
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import tomli_w
from msgspec import Struct

from keyengine.config import MAX_CONFIG_CHARACTERS, Config
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError, IdentityError, printable, quote
from keyengine.producers.base import Producer

_MARK = b"# keyengine-published: "
_UNKNOWN = "unknown"


class Notice(Struct, frozen=True):
    """The first line. A reader skips the fields that it does not know."""

    format: Literal[1]
    namespace: str | None  # None while no version names the weights
    models: list[str]  # the base model's names
    loras: dict[str, str | None]  # digests by name; None where the engine shares no KV


def spell_notice(notice: Notice) -> bytes:
    # Escaped down to printable ASCII, so that no name can end the comment.
    return _MARK + json.dumps(msgspec.to_builtins(notice)).encode() + b"\n"


def spell_config(config: Config) -> bytes:
    """The TOML with which the command line gives the keys that `config` gives."""
    settings = _without_none(msgspec.to_builtins(config, builtin_types=(bytes,)))
    settings["legacy"] = _without_none(settings["legacy"])
    for name in ("waive", "kv_group_keeps", "portable"):
        if not settings[name]:
            del settings[name]  # so that a release without that setting reads the file
    try:
        return tomli_w.dumps(settings).encode()
    except TypeError:
        raise ConfigError(
            "keyengine.write_config: TOML holds neither None nor bytes; use text"
        ) from None


def _without_none(table: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if value is not None}


def unknown_version(mark: str) -> dict[str, str]:
    """A weight version that no engine has, so that a reader who ignores the notice misses."""
    return {_UNKNOWN: mark}


def names_no_weights(namespace: object) -> bool:
    """Whether a [namespace] table was written while the engine's weights were unknown."""
    version = namespace.get("weight_version") if isinstance(namespace, Mapping) else None
    return isinstance(version, Mapping) and version.keys() == {_UNKNOWN}


def is_published(path: str) -> bool:
    """It reads nothing from a pipe, which could not be read again."""
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as stream:
            return stream.read(len(_MARK)) == _MARK
    except OSError:
        return False


class Publication(NamedTuple):
    """One version of the file."""

    notice: Notice
    engine: KeyEngine
    body: bytes
    stamp: tuple[int, ...]

    def check_weights(self) -> None:
        if self.notice.namespace is None:
            raise IdentityError(
                "no version names the engine's weights now, so it caches nothing; ask again when "
                "its update is done",
                reason="weights_unknown",
            )


class ConfigFollower:
    """Threads can share it. `overrides` are as for `Config.load`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        plugins: Sequence[Producer] = (),
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ConfigError(f"the path is {quote(path)}; pass that of keyengine.write_config")
        self._path = os.path.abspath(path)
        self._plugins = tuple(plugins)
        self._overrides = overrides or {}
        self._last = self._read(None)

    def _current(self) -> Publication:
        """Raises `ConfigError` while the file cannot be read."""
        last = self._last
        try:
            if _stamp(os.stat(self._path)) == last.stamp:
                return last
        except OSError as error:
            raise self._unreadable(error.strerror) from None
        self._last = current = self._read(last)
        return current

    def _read(self, last: Publication | None) -> Publication:
        try:
            with open(self._path, "rb") as stream:
                stamp = _stamp(os.fstat(stream.fileno()))
                first, _, body = stream.read(MAX_CONFIG_CHARACTERS + 1).partition(b"\n")
        except OSError as error:
            raise self._unreadable(error.strerror) from None
        if not first.startswith(_MARK):
            raise self._unreadable("no engine keeps this file current")
        if len(first) + len(body) >= MAX_CONFIG_CHARACTERS:
            raise self._unreadable("it is past the limit of 1 MiB")
        try:
            notice = msgspec.json.decode(first.removeprefix(_MARK), type=Notice)
            if last is not None and body == last.body:
                return Publication(notice, last.engine, body, stamp)
            settings = tomllib.loads(body.decode())
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            problem = f"it is damaged, or of a later release ({printable(error)[:200]})"
            raise self._unreadable(problem) from None
        engine = KeyEngine(Config.load(settings, **self._overrides), plugins=self._plugins)
        return Publication(notice, engine, body, stamp)

    def _unreadable(self, cause: str | None) -> ConfigError:
        return ConfigError(
            f"cannot follow config {self._path!r}: {cause}; give the path of a running engine's "
            "keyengine.write_config, and see its log",
            reason="unpublished",
        )


def current_publication(follower: ConfigFollower) -> Publication:
    """For the rest of this package. A follower's own public names are permanent."""
    return follower._current()


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
