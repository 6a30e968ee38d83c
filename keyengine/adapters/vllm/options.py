"""The `keyengine.*` options of a vLLM engine, and the files that they name."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct

from keyengine.adapters.common.checks import valid_rate, valid_tolerance
from keyengine.errors import ConfigError, unknown_name

_PREFIX = "keyengine."


class Options(Struct, frozen=True):
    config: str | dict[str, Any] | None = None
    write_config: str | None = None
    request_log: str | None = None
    request_log_max_bytes: Annotated[int, Meta(ge=1)] | None = None
    request_log_keys_only: bool = False
    weight_version_file: str | None = None
    trust_new_adapters: bool = False
    separate_object_groups: bool = False  # the MP server's flag of that name
    try_lmcache: str | None = None  # a release that is newer than the tested ones
    check_rate: float = 0.0
    legacy_check_rate: float | None = None  # by default, `check_rate`
    check_tolerance: float | None = None

    def __post_init__(self) -> None:
        valid_rate(f"{_PREFIX}check_rate", self.check_rate)
        valid_rate(f"{_PREFIX}legacy_check_rate", self.legacy_check_rate or 0)
        valid_tolerance(f"{_PREFIX}check_tolerance", self.check_tolerance)

    @property
    def checks_hits(self) -> bool:
        return bool(self.check_rate or self.legacy_check_rate)

    @classmethod
    def read(cls, vllm_config: Any) -> Self:
        known = [_PREFIX + field for field in cls.__struct_fields__]
        given = {}
        for name, value in _entries(vllm_config).items():
            if name in known:
                is_path = isinstance(value, os.PathLike)
                given[name.removeprefix(_PREFIX)] = os.fspath(value) if is_path else value
            elif name.startswith("keyengine"):
                raise ConfigError(unknown_name("connector option", name, known))
        try:
            return msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            problem = str(error).replace("$.", _PREFIX)
            has_connector = vllm_config.kv_transfer_config is not None
            table = "kv_connector_extra_config" if has_connector else "additional_config"
            raise ConfigError(f"{table} is not valid: {problem}") from None


class ChecksHits:
    """Marks a connector that acts on `keyengine.check_rate`."""


def refuse_ignored_checks(vllm_config: Any) -> None:
    """An operator who asks for checks must not believe that they run where they do not."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    transfer = vllm_config.kv_transfer_config
    if transfer is None or not issubclass(
        KVConnectorFactory.get_connector_class(transfer), ChecksHits
    ):
        raise ConfigError(
            "only keyengine's LMCache connectors check their hits; remove keyengine.check_rate "
            "and keyengine.legacy_check_rate",
            reason="check_rate",
        )


def _entries(vllm_config: Any) -> dict[str, Any]:
    """An engine with no connector has only `additional_config` to hold them."""
    transfer = vllm_config.kv_transfer_config
    of_connector = transfer.kv_connector_extra_config if transfer else {}
    additional = getattr(vllm_config, "additional_config", None)
    entries = dict(of_connector)
    for name, value in additional.items() if isinstance(additional, Mapping) else ():
        if str(name).startswith("keyengine") and entries.setdefault(name, value) != value:
            raise ConfigError(
                f"{name} has one value in additional_config and another in "
                "kv_connector_extra_config; remove one"
            )
    return entries


def read_weight_version(path: str) -> str | None:
    """None while the file is missing or empty, as it is in the middle of an update."""
    try:
        with open(path, encoding="utf-8") as stream:
            return stream.read(4096).strip() or None
    except (OSError, UnicodeError):
        return None
