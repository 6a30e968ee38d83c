"""The pieces that both modes of schema 2 are made of. docs/spec.md defines these bytes."""

import hashlib
import io
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache

import xxhash

from keyengine.config import NAMESPACE_FIELDS, Config
from keyengine.kernel import SHA256_INDEX, native
from keyengine.request import values
from keyengine.request.extra_key import EncodedKey
from keyengine.request.tokens import TOKEN_BYTES, Packed

_ID_DIGITS = 16
_LIST_OF_FOUR = b"l" + struct.pack("<I", 4)
_closed_span = struct.Struct("<cqcq").pack
_open_span = struct.Struct("<cqc").pack


def _sha256(data: Packed | memoryview) -> bytes:
    return hashlib.sha256(data).digest()


class Hasher:
    """A namespace's root, and the step from one key to the next."""

    def __init__(self, config: Config) -> None:
        settings = {name: getattr(config, name) for name in NAMESPACE_FIELDS}
        head = ["keyengine/2/root", settings.pop("hash"), *settings.values()]
        preimage = values.encode(head) + values.encode(config.namespace)
        is_sha256 = config.hash == "sha256"
        self._hash: Callable[[Packed | memoryview], bytes] = (
            _sha256 if is_sha256 else xxhash.xxh3_128_digest
        )
        self._kernel = SHA256_INDEX if is_sha256 else None
        self.root = self._hash(preimage)
        self.digest_size = len(self.root)
        self.namespace_id = _sha256(preimage).hex()[:_ID_DIGITS]

    def chunks(
        self, packed: Packed, chunk_size: int, lookahead: int, extras: Sequence[EncodedKey]
    ) -> bytes:
        """The digests of all full chunks, from the root. `extras` is a list or a tuple."""
        if self._kernel is not None:
            return native.chunks(self._kernel, self.root, packed, chunk_size, lookahead, extras)
        return self._chunks_bound_in_python(packed, chunk_size, lookahead, extras)

    def _chunks_bound_in_python(
        self, packed: Packed, chunk_size: int, lookahead: int, extras: Sequence[EncodedKey]
    ) -> bytes:
        count = max(len(packed) // TOKEN_BYTES - lookahead, 0) // chunk_size
        if not count:
            return b""
        records: dict[int, list[bytes]] = {}
        for extra in extras:
            chunk = max(extra.start - lookahead, 0) // chunk_size
            if chunk < count:
                records.setdefault(chunk, []).append(record(extra, chunk * chunk_size))
        joined = tuple((chunk, b"".join(sorted(records[chunk]))) for chunk in sorted(records))
        return self.chain(self.root, packed, 0, chunk_size, chunk_size + lookahead, count, joined)

    def chain(
        self,
        parent: bytes,
        packed: Packed,
        start: int,
        stride: int,
        size: int,
        count: int,
        extras: tuple[tuple[int, bytes], ...],
    ) -> bytes:
        """Link `count` windows of `size` tokens, `stride` apart, each with its `extras` entry."""
        start = start * TOKEN_BYTES
        stride = stride * TOKEN_BYTES
        size = size * TOKEN_BYTES
        if self._kernel is not None:
            return native.chain(self._kernel, parent, packed, start, stride, size, count, extras)
        digest = self._hash
        by_window = dict(extras)
        digests = io.BytesIO()
        with memoryview(packed) as view:
            for window, at in enumerate(range(start, start + count * stride, stride)):
                parent = digest(parent + digest(view[at : at + size]) + by_window.get(window, b""))
                digests.write(parent)
        return digests.getvalue()


def layout_id(config: Config) -> str | None:
    if not config.layout:
        return None
    preimage = values.encode("keyengine/2/layout") + values.encode(config.layout)
    return _sha256(preimage).hex()[:_ID_DIGITS]


def record(extra: EncodedKey, chunk_start: int) -> bytes:
    """The encoding of [producer, value, offset, length] for a chunk or segment."""
    producer, value, start, end = extra
    if end is None:
        # An open span that began earlier is the same thing wherever it began.
        span = _open_span(b"i", max(start - chunk_start, 0), b"n")
    else:
        span = _closed_span(b"i", start - chunk_start, b"i", end - start)
    return _record_head(producer) + value + span


def record_parts(extra: EncodedKey) -> tuple[bytes, bytes]:
    """What stands before and after the offset's 8 bytes, in every record of `extra`."""
    whole = record(extra, extra.start)
    at = len(_record_head(extra.producer)) + len(extra.value) + len(b"i")
    return whole[:at], whole[at + 8 :]


@lru_cache(maxsize=256)
def _record_head(producer: str) -> bytes:
    return _LIST_OF_FOUR + values.encode(producer)
