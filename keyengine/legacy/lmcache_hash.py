"""LMCache's chunk hashes, for each algorithm, with neither LMCache nor vLLM installed."""

import hashlib
import pickle
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

import xxhash

from keyengine.config import LegacyConfig
from keyengine.errors import ConfigError
from keyengine.kernel import PACKS_IN_C, native
from keyengine.legacy.cpython_hash import text_hash, tuple_hash
from keyengine.request.tokens import TOKEN_BYTES, unpack

ChunkHash: TypeAlias = int | bytes  # an int in-process, bytes on the MP path

_UNSET_SEED = "vllm-none-hash"


class ChunkHasher(NamedTuple):
    root: ChunkHash
    step: Callable[[Any, bytes], ChunkHash]  # (parent, packed tokens)

    def chain(self, parent: Any, packed: bytes, chunk_size: int, count: int) -> list[ChunkHash]:
        """The hashes of the first `count` chunks of `packed`."""
        step = self.step
        if PACKS_IN_C and step is native.tuple_step:
            return cast(list[ChunkHash], native.tuple_chain(parent, packed, chunk_size, count))
        size = chunk_size * TOKEN_BYTES
        hashes = []
        for at in range(0, count * size, size):
            parent = step(parent, packed[at : at + size])
            hashes.append(parent)
        return hashes


def chunk_hasher(profile: LegacyConfig) -> ChunkHasher:
    """The hash of the deployment that `profile` describes, unless it cannot be recomputed."""
    if profile.algorithm == "blake3":
        return _blake3()
    # Without vLLM, LMCache falls back to hash() whatever was configured.
    is_builtin = profile.algorithm == "builtin" or not profile.vllm
    if profile.path == "mp":
        if is_builtin:
            raise _random("an MP server hashes None with hash(), which differs between processes")
        digest = _vllm_digest(profile)
        return ChunkHasher(
            digest(_seed_text(profile)),
            lambda parent, chunk: digest((parent, tuple(unpack(chunk)), None)),
        )
    if is_builtin and PACKS_IN_C:
        return ChunkHasher(_builtin_root(profile), native.tuple_step)
    if is_builtin:
        return ChunkHasher(
            _builtin_root(profile),
            lambda parent, chunk: tuple_hash((parent, tuple(unpack(chunk)), ())),
        )
    digest = _vllm_digest(profile)
    return ChunkHasher(
        int.from_bytes(digest(_seed_text(profile))[:8]),
        lambda parent, chunk: int.from_bytes(digest((parent, tuple(unpack(chunk)), ()))[:8]),
    )


def check_recomputable(profile: LegacyConfig) -> None:
    chunk_hasher(profile)


def _blake3() -> ChunkHasher:
    from blake3 import blake3

    def step(parent: bytes, chunk: bytes) -> bytes:
        big_endian = array("I", chunk)
        big_endian.byteswap()
        return blake3(parent + big_endian.tobytes()).digest()

    return ChunkHasher(blake3(bytes(12)).digest(), step)


def _vllm_digest(profile: LegacyConfig) -> Callable[[object], bytes]:
    import cbor2

    algorithm = str(profile.algorithm)
    serialise: Callable[[object], bytes] = (
        partial(cbor2.dumps, canonical=True)
        if "cbor" in algorithm
        else partial(pickle.dumps, protocol=5)
    )
    if algorithm.startswith("xxhash"):
        return lambda value: xxhash.xxh3_128_digest(serialise(value))
    return lambda value: hashlib.sha256(serialise(value)).digest()


def _seed_text(profile: LegacyConfig) -> str:
    if profile.pythonhashseed is not None:
        return str(profile.pythonhashseed)
    if str(profile.algorithm).startswith("xxhash"):
        raise _random(f"{profile.algorithm} with PYTHONHASHSEED unset has a random root")
    return _UNSET_SEED


def _builtin_root(profile: LegacyConfig) -> int:
    if not profile.vllm:
        return 0
    if profile.pythonhashseed in (None, "random"):
        raise _random("builtin with vLLM and PYTHONHASHSEED unset has a random root")
    seed = str(profile.pythonhashseed)
    return text_hash(seed, int(seed))


def _random(cause: str) -> ConfigError:
    return ConfigError(
        f"the keys of this [legacy] profile cannot be recomputed: {cause}, so they are random for "
        "each process. Check legacy.algorithm, legacy.vllm and legacy.pythonhashseed; if they are "
        "right, no other process could read those entries, and phase 'native' loses nothing",
        reason="random_root",
    )
