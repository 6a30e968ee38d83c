"""Spells a key so that a storage backend takes it, and keeps the ranks' shares apart.

A key's text serves wherever it fits. Elsewhere its SHA-256 does, which has the form of SGLang's own
names. Backends are told apart by their classes' names, since most cannot be imported without their
libraries.
"""

import hashlib
import math
from collections.abc import Iterable
from typing import Any

_FILE_NAME_BYTES = 255
_OBJECT_NAME_BYTES = 1024
# fast_file first writes to NAME.tmp.PID.THREAD.UUID. Every replica must choose the same spelling,
# so this is the longest.
_TEMPORARY_SUFFIX = f".tmp.{2**22}.{2**47}.{'0' * 32}"
# The others add a rank's number to a name, but not how many ranks there are.
_NAME_THEIR_SHARE = {
    *("EICStorage", "HiCacheFile", "HiCacheNixl", "KVCRStore", "SeaweedFSStore"),
    "TensorcastStore",
}


class BackendNames:
    """`config` is the backend's `HiCacheStorageConfig`."""

    def __init__(self, backend: Any, config: Any) -> None:
        self._backend = backend
        self._config = config
        self._classes = {each.__name__ for each in type(backend).__mro__}

    def __call__(self, texts: Iterable[str]) -> list[str]:
        # A draft's pools are registered after the backend is in place.
        pools = list(getattr(self._backend, "registered_pools", ()))
        share = self._share(pools)
        room = self._room(pools)
        names = (text + share for text in texts)
        return [name if len(name) <= room else _short(name) for name in names]

    def _share(self, pools: list[str]) -> str:
        config = self._config
        has_grid = config.unified_suffixes is not None or config.unified_pool_plans is not None
        if has_grid or not self._classes.isdisjoint(_NAME_THEIR_SHARE):
            return ""
        tensor_shares = config.tp_size
        if config.should_split_heads:
            tensor_shares = config.tp_lcm_size
        elif config.is_rank_replicated and "mamba" not in pools:
            tensor_shares = 1
        shares = {"tp": tensor_shares, "cp": config.attn_cp_size}
        return "".join(f".{kind}{count}" for kind, count in shares.items() if count > 1)

    def _room(self, pools: list[str]) -> float:
        """The length of the longest name that the backend can store."""
        if "KVCRStore" in self._classes:
            return 0  # it takes only 64 hex digits
        if "HiCacheFile" in self._classes:
            limit = _FILE_NAME_BYTES
            suffixes = self._file_suffixes(pools)
        elif "HiCacheNixl" in self._classes:
            limit = _FILE_NAME_BYTES if self._backend.file_manager else _OBJECT_NAME_BYTES
            suffixes = self._nixl_suffixes(pools)
        else:
            return math.inf
        # Ranks that share files must agree, though their numbers differ in length.
        further_digits = len(str(self._config.tp_size - 1)) - len(str(self._config.tp_rank))
        is_ranked = not self._config.is_rank_replicated or "mamba" in pools
        longest = max(len(suffix.encode()) for suffix in suffixes)
        return limit - longest - (further_digits if is_ranked else 0)

    def _file_suffixes(self, pools: list[str]) -> list[str]:
        ending = ".bin" + (_TEMPORARY_SUFFIX if "HiCacheFastFile" in self._classes else "")
        return [
            suffix + ending
            for pool in (None, *pools)
            for suffix in self._backend._get_component_keys("", pool)
        ]

    def _nixl_suffixes(self, pools: list[str]) -> list[str]:
        backend = self._backend
        suffixes: list[str] = backend._get_component_keys([""])
        if backend.is_zero_copy:
            suffixes = backend._get_key_list_from_meta([""])
        for pool in pools:
            if pool != "kv":
                parts = backend._get_hybrid_key_multiplier(pool, backend.registered_pools[pool])
                suffixes += backend._get_hybrid_component_keys([""], pool, parts)
        return suffixes


def _short(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()
