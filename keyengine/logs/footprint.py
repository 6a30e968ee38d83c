"""A request reduced to what an audit needs: digests, lengths and positions, and no prompt or salt.

A keys-only log holds these, so their bytes never change. All are SHA-256, cut short.
"""

from hashlib import sha256
from itertools import pairwise
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from keyengine.config import Config
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError, RequestError
from keyengine.key import Scope
from keyengine.keyer import Keyer
from keyengine.legacy.losses import lost_by_legacy_key, lost_media
from keyengine.logs.facts import ROOT, Count, Fact, PluginUse, digest_of, facts_of, use_of
from keyengine.producers.loader import BUILT_IN
from keyengine.producers.placeholder_substitution import PlaceholderSubstitution
from keyengine.producers.runner import ProducerRunner
from keyengine.request import Request, values
from keyengine.request.tokens import TOKEN_BYTES
from keyengine.schema.chained import Chained
from keyengine.schema.v2 import Hasher

ID_BYTES = 16
_MOST_KNOWN = 4096
_SHA256 = Hasher(Config(model="any", kv_dtype="bfloat16"))


class Settings(Struct, frozen=True, array_like=True, gc=False):
    """Footprints can be compared only if these are equal."""

    namespace: str
    chunk_size: Annotated[int, Meta(ge=1, le=2**63 - 1)]
    lookahead: Count
    legacy_path: Literal["inprocess", "mp"]
    legacy_schema: Literal[0, 1]


class Footprint(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """Each chain has `ID_BYTES` for a chunk, and a chunk's id stands for all before it too."""

    settings: Settings
    token_count: Count
    keys: bytes  # under schema 2
    tokens: bytes  # of the tokens alone
    legacy_chunks: Count  # how many LMCache stores; none if it rejects the request
    tenant: str | None = None
    legacy_suffix: bytes = b""  # of the salt or the tags that LMCache puts in a name
    substituted: tuple[bytes, bytes] | None = None  # with media, `tokens` under schemas 0 and 1
    ahead: bytes = b""  # with lookahead, of each chunk and the tokens that follow it
    facts: tuple[Fact, ...] = ()  # in order
    plugins: tuple[PluginUse, ...] = ()
    overlap: Count | None = None  # the offset of the first media item that another overlaps
    lost: str | None = None  # the identity that a legacy key loses
    lost_media_at: Count | None = None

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


class _Identity(Struct, frozen=True):
    """What a footprint takes from a request's fields, whatever its tokens."""

    scope: Scope
    bound: dict[int, list[tuple[bytes, int]]]
    legacy_suffix: bytes | None  # None if LMCache rejects the request
    facts: tuple[Fact, ...]
    plugins: tuple[PluginUse, ...]
    lost: str | None


class Footprinter:
    def __init__(self, engine: KeyEngine) -> None:
        config = engine.config
        if config.separator:
            raise ConfigError("audit replays chained keys only; remove 'separator' from the config")
        old = config.legacy
        self.settings = Settings(
            engine.namespace_id, config.chunk_size, config.lookahead, old.path, old.schema
        )
        config = Config.load(config, legacy=recomputable(old.path))
        self._keyer = Keyer(config, ProducerRunner(engine.producers))
        self._schema = Chained(config, Hasher(config))
        self._overriding = None if type(engine).keys is KeyEngine.keys else engine
        self._guard = self._keyer.new_guard()
        self._legacy_keeps_tail = config.partial_chunks and old.path != "mp"
        # A short tail is easy to guess, so it gets an id only where a stored name shows it too.
        keys_tail = config.partial_chunks and not config.lookahead
        self._keeps_tail = keys_tail or self._legacy_keeps_tail
        self._plugins = [each for each in engine.producers if each.name not in BUILT_IN]
        self._known: dict[object, _Identity] = {}

    def of(self, request: Request) -> Footprint:
        """Raises a `RequestError` if schema 2 refuses the request."""
        identity = self._identity(request)
        settings = self.settings
        packed = request.packed_tokens
        token_count = len(packed) // TOKEN_BYTES
        tokens = self._chain(packed)
        legacy_chunks = token_count // settings.chunk_size
        if identity.legacy_suffix is None:
            legacy_chunks = 0
        elif self._legacy_keeps_tail:
            legacy_chunks = len(tokens) // ID_BYTES
        footprint = Footprint(
            settings,
            token_count,
            self._keys(request, identity),
            tokens,
            legacy_chunks,
            tenant=identity.scope.tenant,
            legacy_suffix=identity.legacy_suffix or b"",
            ahead=self._ahead(packed, tokens) if settings.lookahead else b"",
            facts=identity.facts,
            plugins=identity.plugins,
            lost=identity.lost,
        )
        return self._with_media(footprint, request) if request.mm else footprint

    def _identity(self, request: Request) -> _Identity:
        """Traffic has few LoRAs, salts and tags, and built-in producers read nothing else."""
        has_more = request.mm or request.extra or request.request_configs or request.prompt_embeds
        if has_more or self._plugins:
            return self._admit(request)
        # As pairs in their own order, which is that of a legacy name.
        tags = values.encode(list(request.tags.items())) if request.tags else None
        key = request.lora, request.cache_salt, tags
        identity = self._known.get(key)
        if identity is None:
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            identity = self._known[key] = self._admit(request)
        elif self._guard is not None:
            self._guard.check(request.packed_tokens)
        return identity

    def _admit(self, request: Request) -> _Identity:
        keyer = self._keyer
        extras = keyer.admit(request)
        of_plugins = [extra for extra in extras if extra.producer not in BUILT_IN]
        uses = [use_of(plugin, request, of_plugins) for plugin in self._plugins]
        return _Identity(
            keyer.scope_for(request),
            self._schema.bind(extras),
            self._legacy_suffix(request),
            facts_of(request, of_plugins),
            tuple(use for use in uses if use is not None),
            lost_by_legacy_key(keyer.config, request, of_plugins),
        )

    def _legacy_suffix(self, request: Request) -> bytes | None:
        try:
            suffix = self._keyer.legacy.scope(request).suffix
        except RequestError:
            return None
        return digest_of("suffix", suffix) if suffix else b""

    def _keys(self, request: Request, identity: _Identity) -> bytes:
        schema = self._schema
        packed = request.packed_tokens
        if self._overriding is not None:
            digests = self._overriding.keys(request).digests
        else:
            digests = schema.hash_from(0, schema.hasher.root, packed, identity.bound)
            if self._keeps_tail:
                digests = schema.finish(identity.scope, packed, identity.bound, digests).digests
        return digests if schema.hasher.digest_size == ID_BYTES else _halved(digests)

    def _with_media(self, footprint: Footprint, request: Request) -> Footprint:
        rewrite = PlaceholderSubstitution.rewrite
        lost = lost_media(request, self.settings.legacy_schema)
        return replace(
            footprint,
            substituted=(self._chain(rewrite(request, 0)), self._chain(rewrite(request, 1))),
            overlap=_overlap_start(request),
            lost_media_at=None if lost is None else lost.position,
        )

    def _chain(self, packed: bytes) -> bytes:
        size = self.settings.chunk_size
        count, rest = divmod(len(packed) // TOKEN_BYTES, size)
        chain = _SHA256.chain(ROOT, packed, 0, size, size, count, ()) if count else b""
        if rest and self._keeps_tail:
            parent = chain[-len(ROOT) :] or ROOT
            chain += _SHA256.chain(parent, packed, count * size, rest, rest, 1, ())
        return _halved(chain)

    def _ahead(self, packed: bytes, tokens: bytes) -> bytes:
        size = self.settings.chunk_size * TOKEN_BYTES
        reach = self.settings.lookahead * TOKEN_BYTES
        ids = []
        for chunk in range(len(tokens) // ID_BYTES):
            # With the chunk's own tokens, since the few that follow it could be guessed.
            window = packed[chunk * size : (chunk + 1) * size + reach]
            ids.append(sha256(ROOT + window).digest()[:ID_BYTES])
        return b"".join(ids)


def _halved(digests: bytes) -> bytes:
    """Every other byte, which cuts a whole chain short in one step."""
    return digests[::2]


def _overlap_start(request: Request) -> int | None:
    in_order = sorted(request.mm, key=lambda item: item.offset)
    return next((a.offset for a, b in pairwise(in_order) if b.offset < a.end), None)
