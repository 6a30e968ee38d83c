"""Makes the keys-only record of a request."""

from bisect import bisect_left
from typing import Literal

from keyengine.config import Config
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError, IdentityError, RequestError
from keyengine.key import Keys, tenant_handle
from keyengine.legacy.keys import LegacyKeys
from keyengine.legacy.lmcache_hash import check_recomputable
from keyengine.legacy.lmcache_names import through_file_name
from keyengine.legacy.losses import LostMedia, lost_media
from keyengine.logs.footprint import Footprinter, recomputable
from keyengine.logs.keyed import Keyed, Legacy, Substitution, hidden_suffix, profile_id
from keyengine.request import Request

# How stores spell a "/" in a name.
_FLATTENINGS = ("-", "_", "-SEP-")


def check_keyable(config: Config) -> None:
    if config.separator:
        raise ConfigError(
            "a keys-only log holds chained keys only; remove 'separator', or log whole requests"
        )


class RecordKeyer:
    def __init__(self, engine: KeyEngine) -> None:
        check_keyable(engine.config)
        self._engine = _with_recomputable_profile(engine)
        self._profile = profile_id(self._engine.config)
        self._footprinter = Footprinter(engine)

    def keyed(self, request: Request) -> Keyed:
        engine = self._engine
        config = engine.config
        size = config.chunk_size
        length = len(request.tokens)
        if not config.partial_chunks:
            length -= length % size
        footprint = refusal = None
        keys: Keys | None
        try:
            if request.prompt_embeds is not None:
                raise IdentityError("a log holds no embeddings", reason="prompt_embeds")
            keys = engine.keys(request)
            footprint = self._footprinter.of(request)
        except RequestError as error:
            refusal = error.reason
            keys = None if request.prompt_embeds else _keys_of_prefix(engine, request)
        try:
            lost = engine.lost_by_legacy_key(request)
        except RequestError as error:
            lost = error.reason
        return Keyed(
            chunk_size=size,
            length=length,
            digests=[key.digest for key in keys or ()],
            footprint=footprint,
            legacy=self._legacy(request),
            tenant=tenant_handle(request.cache_salt),
            refusal=refusal,
            lost=lost,
            lost_media=_lost_media(request),
            lora_has_no_digest=request.lora is not None and request.lora.digest is None,
            has_media=bool(request.mm),
        )

    def _legacy(self, request: Request) -> Legacy | None:
        engine = self._engine
        try:
            chains: dict[Substitution, LegacyKeys] = {"1": engine.legacy_keys(request, 1)}
            if request.mm:
                chains["0"] = engine.legacy_keys(request, 0)
                chains["none"] = engine.legacy_keys(request.replace(mm=()))
        except RequestError:
            return None
        scope = chains["1"].scope
        suffix = scope.suffix
        flattened = {spelling: suffix.replace("/", spelling) for spelling in _FLATTENINGS}
        flattened["/"] = through_file_name(suffix)
        return Legacy(
            self._profile,
            {name: _spelled(chain) for name, chain in chains.items()},
            scope.is_mp,
            hidden_suffix(suffix),
            {name: hidden_suffix(text) for name, text in flattened.items() if text != suffix},
        )


def _keys_of_prefix(engine: KeyEngine, request: Request) -> Keys | None:
    """The schema 2 keys of the longest run of whole chunks that is not refused."""

    def attempt(cut: int) -> Keys | None:
        media = [item for item in request.mm if item.offset < cut]
        try:
            return engine.keys(request.replace(tokens=request.tokens[:cut], mm=media))
        except RequestError:
            return None

    cuts = range(engine.config.chunk_size, len(request.tokens), engine.config.chunk_size)
    accepted = bisect_left(cuts, True, key=lambda cut: attempt(cut) is None)
    return attempt(cuts[accepted - 1]) if accepted else None


def _with_recomputable_profile(engine: KeyEngine) -> KeyEngine:
    """An audit can use any hash. A migration refuses this one, as it does the configured one."""
    try:
        check_recomputable(engine.config.legacy)
    except ConfigError:
        return engine.derive(legacy=recomputable(engine.config.legacy.path))
    return engine


def _spelled(chain: LegacyKeys) -> list[str]:
    return [each.hex() if isinstance(each, bytes) else f"{each:x}" for each in chain.hashes]


def _lost_media(request: Request) -> dict[Literal["0", "1"], LostMedia]:
    schemas: tuple[Literal["0", "1"], ...] = ("0", "1")
    return {schema: lost for schema in schemas if (lost := lost_media(request, int(schema)))}
