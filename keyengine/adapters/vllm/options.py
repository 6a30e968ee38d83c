"""The `keyengine.*` entries of `kv_connector_extra_config`, and the files that they name."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec import Struct

from keyengine.config import Config
from keyengine.errors import ConfigError, unknown_name

_PREFIX = "keyengine."


class Options(Struct, frozen=True):
    config: str | dict[str, Any] | None = None
    write_config: str | None = None
    request_log: str | None = None
    weight_version_file: str | None = None
    trust_new_adapters: bool = False

    @classmethod
    def read(cls, vllm_config: Any) -> Self:
        transfer = vllm_config.kv_transfer_config
        known = [_PREFIX + field for field in cls.__struct_fields__]
        given = {}
        for name, value in (transfer.kv_connector_extra_config if transfer else {}).items():
            if name in known:
                is_path = isinstance(value, os.PathLike)
                given[name.removeprefix(_PREFIX)] = os.fspath(value) if is_path else value
            elif name.startswith("keyengine"):
                raise ConfigError(unknown_name("connector option", name, known))
        try:
            return msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            problem = str(error).replace("$.", _PREFIX)
            raise ConfigError(f"kv_connector_extra_config is not valid: {problem}") from None


def read_weight_version(path: str) -> str | None:
    """None while the file is missing or empty, as it is in the middle of an update."""
    try:
        with open(path, encoding="utf-8") as stream:
            return stream.read(4096).strip() or None
    except (OSError, UnicodeError):
        return None


def write_config(config: Config, path: str) -> None:
    """Write the TOML with which the command line gives the keys that this engine gives."""
    settings = msgspec.to_builtins(config, builtin_types=(bytes,))
    settings["legacy"] = {k: v for k, v in settings["legacy"].items() if v is not None}
    lines = [f"{name} = {_toml(value)}\n" for name, value in settings.items() if value is not None]
    draft = Path(f"{path}.{os.getpid()}.tmp")
    try:
        draft.write_text("".join(lines), encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        raise ConfigError(f"cannot write the config to {path!r}: {error.strerror}") from None


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    if value is None or isinstance(value, bytes):
        raise ConfigError("keyengine.write_config: TOML holds neither None nor bytes; use text")
    if isinstance(value, float):
        return repr(value)
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
