"""Keeps the files of `keyengine.write_config` current.

A change is written at once, by the thread that reports it. A scheduler with no requests reports
nothing, so a thread of ours reads the version file too, and tries failed writes again.
"""

import logging
import os
import secrets
import threading
import weakref
from typing import Any

from keyengine._util.held_file import HeldFile
from keyengine._util.repeats import is_worth_logging
from keyengine.adapters.common.published import Notice, spell_config, spell_notice, unknown_version
from keyengine.adapters.vllm.options import read_weight_version
from keyengine.config import MAX_CONFIG_CHARACTERS, Config
from keyengine.errors import ConfigError, KeyEngineError
from keyengine.schema.v2 import Hasher

_logger = logging.getLogger("keyengine")
_LOOK_SECONDS = 0.1


class Publisher:
    def __init__(self, vllm_config: Any, path: str, version_file: str | None) -> None:
        self._path = path
        self._version_file = version_file
        self._rank = _data_parallel_rank(vllm_config.parallel_config)
        self._models = _base_names(vllm_config.model_config)
        self._unknown = unknown_version(secrets.token_hex(8))
        self._version: str | dict[str, str] | None = None  # None if the weights never had one
        self._loras: dict[str, str | None] = {}
        self._files: list[_File] = []
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._watcher: threading.Thread | None = None

    def add(self, config: Config, suffix: str = "") -> None:
        """Publish `config`, with `suffix` before the path's extension. Raises `ConfigError`."""
        stem, extension = os.path.splitext(self._path)
        # Rank 0 has the plain name. Where it does not write, as on another node, another rank does.
        files = [_File(f"{stem}{suffix}{extension}", config, gives_way=self._rank > 0)]
        if self._rank:
            files.append(_File(f"{stem}{suffix}.dp{self._rank}{extension}", config))
        with self._lock:
            self._read_version()
            self._write()
            for file in files:
                try:
                    file.write(self._version, self._models, self._loras)
                except OSError as error:
                    message = f"cannot write the config to {file.path!r}: {error.strerror}"
                    raise ConfigError(message) from None
            self._files += files
            if self._version_file is not None:
                self._keep_watch()

    def name_weights(self, version: str | None) -> None:
        """None means that they are unknown."""
        with self._lock:
            self._version = self._unknown if version is None else version
            self._read_version()  # the caller may have read it before our own thread last did
            self._write()

    def name_lora(self, name: str, digest: str | None) -> None:
        with self._lock:
            self._loras.pop(name, None)  # the newest stand last
            self._loras[name] = digest
            self._write()

    def forget_lora(self, name: str) -> None:
        with self._lock:
            self._loras.pop(name, None)
            self._write()

    def close(self) -> None:
        """The files stay, since a store outlives its engine."""
        self._ended.set()
        with self._lock:
            for file in self._files:
                file.close()
            self._files = []

    def _read_version(self) -> None:
        if self._version_file is not None:
            self._version = read_weight_version(self._version_file) or self._unknown

    def _write(self) -> None:
        for file in self._files:
            try:
                file.write(self._version, self._models, self._loras)
            except (OSError, KeyEngineError) as error:
                file.fail(error)
                self._keep_watch()

    def _keep_watch(self) -> None:
        if self._watcher is None:
            arguments = (weakref.WeakMethod(self._look), self._ended)
            self._watcher = threading.Thread(
                target=_watch, args=arguments, name="keyengine-publisher", daemon=True
            )
            self._watcher.start()

    def _look(self) -> None:
        with self._lock:
            before = self._version
            self._read_version()
            if self._version != before or any(file.failures for file in self._files):
                self._write()


def _watch(weak_look: "weakref.WeakMethod[Any]", ended: threading.Event) -> None:
    """It also ends with a publisher that nobody closed."""
    while not ended.wait(_LOOK_SECONDS) and (look := weak_look()) is not None:
        look()
        del look


class _File:
    def __init__(self, path: str, config: Config, *, gives_way: bool = False) -> None:
        self.path = path
        self.failures = 0  # in a row
        self._held = HeldFile(path)
        self._config = config
        self._gives_way = gives_way
        self._written = b""

    def write(self, version: object, models: list[str], loras: dict[str, str | None]) -> None:
        config = self._config
        if version is not None:
            config = Config.load(config, namespace={"weight_version": version})
        namespace = None if isinstance(version, dict) else Hasher(config).namespace_id
        body = spell_config(config)
        content = _within_limit(Notice(1, namespace, models, loras), len(body)) + body
        if self._gives_way and self._held.is_held_by_another():
            self._written = b""
        elif content != self._written:
            self._held.replace(content)
            self._written = content
        if self.failures:
            _logger.warning("the config at %r is current again", self.path)
            self.failures = 0

    def fail(self, cause: Exception) -> None:
        self._written = b""
        self.failures += 1
        outcome = "it is withdrawn until a write works"
        try:
            self._held.withdraw()
        except OSError as error:
            outcome = f"it is stale and cannot be withdrawn ({error.strerror}); stop its readers"
        if is_worth_logging(self.failures):
            why = getattr(cause, "strerror", None) or cause
            _logger.error("cannot write the config to %r: %s; %s", self.path, why, outcome)

    def close(self) -> None:
        self._held.release()


def _within_limit(notice: Notice, taken: int) -> bytes:
    """A config has a limit. A LoRA that is left out is refused by readers, like any unknown one."""
    line = spell_notice(notice)
    while len(line) + taken > MAX_CONFIG_CHARACTERS and notice.loras:
        newest = list(notice.loras.items())[len(notice.loras) // 10 + 1 :]
        notice = Notice(notice.format, notice.namespace, notice.models, dict(newest))
        line = spell_notice(notice)
    return line


def _data_parallel_rank(parallel: Any) -> int:
    """For a dense model vLLM sets the rank back to 0, and keeps it as the index."""
    return int(getattr(parallel, "data_parallel_index", 0) or parallel.data_parallel_rank)


def _base_names(model: Any) -> list[str]:
    """Of several served names, only the first reaches the scheduler."""
    names = (model.served_model_name, model.model)
    return list(dict.fromkeys(name for name in names if isinstance(name, str)))
