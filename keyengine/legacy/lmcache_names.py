"""LMCache's key strings: how they are spelled, and how they are read back."""

import re
from contextlib import suppress
from functools import lru_cache
from operator import index
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import replace

from keyengine.config import Config
from keyengine.errors import KeyFormatError, quote
from keyengine.key import MAX_SHARD_NUMBER

_DTYPE_SPELLINGS = {"float16": "half", "float32": "float", "float64": "double"}
_DTYPES = r"half|bfloat16|float|double|u?int8|int16|int32|int64|bool|fp8_e[0-9a-z]+"
_DECIMAL = "0|[1-9][0-9]{0,4}"
NUMBER_HASH = "0|-?[1-9a-f][0-9a-f]{0,63}"
_MP = re.compile(
    r"([^@]++)@([0-9a-f]{4})\2@(0|[1-9a-f][0-9a-f]{0,3})@((?:[0-9a-f]{2}){8,32})"
    r"(?:@([^@/\\\0\ud800-\udfff]{1,128}))?"
)
_IN_PROCESS = re.compile(
    rf"([^@]+(?:@[^@]*)*?)@({_DECIMAL})@({_DECIMAL})@({NUMBER_HASH})@({_DTYPES})"
    rf"(?:@({_DECIMAL}))?(@[^@]*%.*)?",
    re.DOTALL,
)


def dtype_spelling(canonical: str) -> str:
    """LMCache's name of a dtype. Formats narrower than a byte are stored in bytes."""
    if canonical.startswith("float4"):
        return "uint8"
    return _DTYPE_SPELLINGS.get(canonical, canonical.replace("float8_", "fp8_"))


class LMCacheScope(Struct, frozen=True, cache_hash=True):
    """All of an LMCache key but its hash. `dtype` is None on the MP path, which has none."""

    model: str
    world_size: int
    worker_id: int
    dtype: str | None = None
    layer: int | None = None
    group: int = 0
    suffix: str = ""  # "@name%value..." in-process, "@salt" on the MP path

    @classmethod
    def of_legacy(cls, config: Config) -> Self:
        """The scope in which the old deployment stored a request without tags or salt."""
        old = config.legacy
        dtype = None if old.path == "mp" else dtype_spelling(old.dtype or config.kv_dtype)
        return cls(old.model or config.model, *config.stored_ranks, dtype)

    @property
    def is_mp(self) -> bool:
        return self.dtype is None

    @property
    def salt(self) -> str:
        """Empty if there is none, as on the whole in-process path."""
        return self.suffix.removeprefix("@") if self.is_mp else ""

    @property
    def tags(self) -> dict[str, str]:
        """Empty on the MP path, which has none."""
        if self.is_mp or not self.suffix:
            return {}
        pairs = [tag.partition("%") for tag in self.suffix.removeprefix("@").split("@")]
        return {name: value for name, _, value in pairs}

    def for_shard(
        self, worker_id: int | None = None, layer: int | None = None, group: int | None = None
    ) -> Self:
        worker_id = _shard_number("worker_id", worker_id)
        layer = _shard_number("layer", layer)
        group = _shard_number("group", group)
        if worker_id is not None and not 0 <= worker_id < self.world_size:
            raise KeyFormatError(f"worker_id is {worker_id}; world_size is {self.world_size}")
        if (self.is_mp and layer is not None) or (not self.is_mp and group):
            raise KeyFormatError("LMCache names layers only in-process, and KV groups only on MP")
        shard = {"worker_id": worker_id, "layer": layer, "group": group}
        return replace(self, **{name: part for name, part in shard.items() if part is not None})

    def spell(self, chunk_hash: int | bytes) -> str:
        if isinstance(chunk_hash, bytes):
            world = self.world_size
            worker = self.worker_id
            rank = world << 24 | worker << 16 | world << 8 | worker
            return f"{self.model}@{rank:08x}@{self.group:x}@{chunk_hash.hex()}{self.suffix}"
        layer = "" if self.layer is None else f"@{self.layer}"
        return (
            f"{self.model}@{self.world_size}@{self.worker_id}@{chunk_hash:x}@{self.dtype}"
            f"{layer}{self.suffix}"
        )


def _shard_number(name: str, value: Any) -> int | None:
    if value is None:
        return None
    with suppress(TypeError, RuntimeError):
        if not isinstance(value, bool) and 0 <= (number := index(value)) <= MAX_SHARD_NUMBER:
            return number
    raise KeyFormatError(f"{name} is {quote(value)}; pass an integer from 0 to {MAX_SHARD_NUMBER}")


def through_file_name(text: str) -> str:
    """`text` as it reads back from a file name, in which LMCache spells "/" as "-SEP-"."""
    return text.replace("/", "-SEP-").replace("-SEP-", "/")


def is_mp_name(text: str) -> bool:
    return _MP.fullmatch(text) is not None


def parse(text: str) -> tuple[LMCacheScope, int | bytes] | None:
    """The scope and hash of an LMCache key string, or None if it is not one."""
    if match := _MP.fullmatch(text):
        return _mp_scope(*match.group(1, 2, 3, 5)), bytes.fromhex(match[4])
    if match := _IN_PROCESS.fullmatch(text):
        return _in_process_scope(*match.group(1, 2, 3, 5, 6, 7)), int(match[4], 16)
    return None


# A store holds millions of names, in few scopes.
@lru_cache(maxsize=4096)
def _mp_scope(model: str, rank: str, group: str, salt: str | None) -> LMCacheScope:
    world_size, worker_id = bytes.fromhex(rank)
    suffix = f"@{salt}" if salt else ""
    return LMCacheScope(model, world_size, worker_id, None, None, int(group, 16), suffix)


@lru_cache(maxsize=4096)
def _in_process_scope(
    model: str, world: str, worker: str, dtype: str, layer: str | None, tags: str | None
) -> LMCacheScope:
    layer_id = None if layer is None else int(layer)
    return LMCacheScope(model, int(world), int(worker), dtype, layer_id, 0, tags or "")
