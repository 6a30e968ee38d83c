"""When a log matches nothing in a store, finds the LMCache settings under which it would."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import tomli_w

from keyengine.config import VLLM_ALGORITHMS, Config, LegacyConfig
from keyengine.errors import ConfigError
from keyengine.legacy.lmcache_hash import ChunkHash, chunk_hasher
from keyengine.legacy.lmcache_names import LMCacheScope
from keyengine.producers.placeholder_substitution import PlaceholderSubstitution
from keyengine.request import Request
from keyengine.request.tokens import TOKEN_BYTES
from keyengine.stores import Store

_SAMPLE_SIZE = 128
_CHUNK_SIZES = (8, 16, 32, 64, 128, 256, 512, 1024)
_COMMON_SEEDS = ("0", None, "1", "42", "123")


class ProfileFinder:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._chunk_sizes = sorted({config.chunk_size, *_CHUNK_SIZES})
        self._sample: list[Request] = []
        self._seen = 0
        self._every = 1

    def sample(self, request: Request) -> None:
        """Keep requests spread over the whole log, since the oldest may have been evicted."""
        if self._seen % self._every == 0:
            longest = self._chunk_sizes[-1]
            head = request.packed_tokens[: longest * TOKEN_BYTES]
            media = [item for item in request.mm if item.offset < longest]
            self._sample.append(Request.from_packed(head, mm=media))
            if len(self._sample) == 2 * _SAMPLE_SIZE:
                self._sample = self._sample[::2]
                self._every = 2 * self._every
        self._seen += 1

    def advice(self, store: Store) -> list[str]:
        if not self._sample:
            return []
        candidates = self._first_hashes()
        matches = Counter(
            (candidates[name.hash], name.scope.model, name.scope.dtype, name.scope.world_size)
            for _, name in store.scan()
            if name is not None and isinstance(name.scope, LMCacheScope) and name.hash in candidates
        )
        notes = ["The log matches nothing in the store: the legacy profile is probably wrong."]
        for (settings, model, dtype, world_size), count in matches.most_common(3):
            prefix = ""
            if dtype is None:  # on the MP path, "@" can only follow a Valkey key_prefix
                prefix, _, model = model.rpartition("@")
            found = {"legacy.model": model, "legacy.dtype": dtype, "world_size": world_size}
            in_url = f", and ?key_prefix={prefix} in the store's URL" if prefix else ""
            notes.append(f"{count:,} entries match with {settings}, {_as_toml(found)}{in_url}.")
        if not matches:
            notes.append(
                "None of the known profiles matches either. Check PYTHONHASHSEED, and that the log "
                "comes from the deployment that wrote this store."
            )
        return notes

    def _first_hashes(self) -> dict[ChunkHash, str]:
        heads = {PlaceholderSubstitution.rewrite(request, 1) for request in self._sample}
        hashes = {}
        for profile in self._profiles():
            try:
                root, step = chunk_hasher(LegacyConfig(**profile))
            except ConfigError:
                continue  # a random root
            named = {f"legacy.{name}": value for name, value in profile.items()}
            for size in self._chunk_sizes:
                settings = _as_toml(named | {"chunk_size": size})
                if profile.get("pythonhashseed", "") is None:
                    settings += ", no legacy.pythonhashseed"
                for head in heads:
                    if len(head) >= size * TOKEN_BYTES:
                        hashes[step(root, head[: size * TOKEN_BYTES])] = settings
        return hashes

    def _profiles(self) -> Iterator[dict[str, Any]]:
        yield {"path": "inprocess", "vllm": False}
        yield {"path": "mp", "algorithm": "blake3"}
        algorithms = [name for name in ("builtin", *VLLM_ALGORITHMS) if not name.endswith("64bit")]
        for seed in {self._config.legacy.pythonhashseed, *_COMMON_SEEDS}:
            for path in ("inprocess", "mp"):
                for algorithm in algorithms:
                    yield {
                        "path": path,
                        "algorithm": algorithm,
                        "vllm": True,
                        "pythonhashseed": seed,
                    }


def _as_toml(settings: dict[str, Any]) -> str:
    """The settings on one line, each as a config file would state it."""
    stated = {name: value for name, value in settings.items() if value is not None}
    return ", ".join(_assignment(name, value) for name, value in stated.items())


def _assignment(dotted_name: str, value: object) -> str:
    # The library would quote a whole dotted name, which makes it one key.
    table, dot, name = dotted_name.rpartition(".")
    return table + dot + tomli_w.dumps({name: value}).strip()
