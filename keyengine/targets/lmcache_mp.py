"""The target "lmcache-mp": the name that a stock MP server gives to our carrier tokens."""

from array import array
from collections.abc import Callable
from functools import singledispatch
from typing import NamedTuple, cast

from keyengine._util.digests import repeat_each
from keyengine.config import Config, LegacyConfig
from keyengine.errors import ConfigError, KeyFormatError
from keyengine.key import ABSENT, SCHEMA, KeyChain, Keys, Scope
from keyengine.legacy.keys import LegacyKeys
from keyengine.legacy.lmcache_hash import chunk_hasher
from keyengine.legacy.lmcache_names import LMCacheScope
from keyengine.request.tokens import TOKEN_BYTES
from keyengine.targets.base import Target


class MPTarget(Target):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        server = config.legacy if config.legacy.path == "mp" else LegacyConfig(path="mp")
        self._server_hasher = chunk_hasher(server)
        self._is_blake3 = server.algorithm == "blake3"

    def hashes(self, keys: Keys) -> list[bytes]:
        if self._is_blake3:
            return self._blake3_hashes(keys)
        size = self._config.chunk_size
        hasher = self._server_hasher
        hashes = hasher.chain(hasher.root, carrier_tokens(keys, size), size, len(keys))
        assert all(isinstance(each, bytes) for each in hashes)
        return cast(list[bytes], hashes)

    def _blake3_hashes(self, keys: Keys) -> list[bytes]:
        """The server reads tokens as big-endian. Turning the digests spares turning each chunk."""
        from blake3 import blake3

        words = array("I", keys.digests)
        words.byteswap()
        size = self._config.chunk_size * TOKEN_BYTES
        tokens = _repeated(words.tobytes(), len(keys), size)
        parent = self._server_hasher.root
        assert isinstance(parent, bytes)
        hashes = []
        for at in range(0, len(tokens), size):
            parent = blake3(parent + tokens[at : at + size]).digest()
            hashes.append(parent)
        return hashes

    def speller(self, scope: Scope) -> Callable[[bytes], str]:
        ours = LMCacheScope(
            model_name(scope),
            scope.world_size,
            scope.worker_id,
            group=scope.group,
            suffix=f"@{scope.tenant}" if scope.tenant else "",
        )
        return ours.spell


def model_name(scope: Scope) -> str:
    """What the server is told the model is.

    It knows only the model names that its workers registered, so the tenant travels as the salt.
    """
    if scope.layer is not None:
        raise KeyFormatError(
            f"the keys name layer {scope.layer}, but an LMCache MP server stores a chunk with all "
            "its layers; leave the layer out, or choose another target"
        )
    return f"ke{SCHEMA}.{scope.namespace}.{ABSENT}.{scope.layout or ABSENT}"


def carrier_tokens(keys: Keys, chunk_size: int) -> bytes:
    """Packed tokens in which each chunk repeats its own digest, for a server that hashes tokens."""
    return _repeated(keys.digests, len(keys), chunk_size * TOKEN_BYTES)


def _repeated(digests: bytes, count: int, size: int) -> bytes:
    return repeat_each(digests, len(digests) // count, size) if count else b""


class MPAddress(NamedTuple):
    """What the server is told in place of the model, the salt and the prompt."""

    model: str
    salt: str
    packed_tokens: bytes


@singledispatch
def address_of(chain: KeyChain, chunk_size: int) -> MPAddress:
    raise ConfigError(f"the keys are of type {type(chain).__name__}; pass a chain of a Plan")


@address_of.register
def _address_of_keys(chain: Keys, chunk_size: int) -> MPAddress:
    scope = chain.scope
    return MPAddress(model_name(scope), scope.tenant or "", carrier_tokens(chain, chunk_size))


@address_of.register
def _address_of_legacy_keys(chain: LegacyKeys, chunk_size: int) -> MPAddress:
    return MPAddress(chain.scope.model, chain.scope.salt, chain.packed_tokens)
