"""What a client and a server can disagree on although their namespace ids are equal.

Each call states these settings. The server gives the answer that the client's own engine would get
from the store, or else says what differs.
"""

import hashlib
import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import asdict

from keyengine.config import NAMESPACE_FIELDS, Config, LegacyConfig
from keyengine.engine import KeyEngine
from keyengine.errors import IdentityError, printable, quote
from keyengine.key import SCHEMA, Keys
from keyengine.legacy.phases import PhasePolicy
from keyengine.producers.loader import BUILT_IN
from keyengine.producers.placeholder_substitution import PlaceholderSubstitution
from keyengine.request import Request, values
from keyengine.wire.errors import MismatchError

_STORAGE = ("layout", "world_size", "layers", "kv_groups", "target", "mp_hash")
_KEYING = ("partial_chunks", "placeholder_token_ids")
_MOST_SHOWN = 8
_LONGEST_NAME = 80


class LegacyProfile(Struct, frozen=True, forbid_unknown_fields=True):
    path: str
    algorithm: str | None
    vllm: bool
    pythonhashseed: str | None
    model: str
    dtype: str


class Settings(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Only `more` has a default, so that a client cannot agree by leaving a field out.

    `more` holds the settings that a config need not have, and takes new ones within protocol 1. It
    is not sent while it is empty, so a peer that does not know it never meets it needlessly.
    """

    layout: str | None
    world_size: int
    layers: int | None
    kv_groups: int
    target: str
    mp_hash: str | None
    partial_chunks: bool
    placeholder_token_ids: tuple[int, ...]
    producers: dict[str, dict[str, Any]]
    reads: tuple[int, ...]
    legacy: LegacyProfile | None
    more: dict[str, Any] = {}

    @classmethod
    def of(cls, engine: KeyEngine) -> Self:
        config = engine.config
        legacy = engine.config.legacy
        phase = PhasePolicy.of(engine)
        profile = None
        if phase.reads_legacy:
            profile = LegacyProfile(
                legacy.path,
                legacy.algorithm,
                legacy.vllm,
                None if legacy.pythonhashseed is None else str(legacy.pythonhashseed),
                legacy.model or config.model,
                legacy.dtype or config.kv_dtype,
            )
        # The compatibility producer adds no extra key; `reads` says all that it changes.
        names = sorted(set(engine.producer_names) - {PlaceholderSubstitution.name})
        return cls(
            engine.scope.layout,
            engine.scope.world_size,
            config.layers,
            config.kv_groups,
            config.target,
            _mp_hash(legacy) if config.target == "lmcache-mp" else None,
            config.partial_chunks,
            tuple(sorted(set(config.placeholder_token_ids))),
            {name: _options(config, name) for name in names},
            phase.reads,
            profile,
            {"kv_group_keeps": list(config.kv_group_keeps)} if config.kv_group_keeps else {},
        )


def _mp_hash(legacy: LegacyConfig) -> str:
    if legacy.path != "mp" or legacy.algorithm == "blake3":
        return "blake3"
    return f"{legacy.algorithm}:{legacy.pythonhashseed or ''}"


def _options(config: Config, name: str) -> dict[str, Any]:
    """A plugin's options can be secret, and its code matters as much; `keys_digest` checks both."""
    if name not in BUILT_IN:
        return {}
    accepted = inspect.signature(BUILT_IN[name]).parameters
    # One that is unset is not sent, so a peer that does not know it never meets it needlessly.
    defaults = {name: each.default for name, each in accepted.items() if each.default is not None}
    spellings = [name, *(each for each in config.producers if _is_path_to(each, name))]
    return defaults | next((config.producer[s] for s in spellings if s in config.producer), {})


def _is_path_to(spelling: str, built_in: str) -> bool:
    return ":" in spelling and pkgutil.resolve_name(spelling) is BUILT_IN[built_in]


def keys_digest(keys: Keys) -> bytes:
    return hashlib.sha256(keys.digests).digest()


def namespace_settings(config: Config) -> dict[str, Any]:
    """What the namespace id is made from, so that a client can say which part differs."""
    table = hashlib.sha256(values.encode(config.namespace)).hexdigest()[:16]
    parts = {name: getattr(config, name) for name in NAMESPACE_FIELDS}
    return parts | {
        "separator": config.separator and list(config.separator),
        "[namespace]": table if config.namespace else None,
    }


def differences(
    client: Mapping[str, Any], server: Mapping[str, Any], prefix: str = ""
) -> Iterator[str]:
    for name, ours in client.items():
        if (theirs := server.get(name)) != ours:
            sides = f"{_show(ours)} on the client and {_show(theirs)} on the server"
            yield f"{prefix}{printable(name[:_LONGEST_NAME])} is {sides}"


def _show(value: object) -> str:
    if isinstance(value, list | tuple):
        more = ", ..." if len(value) > _MOST_SHOWN else ""
        return f"[{', '.join(map(quote, value[:_MOST_SHOWN]))}{more}]"
    return "unset" if value is None else quote(value)


class Agreement:
    """Which calls a server can answer for a client with the given settings."""

    def __init__(self, client: Settings, server: Settings) -> None:
        self.reads = client.reads
        self._server_reads = server.reads
        stated = asdict(client)
        own = asdict(server)
        self._storage = list(differences({name: stated[name] for name in _STORAGE}, own))
        # What a client leaves out of `more`, the server's own config decides.
        self._storage += differences(client.more, server.more)
        self._keying = list(differences({name: stated[name] for name in _KEYING}, own))
        self._reading = list(_reading_differences(client, server))
        # A built-in producer speaks only about its own field, and a plugin about any request.
        self._by_field: dict[str, str] = {}
        for name in sorted(client.producers.keys() | server.producers.keys()):
            problem = _producer_difference(name, client.producers, server.producers)
            if problem and name in BUILT_IN:
                self._by_field |= dict.fromkeys(BUILT_IN[name]().covers, problem)
            elif problem:
                self._keying.append(problem)

    def check_keying(self) -> None:
        _refuse(self._storage + self._keying)

    def check_lookup_by_request(self) -> None:
        _refuse(self._storage + self._keying + self._reading)

    def check_lookup_by_keys(self) -> None:
        _refuse(self._storage)
        if SCHEMA not in self._server_reads:
            _refuse([f"the server is in phase 'legacy', which reads no schema {SCHEMA} key"])

    def check_request(self, request: Request) -> None:
        for field in request.identity_fields() if self._by_field else ():
            if field in self._by_field:
                raise IdentityError(
                    f"the request has {field!r}, and {self._by_field[field]}; give both the same "
                    "producers",
                    reason="producer_mismatch",
                )


def _reading_differences(client: Settings, server: Settings) -> Iterator[str]:
    if not client.reads or not set(client.reads) <= set(server.reads):
        yield (
            f"the client reads schemas {_show(client.reads)} and the server {_show(server.reads)} "
            "(phase, legacy.schema and legacy.clean_for decide that)"
        )
    elif server.legacy is not None and set(client.reads) != {SCHEMA}:
        if client.legacy is None:
            yield "the client reads legacy keys and states no legacy profile"
        else:
            yield from differences(asdict(client.legacy), asdict(server.legacy), "legacy.")


def _producer_difference(
    name: str, client: Mapping[str, dict[str, Any]], server: Mapping[str, dict[str, Any]]
) -> str | None:
    if name not in client or name not in server:
        return f"the {'client' if name in server else 'server'} lacks the producer {quote(name)}"
    if client[name].keys() != server[name].keys():
        return f"the producer {quote(name)} has other options on the client than on the server"
    return next(differences(client[name], server[name], f"producer.{name}."), None)


def _refuse(problems: list[str]) -> None:
    if problems:
        raise MismatchError(f"{'; '.join(problems[:_MOST_SHOWN])}; give both the same config")
