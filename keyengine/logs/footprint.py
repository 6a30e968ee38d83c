"""A request reduced to what an audit needs: digests, lengths and positions, and no prompt or salt.

A keys-only log holds these, so their bytes never change. All are SHA-256, cut short.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from hashlib import sha256
from itertools import pairwise
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from keyengine.config import Config
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError, RequestError
from keyengine.legacy.keys import LegacySchema
from keyengine.legacy.losses import lost_by_legacy_key, lost_media
from keyengine.producers.base import Producer
from keyengine.producers.loader import BUILT_IN
from keyengine.producers.placeholder_substitution import PlaceholderSubstitution
from keyengine.producers.runner import ProducerRunner
from keyengine.request import Request, values
from keyengine.request.extra_key import EncodedKey
from keyengine.request.identity import LoRA
from keyengine.request.tokens import TOKEN_BYTES
from keyengine.schema.v2 import Hasher

ID_BYTES = 16
DIGEST_BYTES = 8

Part: TypeAlias = Literal["lora", "cache_salt", "tags", "media_ids", "media_spans", "plugin"]
_Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Digest: TypeAlias = Annotated[bytes, Meta(min_length=DIGEST_BYTES, max_length=DIGEST_BYTES)]

_ROOT = sha256(b"keyengine/footprint").digest()
_SHA256 = Hasher(Config(model="any", kv_dtype="bfloat16"))


class Fact(Struct, frozen=True, array_like=True, order=True, gc=False):
    """One piece of identity, which changes the KV from token `start` on."""

    start: _Count
    part: Part
    digest: _Digest


class PluginUse(Struct, frozen=True, array_like=True, gc=False):
    """The fields that a plugin was given, and the extra keys that it made of them."""

    name: str
    given: _Digest
    made: bytes  # empty if it made none
    start: _Count


class Settings(Struct, frozen=True, array_like=True, gc=False):
    """Footprints can be compared only if these are equal."""

    namespace: str
    chunk_size: Annotated[int, Meta(ge=1, le=2**63 - 1)]
    lookahead: _Count
    legacy_path: Literal["inprocess", "mp"]
    legacy_schema: Literal[0, 1]


class Footprint(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """Each chain has `ID_BYTES` for a chunk, and a chunk's id stands for all before it too."""

    settings: Settings
    token_count: _Count
    keys: bytes  # under schema 2
    tokens: bytes  # of the tokens alone
    legacy_chunks: _Count  # how many LMCache stores; none if it rejects the request
    tenant: str | None = None
    legacy_suffix: bytes = b""  # of the salt or the tags that LMCache puts in a name
    substituted: tuple[bytes, bytes] | None = None  # with media, `tokens` under schemas 0 and 1
    ahead: bytes = b""  # with lookahead, of each chunk and the tokens that follow it
    facts: tuple[Fact, ...] = ()  # in order
    plugins: tuple[PluginUse, ...] = ()
    overlap: _Count | None = None  # the offset of the first media item that another overlaps
    lost: str | None = None  # the identity that a legacy key loses
    lost_media_at: _Count | None = None

    def __post_init__(self) -> None:
        size = len(self.tokens)
        if (
            size % ID_BYTES
            or size > -(-self.token_count // self.settings.chunk_size) * ID_BYTES
            or len(self.keys) % ID_BYTES
            or len(self.keys) > size
            or self.legacy_chunks * ID_BYTES > size
            or len(self.ahead) != (size if self.settings.lookahead else 0)
            or (self.substituted and any(len(chain) != size for chain in self.substituted))
        ):
            raise ValueError("its chains do not fit its count of tokens")


def recomputable(path: str) -> dict[str, object]:
    """A [legacy] profile that can always be computed. Which hash it is changes no footprint."""
    return {"algorithm": "blake3" if path == "mp" else "builtin", "vllm": False}


class Footprinter:
    def __init__(self, engine: KeyEngine) -> None:
        config = engine.config
        if config.separator:
            raise ConfigError("audit replays chained keys only; remove 'separator' from the config")
        old = config.legacy
        self.settings = Settings(
            engine.namespace_id, config.chunk_size, config.lookahead, old.path, old.schema
        )
        self._engine = engine
        self._config = config
        self._legacy = LegacySchema(Config.load(config, legacy=recomputable(old.path)))
        self._legacy_keeps_tail = config.partial_chunks and old.path != "mp"
        # A short tail is easy to guess, so it gets an id only where a stored name shows it too.
        self._keeps_tail = self._legacy_keeps_tail or (
            config.partial_chunks and not config.lookahead
        )
        self._plugins = ProducerRunner([p for p in engine.producers if p.name not in BUILT_IN])

    def of(self, request: Request) -> Footprint:
        """Raises a `RequestError` if schema 2 refuses the request."""
        keys = self._engine.keys(request)
        packed = request.packed_tokens
        token_count = len(packed) // TOKEN_BYTES
        tokens = self._chain(packed)
        digests = keys.digests
        key_ids = digests if len(digests) == len(keys) * ID_BYTES else _halved(digests)
        legacy_chunks = token_count // self.settings.chunk_size
        if self._legacy_keeps_tail:
            legacy_chunks = len(tokens) // ID_BYTES
        suffix = ""
        if request.cache_salt or request.tags:
            try:
                suffix = self._legacy.scope(request).suffix
            except RequestError:
                legacy_chunks = 0
        extras: Sequence[EncodedKey] = ()
        plugins: tuple[PluginUse, ...] = ()
        if self._plugins.producers:
            extras = self._plugins.extras(request)
            uses = (_use_of(plugin, request, extras) for plugin in self._plugins.producers)
            plugins = tuple(use for use in uses if use is not None)
        substituted = overlap = media = None
        if request.mm:
            rewrite = PlaceholderSubstitution.rewrite
            substituted = self._chain(rewrite(request, 0)), self._chain(rewrite(request, 1))
            overlap = _overlap_start(request)
            media = lost_media(request, self.settings.legacy_schema)
        return Footprint(
            self.settings,
            token_count,
            key_ids,
            tokens,
            legacy_chunks,
            tenant=keys.scope.tenant,
            legacy_suffix=_digest("suffix", suffix) if suffix else b"",
            substituted=substituted,
            ahead=self._ahead(packed, tokens) if self.settings.lookahead else b"",
            facts=_facts(request, extras),
            plugins=plugins,
            overlap=overlap,
            lost=lost_by_legacy_key(self._config, request, extras),
            lost_media_at=None if media is None else media.position,
        )

    def _chain(self, packed: bytes) -> bytes:
        size = self.settings.chunk_size
        count, rest = divmod(len(packed) // TOKEN_BYTES, size)
        chain = _SHA256.chain(_ROOT, packed, 0, size, size, count, ()) if count else b""
        if rest and self._keeps_tail:
            parent = chain[-len(_ROOT) :] or _ROOT
            chain += _SHA256.chain(parent, packed, count * size, rest, rest, 1, ())
        return _halved(chain)

    def _ahead(self, packed: bytes, tokens: bytes) -> bytes:
        size = self.settings.chunk_size * TOKEN_BYTES
        reach = self.settings.lookahead * TOKEN_BYTES
        ids = []
        for chunk in range(len(tokens) // ID_BYTES):
            # With the chunk's own tokens, since the few that follow it could be guessed.
            window = packed[chunk * size : (chunk + 1) * size + reach]
            ids.append(sha256(_ROOT + window).digest()[:ID_BYTES])
        return b"".join(ids)


def _halved(digests: bytes) -> bytes:
    """Every other byte, which cuts a whole chain short in one step."""
    return digests[::2]


def _digest(kind: str, value: object) -> bytes:
    return sha256(_ROOT + values.encode([kind, value])).digest()[:DIGEST_BYTES]


@lru_cache(maxsize=1024)
def _lora_fact(lora: LoRA) -> Fact:
    return Fact(lora.start, "lora", _digest("lora", [lora.digest or [lora.name], lora.start]))


def _facts(request: Request, plugin_extras: Sequence[EncodedKey]) -> tuple[Fact, ...]:
    facts = []
    if request.lora:
        facts.append(_lora_fact(request.lora))
    if request.cache_salt:
        facts.append(Fact(0, "cache_salt", _digest("cache_salt", request.cache_salt)))
    if request.tags:
        facts.append(Fact(0, "tags", _digest("tags", request.tags)))
    for item in request.mm:
        facts.append(Fact(item.offset, "media_ids", _digest("media", item.identifier)))
        facts.append(Fact(item.offset, "media_spans", _digest("span", [item.offset, item.length])))
    for extra in plugin_extras:
        facts.append(Fact(extra.start, "plugin", _digest("plugin", extra)))
    facts.sort()
    return tuple(facts)


def _overlap_start(request: Request) -> int | None:
    in_order = sorted(request.mm, key=lambda item: item.offset)
    return next((a.offset for a, b in pairwise(in_order) if b.offset < a.end), None)


def _use_of(plugin: Producer, request: Request, extras: Sequence[EncodedKey]) -> PluginUse | None:
    """None if the request has none of the plugin's own fields, and it made nothing."""
    given = {}
    for field in request.identity_fields():
        table, _, name = field.partition(".")
        if name and field in plugin.covers:
            given[field] = _comparable(getattr(request, table)[name])
    own = [extra for extra in extras if extra.producer == plugin.name]
    if not (given or own):
        return None
    made = _digest("made", sorted(map(values.encode, own))) if own else b""
    start = min((extra.start for extra in own), default=0)
    return PluginUse(plugin.name, _digest("given", given), made, start)


def _comparable(value: object, depth: int = 2) -> object:
    """`value` in a form that can be encoded, and in which 2 and 2.0 are one number."""
    if depth < values.MAX_DEPTH and isinstance(value, Mapping):
        return {ascii(name): _comparable(item, depth + 1) for name, item in value.items()}
    if depth < values.MAX_DEPTH and isinstance(value, list | tuple):
        return [_comparable(item, depth + 1) for item in value]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return ascii(value)
