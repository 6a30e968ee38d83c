"""A keys-only record: what an audit and a migration need of a request, without the request."""

from functools import lru_cache
from hashlib import sha256
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from keyengine.config import Config
from keyengine.engine import KeyEngine
from keyengine.errors import LogError
from keyengine.key import Keys
from keyengine.legacy.keys import LegacyKeys
from keyengine.legacy.lmcache_hash import ChunkHash
from keyengine.legacy.lmcache_names import LMCacheScope
from keyengine.legacy.losses import LostMedia
from keyengine.logs.footprint import Footprint
from keyengine.request import values
from keyengine.request.limits import MAX_TOKENS

# Under schema 1, under schema 0, and on the paths that substitute nothing for media.
Substitution = Literal["1", "0", "none"]


@lru_cache(maxsize=4096)
def hidden_suffix(suffix: str) -> str:
    """The one-way form of a legacy name's tags or salt, which the name holds in clear."""
    if not suffix:
        return ""
    preimage = b"keyengine/log/suffix" + suffix.encode(errors="surrogatepass")
    return "@" + sha256(preimage).hexdigest()[:32]


def profile_id(config: Config) -> str:
    """Names the settings that decide a request's legacy hashes."""
    old = config.legacy
    uses_seed = old.vllm and old.algorithm != "blake3"
    hashing = [old.algorithm, old.pythonhashseed] if uses_seed else old.algorithm == "blake3"
    keys_tail = config.partial_chunks and old.path != "mp"
    return sha256(values.encode([old.path, hashing, config.chunk_size, keys_tail])).hexdigest()[:16]


class Legacy(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The entries that stock LMCache addresses for the request."""

    profile: str
    # Each chunk's hash as a stored name spells it. Text has only "1", since the others are equal.
    hashes: dict[Substitution, list[str]]
    is_mp: bool = False
    suffix: str = ""  # see `hidden_suffix`
    # The suffix, hidden too, in a store that spells "/" as the key; "/" is for "-SEP-" read back.
    flattened: dict[str, str] = {}

    def chunk_hashes(self, substitution: Substitution) -> list[ChunkHash]:
        texts = self.hashes.get(substitution, self.hashes["1"])
        return [bytes.fromhex(text) if self.is_mp else int(text, 16) for text in texts]


class Keyed(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    chunk_size: Annotated[int, Meta(ge=1)]
    length: Annotated[int, Meta(ge=0, le=MAX_TOKENS)]  # the tokens in chunks that have a key
    digests: list[bytes]  # of schema 2, for the longest prefix that is not refused
    footprint: Footprint | None = None  # for an audit; None if there is a `refusal`
    legacy: Legacy | None = None  # None if LMCache rejects the request
    tenant: Annotated[str, Meta(pattern=r"^[0-9a-f]{24}\Z")] | None = None
    refusal: str | None = None  # why the whole request has no schema 2 keys
    lost: str | None = None  # as `KeyEngine.lost_by_legacy_key` answered
    lost_media: dict[Literal["0", "1"], LostMedia] = {}  # by schema
    lora_has_no_digest: bool = False
    has_media: bool = False

    def __post_init__(self) -> None:
        chunks = -(-self.length // self.chunk_size)
        if (self.footprint is None) == (self.refusal is None):
            raise ValueError("it needs either a footprint or a refusal")
        if len(self.digests) > chunks:
            raise ValueError(f"the digests do not fit {chunks} chunks")
        if set(map(len, self.digests)) not in (set(), {16}, {32}):
            raise ValueError("a digest has neither 16 bytes nor 32")
        if self.legacy is None:
            return
        if "1" not in self.legacy.hashes:
            raise ValueError("the legacy hashes of schema 1 are missing")
        for substitution in self.legacy.hashes:
            if len(self.legacy.chunk_hashes(substitution)) > chunks:
                raise ValueError(f"the legacy hashes do not fit {chunks} chunks")

    def keys(self, engine: KeyEngine, limit: int | None = None) -> Keys:
        """The schema 2 keys that end within `limit` tokens. Check the entry's namespace first."""
        spans = self._spans(len(self.digests))
        if limit is not None:
            spans = [(start, end) for start, end in spans if end <= limit]
        digests = self.digests[: len(spans)]
        size = len(digests[0]) if digests else sha256().digest_size
        end = spans[-1][1] if spans else 0
        scope = replace(engine.scope, tenant=self.tenant)
        return Keys(scope, size, b"".join(digests), b"", spans, end)

    def legacy_keys(
        self, engine: KeyEngine, substitution: Substitution | None = None
    ) -> LegacyKeys | None:
        """As `KeyEngine.legacy_keys`, but with no tokens and with the scope's suffix hidden."""
        if self.legacy is None:
            return None
        config = engine.config
        if self.legacy.profile != profile_id(config):
            raise LogError(
                "the record holds keys only, and its node had another chunk size or [legacy] "
                "profile than this config; use the config that keyengine.write_config wrote there",
                reason="other_profile",
            )
        chosen = substitution or ("1" if config.legacy.schema else "0")
        hashes = self.legacy.chunk_hashes(chosen)
        scope = replace(LMCacheScope.of_legacy(config), suffix=self.legacy.suffix)
        return LegacyKeys(int(chosen != "0"), scope, hashes, self._spans(len(hashes)), b"")

    def _spans(self, count: int) -> list[tuple[int, int]]:
        size = self.chunk_size
        return [(start, min(start + size, self.length)) for start in range(0, count * size, size)]
