"""A token database for `LMCacheEngine` that names chunks by keys made elsewhere.

LMCache hands a database tokens and little else, and its layerwise calls drop `request_configs`.
So the keys ride on the token list itself. Only the lookup socket has no tokens; there they ride in
`request_configs`.
"""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from keyengine._util.dtypes import canonical_dtype
from keyengine.adapters.lmcache import stock, trials
from keyengine.adapters.lmcache.settings import keyed_settings
from keyengine.adapters.lmcache.uses import Part
from keyengine.config import Config
from keyengine.engine import KeyEngine
from keyengine.errors import ConfigError, IdentityError, RequestError
from keyengine.key import KeyChain
from keyengine.request import TAG_PREFIX, Request
from keyengine.targets.lmcache_inprocess import InProcessAddress, address_of

_logger = logging.getLogger("keyengine")
_LOOKUP_FIELD = "keyengine.chain"
CacheEngineKey: Any = stock.CacheEngineKey


# Released pickles of `KeyedTokens` know it by this name.
Chain = InProcessAddress


def for_lookup_socket(address: InProcessAddress) -> dict[str, str]:
    """As `request_configs`. The socket's own hash field holds only 64 bits."""
    return {_LOOKUP_FIELD: json.dumps(address)}


class KeyedTokens(list[int]):
    """Tokens with their keys. Pass them to `LMCacheEngine` wherever it takes tokens.

    A slice from the start keeps the keys of the chunks that it holds in full.
    """

    def __init__(self, tokens: Iterable[int], keys: KeyChain | InProcessAddress) -> None:
        super().__init__(tokens)
        self.chain = keys if isinstance(keys, InProcessAddress) else address_of(keys)

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        if not isinstance(index, slice):
            return part
        start, _, step = index.indices(len(self))
        return KeyedTokens(part, self.chain) if (start, step) == (0, 1) else part

    def copy(self) -> "KeyedTokens":
        return KeyedTokens(self, self.chain)


def blank_tokens(chain: InProcessAddress, count: int) -> KeyedTokens:
    """With the keys given, LMCache reads only the length of the tokens."""
    return KeyedTokens(bytes(count), chain)


class ChainDatabase(stock.TokenDatabase):
    """Hashes nothing, and so refuses whatever comes without keys."""

    def __init__(self, config: Any, metadata: Any) -> None:
        # The base constructor is not run: it would reseed vLLM's own block hashes.
        self.config = config
        self.metadata = metadata
        self.chunk_size = config.chunk_size
        self.save_only_first_rank = shares_one_copy(config, metadata)

    def process_tokens(
        self,
        tokens: Any = None,
        hashes: list[int] | None = None,
        offsets: list[int] | None = None,
        mask: Any = None,
        make_key: bool = True,
        request_configs: Mapping[str, Any] | None = None,
    ) -> Iterator[tuple[int, int, Any]]:
        options = dict(request_configs or {})
        if isinstance(tokens, KeyedTokens):
            chain = tokens.chain
            count = len(tokens)
        elif tokens is None and _LOOKUP_FIELD in options:
            chain = InProcessAddress(*json.loads(options.pop(_LOOKUP_FIELD)))
            count = sum(offsets or ())
        else:
            chain = self._key_plain_tokens(tokens, options)
            count = len(tokens)
        hidden = 0 if mask is None else int(mask.numel() - mask.sum())
        if hidden % self.chunk_size:
            raise RequestError(
                f"the mask hides {hidden} tokens; hide whole chunks of {self.chunk_size}"
            )
        # LMCache would print tags into the name. A schema 2 digest already holds them.
        options = {k: v for k, v in options.items() if not k.startswith(TAG_PREFIX)} | chain.tags
        metadata = self.metadata
        ranks = 1 if self.save_only_first_rank else metadata.world_size, metadata.worker_id
        for key, (start, end) in zip(chain.hashes, chain.spans, strict=True):
            if end > count:
                return
            if start >= hidden:
                if make_key:
                    key = CacheEngineKey(chain.model, *ranks, key, metadata.kv_dtype, options)
                yield start, end, key

    def _key_plain_tokens(self, tokens: Any, request_configs: dict[str, Any]) -> InProcessAddress:
        raise IdentityError(
            "LMCache was given hashes or tokens without their identity; pass KeyedTokens",
            reason="unkeyed_tokens",
        )


class KeyEngineTokenDatabase(ChainDatabase):
    """Give it to `LMCacheEngine`, with the engine's own `config` and `metadata`.

    `KeyedTokens` are stored under their keys. Plain tokens count as a request with no identity but
    the tags in `request_configs`. `try_lmcache` names a release that is newer than the tested ones.
    """

    def __init__(
        self, engine: KeyEngine, config: Any, metadata: Any, *, try_lmcache: str | None = None
    ) -> None:
        _admit_lmcache(engine.config, try_lmcache)
        refuse_blending(config)
        super().__init__(config, metadata)
        self._engine = engine
        ours = engine.config
        needed = settings_of(config, metadata) | {"separator": None}
        needed["kv_dtype"] = canonical_dtype(str(metadata.kv_dtype))
        for name, value in needed.items():
            if getattr(ours, name) != value:
                raise ConfigError(
                    f"the keyengine config has {name} = {getattr(ours, name)!r}, but this LMCache "
                    f"engine needs {value!r}; change one of them"
                )
        for name in keyed_settings(config):
            if name not in ours.namespace and name not in ours.layout:
                _logger.warning(
                    "%s changes the stored KV, and the keyengine config does not name it; add it "
                    "to [namespace], unless every engine on this store sets it alike",
                    name,
                )

    def _key_plain_tokens(self, tokens: Any, request_configs: dict[str, Any]) -> InProcessAddress:
        if tokens is None:
            return super()._key_plain_tokens(tokens, request_configs)
        plan = self._engine.plan(Request(tokens, request_configs=request_configs))
        return address_of(plan.writes[0]) if plan.writes else InProcessAddress("", [], [], {})


def _admit_lmcache(ours: Config, tried: str | None) -> None:
    release = trials.admit_release(Part.TOKEN_DATABASE, tried=tried, option="try_lmcache")
    entry = trials.RELEASE_ENTRY
    if not (release.is_tested or entry in ours.waive or ours.layout.get(entry) == release.name):
        raise ConfigError(
            f'LMCache {release.name} may store other bytes than the tested releases; add "{entry}" '
            f'= "{release.name}" to [layout] in the keyengine config, or add "{entry}" to waive',
            reason="lmcache_version",
        )


def settings_of(config: Any, metadata: Any) -> dict[str, Any]:
    """The keyengine settings under which `stored_names` are the names that this engine writes."""
    return {
        "target": "lmcache-inprocess",
        "chunk_size": config.chunk_size,
        "partial_chunks": bool(config.save_unfull_chunk),
        "kv_dtype": str(metadata.kv_dtype),
        "world_size": metadata.world_size,
        "mla": shares_one_copy(config, metadata),
        "layers": metadata.kv_shape[0] if config.use_layerwise else None,
    }


def shares_one_copy(config: Any, metadata: Any) -> bool:
    return bool(metadata.use_mla and config.get_extra_config_value("save_only_first_rank", True))


def refuse_blending(config: Any) -> None:
    if config.enable_blending:
        raise ConfigError(
            "LMCache's enable_blending is not supported: its blender stores and loads by tokens "
            "alone; turn it off",
            reason="lmcache_mode",
        )
