"""The settings of an engine, and the reader that checks them. docs/config.md explains each."""

import os
import re
import tomllib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeAlias

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict, force_setattr

from keyengine._util.dtypes import canonical_dtype
from keyengine._util.frozen import FrozenDict
from keyengine._util.textfile import READ_ERRORS, open_text
from keyengine.errors import ConfigError, RequestError, quote, unknown_name
from keyengine.key import MAX_SHARD_NUMBER
from keyengine.legacy.phases import is_migrating
from keyengine.request import copies, values
from keyengine.request.limits import MAX_TOKEN_ID, MAX_TOKENS, check_text

DEFAULT_PRODUCERS = ("mm_hash", "lora", "cache_salt", "prompt_embeds", "tags")
# With the [namespace] table, what the namespace id is made from. Their order is part of schema 2.
NAMESPACE_FIELDS = ("model", "revision", "kv_dtype", "chunk_size", "separator", "lookahead", "hash")
MAX_CONFIG_CHARACTERS = 1 << 20
VLLM_ALGORITHMS = ("sha256", "sha256_cbor", "sha256_cbor_64bit", "xxhash", "xxhash_cbor")

_WRONG_TYPE = (AttributeError, OverflowError, RuntimeError, TypeError, ValueError)
_TABLES = ("namespace", "layout", "producer")

_TokenId = Annotated[int, Meta(ge=0, le=MAX_TOKEN_ID)]
_ShardCount = Annotated[int, Meta(ge=1, le=MAX_SHARD_NUMBER)]
# Every token, a window of so many, or a recurrent state.
_Kept = Literal["all", "state"] | Annotated[int, Meta(ge=1, le=2**63 - 1)]


class Ranks(NamedTuple):
    world_size: int
    worker_id: int


class LegacyConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How the old deployment made its keys."""

    path: Literal["inprocess", "mp"] = "inprocess"
    schema: Literal[0, 1] = 1
    algorithm: str | None = None
    vllm: bool = True
    pythonhashseed: str | int | None = None
    model: str | None = None
    dtype: str | None = None
    clean_for: str | None = None
    layer_order: Literal["model", "groups"] | None = None

    def __post_init__(self) -> None:
        default = "blake3" if self.path == "mp" else "builtin"
        known = {"builtin", default, *VLLM_ALGORITHMS}
        if self.algorithm is None:
            force_setattr(self, "algorithm", default)
        elif self.algorithm not in known:
            problem = unknown_name("legacy.algorithm", self.algorithm, known)
            raise ConfigError(f"{problem} for legacy.path = {self.path!r}")
        if self.pythonhashseed is not None:
            seed = str(self.pythonhashseed)
            if seed != "random" and not (re.fullmatch("[0-9]{1,10}", seed) and int(seed) < 2**32):
                raise ConfigError(
                    f"legacy.pythonhashseed is {quote(seed)}; give the number that PYTHONHASHSEED "
                    "held, or leave it out if it was unset"
                )
            force_setattr(self, "pythonhashseed", seed)
        if self.dtype is not None:
            force_setattr(self, "dtype", canonical_dtype(self.dtype, "legacy.dtype"))


class Config(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Checked settings, read-only at every depth. Make one with `Config.load`."""

    model: str
    kv_dtype: str
    revision: str | None = None
    chunk_size: Annotated[int, Meta(ge=1, le=2**63 - 1)] = 256
    partial_chunks: bool = False
    producers: tuple[str, ...] = DEFAULT_PRODUCERS
    placeholder_token_ids: tuple[_TokenId, ...] = ()
    lookahead: Annotated[int, Meta(ge=0, le=MAX_TOKENS)] = 0
    hash: Literal["sha256", "xxh3_128"] = "sha256"
    trusted_clients: bool = False
    separator: Annotated[tuple[_TokenId, ...], Meta(min_length=1)] | None = None
    world_size: _ShardCount = 1
    worker_id: Annotated[int, Meta(ge=0)] = 0
    layers: _ShardCount | None = None
    kv_groups: _ShardCount = 1
    mla: bool = False
    phase: Literal["legacy", "dual", "native"] = "native"
    write_legacy: bool = False
    target: Literal["native", "lmcache-inprocess", "lmcache-mp"] = "native"
    namespace: dict[str, Any] = {}
    layout: dict[str, Any] = {}
    producer: dict[str, dict[str, Any]] = {}
    legacy: LegacyConfig = LegacyConfig()
    waive: tuple[str, ...] = ()
    kv_group_keeps: tuple[_Kept, ...] = ()
    portable: bool = False

    def __post_init__(self) -> None:
        try:
            self._check()
        except _WRONG_TYPE as error:  # only `load` checks the types first
            raise ConfigError(
                "a setting is of the wrong type; make the config with Config.load, which names it"
            ) from error

    def _check(self) -> None:
        force_setattr(self, "kv_dtype", canonical_dtype(self.kv_dtype))
        force_setattr(self, "revision", self.revision or None)
        try:
            check_text("model", self.model)
            check_text("revision", self.revision or "", allow_empty=True)
            values.encode(self.namespace, "[namespace]")
            values.encode(self.layout, "[layout]")
            self._freeze()
        except RequestError as error:
            raise ConfigError(str(error)) from None
        for problem, message in self._contradictions():
            if problem:
                raise ConfigError(message)

    def _freeze(self) -> None:
        force_setattr(self, "namespace", copies.frozen(self.namespace))
        force_setattr(self, "layout", copies.frozen(self.layout))
        tables = {name: copies.frozen_options(table) for name, table in self.producer.items()}
        force_setattr(self, "producer", FrozenDict(tables))
        for name in self.__struct_fields__:
            if type(items := getattr(self, name)) is list:  # only `load` makes tuples of them
                force_setattr(self, name, tuple(items))

    @property
    def stored_ranks(self) -> Ranks:
        """The ranks in names. Under MLA all ranks hold the same KV, and share one copy."""
        return Ranks(1, 0) if self.mla else Ranks(self.world_size, self.worker_id)

    def _contradictions(self) -> list[tuple[bool, str]]:
        for_mp = self.target == "lmcache-mp"
        has_legacy_keys = is_migrating(self.phase)
        return [
            (
                self.hash != "sha256" and not self.trusted_clients,
                f"hash = {self.hash!r} lets one client forge another's keys; keep 'sha256', or "
                "set trusted_clients = true",
            ),
            (
                self.worker_id >= self.world_size,
                f"worker_id is {self.worker_id}; it must be below world_size ({self.world_size})",
            ),
            (
                self.write_legacy and not has_legacy_keys,
                "write_legacy is set in phase 'native'; remove it, or use phase 'dual'",
            ),
            (
                for_mp and not 8 <= self.chunk_size <= MAX_TOKENS,
                f"chunk_size is {self.chunk_size}; target 'lmcache-mp' needs 8 tokens or more to "
                f"hold a digest, and at most {MAX_TOKENS}",
            ),
            (
                for_mp and bool(self.partial_chunks or self.separator or self.layers),
                "an LMCache MP server stores only full chunks with all their layers; remove "
                "partial_chunks, separator and layers, or choose another target",
            ),
            (
                has_legacy_keys and self.legacy.path == "mp" and self.layers is not None,
                "layers is set, but LMCache's MP keys name no layer; remove it, or set legacy.path",
            ),
            (
                has_legacy_keys and self.legacy.path != "mp" and self.kv_groups > 1,
                "kv_groups is set, but LMCache's in-process keys name no group; remove it, or set "
                "legacy.path",
            ),
            (
                len(self.kv_group_keeps) not in (0, self.kv_groups),
                f"kv_group_keeps describes {len(self.kv_group_keeps)} groups, and kv_groups is "
                f"{self.kv_groups}; describe each group once",
            ),
            (
                bool(
                    set(self.kv_group_keeps) - {"all"} and (self.partial_chunks or self.separator)
                ),
                "a group that keeps a window or a state needs whole chunks in one chain; remove "
                "partial_chunks and separator",
            ),
            (
                for_mp and self.world_size > 255,
                f"world_size is {self.world_size}; LMCache's MP names hold at most 255 ranks",
            ),
        ]

    @classmethod
    def load(cls, source: "ConfigSource", **overrides: Any) -> Self:
        """Check a mapping or a TOML file. An override of a table is merged into it."""
        settings = read_settings(source)
        for name, value in overrides.items():
            table = settings.get(name)
            is_merged = isinstance(table, Mapping) and isinstance(value, Mapping)
            settings[name] = {**settings[name], **value} if is_merged else value
        _refuse_unknown(settings, cls, "setting")
        legacy = settings.get("legacy", {})
        if isinstance(legacy, Mapping):
            _refuse_unknown(legacy, LegacyConfig, "[legacy] setting")
        elif not isinstance(legacy, LegacyConfig):
            raise ConfigError(f"the setting legacy is {quote(legacy)}: expected a table")
        for required in ("model", "kv_dtype"):
            if required not in settings:
                raise ConfigError(f"the setting {required!r} is required")
        try:
            return msgspec.convert(values.snapshot(settings), cls)
        except msgspec.ValidationError as error:
            raise ConfigError(_reword(str(error), settings)) from None
        except (RecursionError, UnicodeError):
            raise ConfigError("the config is nested too deeply, or is not valid Unicode") from None
        except ValueError:  # msgspec could not quote it
            raise ConfigError("the config holds an integer of thousands of digits") from None


ConfigSource: TypeAlias = Config | Mapping[str, Any] | str | os.PathLike[str]


def read_settings(source: ConfigSource) -> dict[str, Any]:
    """The settings that `source` states, not yet checked."""
    if isinstance(source, Config):
        tables = {name: values.snapshot(getattr(source, name)) for name in _TABLES}
        return asdict(source) | tables | {"legacy": asdict(source.legacy)}
    if isinstance(source, Mapping):
        return dict(source)
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"the config is {quote(source)}; pass a mapping or a TOML file's path")
    shown = repr(os.fspath(source))
    try:
        with open(source, "rb") as stream:
            text = open_text(stream).read(MAX_CONFIG_CHARACTERS + 1)
        if len(text) > MAX_CONFIG_CHARACTERS:
            raise ConfigError(f"config {shown} is past the limit of 1 MiB; is it the right file?")
        text.encode()
        return tomllib.loads(text)
    except UnicodeError:
        raise ConfigError(f"config {shown} is not UTF-8 or UTF-16; save it as UTF-8") from None
    except READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"cannot read config {shown}: {cause}") from None
    except RecursionError:
        raise ConfigError(f"config {shown} is nested too deeply") from None
    except ValueError as error:
        raise ConfigError(f"config {shown} is not valid TOML: {error}") from None


def _refuse_unknown(settings: Mapping[str, Any], struct: type[Struct], kind: str) -> None:
    for name in settings:
        if name not in struct.__struct_fields__:
            raise ConfigError(unknown_name(kind, name, struct.__struct_fields__))


def _reword(message: str, settings: Mapping[str, Any]) -> str:
    """Put the setting, its value and its choices into msgspec's "PROBLEM - at `$.PATH`"."""
    problem, _, where = message.rpartition(" - at `$.")
    if not problem:
        return message
    path = where.rstrip("`")
    value: Any = settings
    expected: Any = msgspec.inspect.type_info(Config)
    for part in path.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
        fields = {field.name: field.type for field in getattr(expected, "fields", ())}
        expected = fields.get(part)
    if isinstance(expected, msgspec.inspect.LiteralType):
        problem = f"expected one of {', '.join(map(repr, expected.values))}"
    shown = "" if value is None else f" is {quote(value)}"
    return f"the setting {path}{shown}: {problem[0].lower()}{problem[1:200]}"
